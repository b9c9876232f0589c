"""The CPU: a kernel is a C++ function, called once for each task, on all cores."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from kernelserve_kernels.devices import machine
from kernelserve_kernels.devices.base import Bytes, Dispatch, Memory, Recording, Span
from kernelserve_kernels.devices.host import HostDevice
from kernelserve_kernels.devices.native import Library, Threads, support_binary
from kernelserve_kernels.ir.descriptor import BUFFER_ALIGNMENT
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.jit.cache import Program
from kernelserve_kernels.jit.compilers.host import HostCompiler


class _CpuProgram(Library):
    def __init__(self, binary: bytes) -> None:
        super().__init__(binary)
        self.entry = self.address("kernel")


class CpuDevice(HostDevice):
    def __init__(self, cache_dir: Path | None) -> None:
        super().__init__()
        binary = support_binary(Threads.SOURCE, self._toolchain, cache_dir)
        self._threads = Threads(self._thread_count, binary)
        self.facts = Facts(
            name="cpu",
            model=machine.processor_model(),
            target=self._toolchain.target,
            wave_size=self._toolchain.lanes,
            compute_units=self._thread_count,
            cache_bytes=machine.last_level_cache_bytes(),
            memory_bytes=self._memory_bytes,
        )
        self.slice_effort = self._thread_count * (64 << 20)
        self.compiler = HostCompiler(self._toolchain)

    def load(self, binary: bytes) -> Program:
        return _CpuProgram(binary)

    def allocate(self, nbytes: int) -> Memory:
        return self._pool.take(nbytes)

    def borrow(self, data: Bytes) -> Memory | None:
        borrowed = Span(data.ctypes.data, data.nbytes, data)
        return None if borrowed.address % BUFFER_ALIGNMENT else borrowed

    def record(self, step: Sequence[Dispatch]) -> Recording:
        recording = Recording(step)
        recording.handle = _packed(step)
        return recording

    def _run(self, step: Sequence[Dispatch]) -> float:
        return self._threads.run(step.handle if isinstance(step, Recording) else _packed(step))


def _packed(step: Sequence[Dispatch]) -> bytes:
    return b"".join(
        Threads.pack(cast(_CpuProgram, program).entry, tasks, words)
        for program, tasks, _, words in step
    )
