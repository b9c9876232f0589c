"""Callers' kernels take a GPU's way: hiprtc, a worker with its own context, and IPC handles.

The interpreter needs a second for each run. For all the verdicts on it, run
`tests/conformance/custom` under `stand_in`, with KERNELSERVE_TEST_DEVICES=hip.
"""

import pytest

from tests.conformance.custom.programs import job
from tests.servers import needs_landlock
from tests.service.support import assert_serves, children, eventually


@needs_landlock
def test_a_worker_serves_until_a_kernel_spoils_it(start_server, gfx942):
    server = start_server(device="hip", env=gfx942, allow_kernels=True)
    ks = server.client()

    def workers():
        return set(children(server.process.pid, b"sandbox.child"))

    first = workers()
    (result,) = ks.evaluate(job()).results
    assert result.status == "passed", result.message
    assert min(result.kernel_ms, result.gb_per_s, result.copy_share, result.speedup) > 0
    assert min(kernel.registers for kernel in result.kernels) > 0
    assert workers() == first

    report = ks.evaluate(job(mistake="writes_before"))
    assert report.message == "element -1 of y was written, and y has 5005, in trial 1"
    assert ks.evaluate(job(mistake="reads_wildly")).status == "fault"
    eventually(lambda: not workers() & first)
    assert_serves(server)


def test_cuda_shares_memory_by_its_handles(python, stand_in_for, cache_dir):
    pytest.importorskip("cuda.bindings", reason="the cuda extra is not installed")
    script = f"""
import ctypes
from kernelserve_kernels.devices import open_device
from kernelserve_kernels.devices.cuda import CudaDriver
memory, handle = open_device("cuda", {str(cache_dir)!r}).share(100)
ctypes.memmove(memory.address, b"shared", 6)
other = CudaDriver(0)
address = other.attach(handle)
print(memory.nbytes, address != memory.address, ctypes.string_at(address, 6))
other.detach(address)
other.allow_shared_bytes(1, 65536)
"""
    assert python(stand_in_for("sm_90"), "-c", script) == "2097152 True b'shared'\n"
