"""Many evaluations that fault, time out or are abandoned leave the service as it was."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import numpy as np

from tests.conformance.custom.programs import job, spins_for
from tests.servers import DEVICES, needs_landlock
from tests.service.support import MIB, Wire, children, eventually, get, in_progress, whole
from tests.system.cluster.soak import open_files

EVALUATIONS = int(os.environ.get("KERNELSERVE_TEST_EVALUATIONS", "14"))
OURS = ("/memfd:printed", "/memfd:kernelserve")
MIX = {
    "none": "passed",
    "reads_wildly": "fault",
    "zeros": "wrong",
    "spins": "timeout",
    "leaves": None,
    "traps": "fault",
    "scribbles": "wrong",
}


@needs_landlock
def test_mixed_evaluations(start_server):
    server = start_server(device=DEVICES[0], allow_kernels=True)
    ks, pid, is_over = server.client(), server.process.pid, threading.Event()
    x = np.arange(6000, dtype=np.float32).reshape(6, 1000)
    resident, spins = ks.put(x), spins_for(ks.device())

    def workers():
        return children(pid, b"sandbox.child")

    def evaluate(mistake):
        if mistake == "leaves":
            body = job(mistake="spins", spins=spins, timeout_s=60).model_dump(mode="json")
            before = set(workers())
            with Wire(server, whole("/v1/evaluate", body)):
                eventually(lambda: set(workers()) - before or len(before) > 1)
        else:
            timeout_s = 0.2 if mistake == "spins" else None
            report = ks.evaluate(job(mistake=mistake, spins=spins, timeout_s=timeout_s, seed=None))
            assert report.status == MIX[mistake], report.message

    def call_built_ins():
        answers = 0
        with server.client(retries=0) as other:
            while not is_over.wait(0.05):
                assert other.reduce(resident, "max") == x.max()
                answers += 1
        return answers

    def usage():
        in_progress(server, 0)
        eventually(lambda: len(workers()) <= 2)  # one that is ready, and a spare
        with open(f"/proc/{pid}/statm") as sizes:
            memory = int(sizes.read().split()[1]) * os.sysconf("SC_PAGESIZE")
        return memory, sum(name.startswith(OURS) for name in open_files(server))

    with ThreadPoolExecutor(1) as thread:
        answers = thread.submit(call_built_ins)
        try:
            for mistake in MIX:
                evaluate(mistake)
            warm_memory, _ = usage()
            for mistake in islice(cycle(MIX), EVALUATIONS - len(MIX)):
                evaluate(mistake)
        finally:
            is_over.set()
    assert answers.result() > EVALUATIONS
    memory, _ = usage()
    print(f"after {EVALUATIONS} evaluations, memory grew by {(memory - warm_memory) / MIB:.1f} MiB")
    assert memory < warm_memory + 16 * MIB
    eventually(lambda: usage()[1] == len(workers()))  # Each has one, for what it prints.
    assert get(f"{server.url}/readyz").status_code == 200
    np.testing.assert_array_equal(resident, x)
    left = workers()
    assert server.stop() == 0
    assert "Traceback" not in server.log
    eventually(lambda: not any(os.path.exists(f"/proc/{worker}/fd/1") for worker in left))
