"""What runs a stand-in GPU's kernels, and owns its memory. A fault is a `DeviceError`."""

import time

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.devices import open_device
from kernelserve_kernels.devices.base import Dispatch, Span, Submission
from kernelserve_kernels.devices.pool import host_block, view
from kernelserve_kernels.jit.cache import KernelCache
from tests.system.hip.interpreter.loader import Module
from tests.system.hip.interpreter.machine import Machine

POISON = 0x7FFA  # as in `interpreter/wave.h`
SHARED_PAGE = 2 << 20
_MARGIN = 4096  # keeps an access that runs off one buffer from landing in the next


class Interpreted:
    """Runs the binary itself."""

    def __init__(self, architecture, cache_dir):
        self._architecture, self._machine = architecture, Machine(cache_dir)

    def allocate(self, nbytes):
        block = host_block(nbytes + _MARGIN)
        view(Span(block.address, nbytes + nbytes % 2, block)).view("u2").fill(POISON)
        return Span(block.address, nbytes, block)

    def load(self, binary, kernel, argument_bytes, entry="kernel"):
        """The program, and the offset and bytes of each parameter."""
        name = "a kernel from outside the cache"
        if kernel:
            name = f"{kernel.path} ({', '.join(f'{k}={v}' for k, v in kernel.parameters)})"
        module = Module(self._machine, name, binary, self._architecture, entry)
        return module, module.parameters

    def run(self, program, blocks, threads, arguments, allocations):
        """A kernel may touch only the allocations that its arguments point into."""
        words = memoryview(arguments)[: len(arguments) // 8 * 8].cast("Q")
        addresses = {word for word in words if word >> 16}
        buffers = [
            span for span in allocations if any(span.start <= at <= span.stop for at in addresses)
        ]
        start = time.perf_counter()
        program.run(blocks, threads, arguments, buffers)
        return 1000 * (time.perf_counter() - start)


class Simulated:
    """Runs the binary's source, built for the simulator."""

    def __init__(self, wave_size, cache_dir):
        self._sim = open_device(f"sim:{wave_size}", cache_dir)
        self._programs = KernelCache(cache_dir, self._sim.compiler, self._sim.load)

    def allocate(self, nbytes):
        """What could be shared starts at a page."""
        return (
            self._sim.allocate(nbytes) if nbytes % SHARED_PAGE else self._sim.share(nbytes).memory
        )

    def load(self, binary, kernel, argument_bytes, entry="kernel"):
        if kernel is None:
            raise DeviceError("the simulator runs only what a KernelCache loads")
        program, _ = self._programs.program(kernel)
        if argument_bytes not in (None, program.argument_bytes):
            raise DeviceError("the GPU and the host lay out Args differently")
        return program, [(0, program.argument_bytes)]

    def run(self, program, blocks, threads, arguments, allocations):
        dispatch = Dispatch(program, blocks, threads, arguments)
        return self._sim.submit(Submission(steps=[[dispatch]])).wait().step_ms[0]
