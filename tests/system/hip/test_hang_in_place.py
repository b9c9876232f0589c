"""A kernel that hangs while the event loop itself is waiting for it."""

import httpx
import pytest

from tests.service.support import SUM, Wire, assert_serves, eventually, get, whole
from tests.system.hip.pretend_gpu import STUCK
from tests.system.hip.watchdog import Watchdog

TIMEOUT_S = 3


def test_probes_time_out_and_the_process_exits(start_server, gfx942, tmp_path):
    fault, watchdog = tmp_path / "fault", Watchdog(tmp_path)
    server = start_server(
        device="hip",
        env=gfx942 | {"STAND_IN_FAULT": fault},
        prefix=watchdog.prefix("worker._QUICK_S = 60"),  # so that small jobs run in place at once
        kernel_timeout_s=TIMEOUT_S,
    )
    assert_serves(server)
    fault.write_text("hang")
    with Wire(server, whole("/v1/reduce", SUM)) as doomed:
        eventually(lambda: STUCK in server.log)
        watchdog.set_time(TIMEOUT_S)
        with pytest.raises(httpx.ReadTimeout):
            get(f"{server.url}/readyz", timeout=httpx.Timeout(60, read=0.5))
        assert "hung" not in server.log
        with watchdog.grace.held():
            watchdog.set_time(TIMEOUT_S + 1)
            eventually(lambda: "hung" in server.log)
        assert server.wait() == 70
        assert doomed.file.read() == b""
