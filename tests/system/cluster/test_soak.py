"""A short soak. KERNELSERVE_TEST_SOAK_REQUESTS makes it longer."""

import os
import sys

import pytest

from tests.servers import DEVICES
from tests.system.cluster.callers import Caller
from tests.system.cluster.soak import MIB, TOKEN, Usage, growth, soak

REQUESTS = int(os.environ.get("KERNELSERVE_TEST_SOAK_REQUESTS", "2400"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the server's usage from /proc")
def test_mixed_callers_get_their_own_answers_and_nothing_leaks(start_server):
    server = start_server(device=DEVICES[0], token=TOKEN, log_level="warning")
    outcome = soak(server, REQUESTS, time_limit_s=600)
    assert outcome.faults == []
    assert outcome.sent.total() == REQUESTS
    assert len(outcome.sent) == len(Caller.STATELESS + Caller.RESIDENT + Caller.MALFORMED)


def test_a_leak_would_be_noticed():
    warm = Usage(memory=200 * MIB, device_memory=0, descriptors=20, threads=8)
    assert not list(growth([warm, warm]))
    assert len(list(growth([warm, warm._replace(memory=300 * MIB, descriptors=21)]))) == 2
