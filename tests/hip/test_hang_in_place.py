"""A kernel that hangs while the event loop itself is waiting for it."""

import time

import httpx
import pytest

from tests.service.support import SUM, Wire, after, assert_serves, eventually, get, whole

TIMEOUT_S = 3


def test_probes_time_out_and_the_process_exits(start_server, gfx942, tmp_path):
    fault = tmp_path / "fault"
    server = start_server(
        device="hip",
        env=gfx942 | {"STAND_IN_FAULT": fault},
        prefix=after("worker._QUICK_S = 60"),  # the stand-in is too slow to qualify otherwise
        kernel_timeout_s=TIMEOUT_S,
    )
    assert_serves(server)
    fault.write_text("hang")
    started = time.monotonic()
    with Wire(server, whole("/v1/reduce", SUM)) as doomed:
        with pytest.raises(httpx.ReadTimeout):
            eventually(lambda: get(f"{server.url}/readyz", timeout=0.5).status_code != 200)
        assert server.wait(TIMEOUT_S + 15) == 70
        assert doomed.file.read() == b""
    assert time.monotonic() - started > TIMEOUT_S
    assert "hung" in server.log
