"""A kernel that hangs while the event loop itself is waiting for it."""

import httpx
import pytest

from tests.held import Held
from tests.service.support import SUM, Wire, assert_serves, eventually, get, whole
from tests.system.hip.pretend_gpu import STUCK

TIMEOUT_S = 3


def test_probes_time_out_and_the_process_exits(start_server, gfx942, tmp_path):
    fault, held = tmp_path / "fault", Held(tmp_path)
    server = start_server(
        device="hip",
        env=gfx942 | {"STAND_IN_FAULT": fault},
        prefix=held.prefix,
        kernel_timeout_s=TIMEOUT_S,
    )
    for _ in range(12):  # They take no time by that clock, so the next one runs in place.
        assert_serves(server)
    fault.write_text("hang")
    with Wire(server, whole("/v1/reduce", SUM)) as doomed:
        eventually(lambda: STUCK in server.log)
        held.clock.advance(TIMEOUT_S)
        with pytest.raises(httpx.ReadTimeout):
            get(f"{server.url}/readyz", timeout=httpx.Timeout(60, read=0.5))
        assert "hung" not in server.log
        held.clock.advance(1)
        eventually(lambda: "hung" in server.log)
        held.clock.advance(2)
        assert server.wait() == 70
        assert doomed.file.read() == b""
