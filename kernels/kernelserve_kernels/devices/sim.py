"""A simulated GPU, which runs the real GPU source on the host and checks it. It is not for speed.

Whatever would be undefined on a GPU is a `DeviceError` here, after which the device still works.
"""

import ctypes
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from ctypes import c_int64
from pathlib import Path
from typing import Any, cast
from weakref import WeakValueDictionary

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.devices.base import Dispatch, Memory, Shared, Span
from kernelserve_kernels.devices.host import HostDevice
from kernelserve_kernels.devices.native import Library
from kernelserve_kernels.devices.simulator import MAX_THREADS, Simulator, support_binaries
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.jit.cache import Program
from kernelserve_kernels.jit.compilers.sim import sim_compiler

_POISON = 0xFF
# Keeps an access that runs off one buffer from landing in the next. Being 16 past a multiple of 32,
# it also gives buffers no more alignment than kernels are promised.
_MARGIN = 4096 + 16


class _SimProgram(Library):
    def __init__(self, binary: bytes) -> None:
        super().__init__(binary)
        self.entry = self.address("ks_sim_entry")
        self.prepare = self.address("ks_sim_prepare")
        self.argument_bytes: int = self.function("ks_sim_argument_bytes", c_int64)()


class SimDevice(HostDevice):
    def __init__(self, wave_size: int, cache_dir: Path | None) -> None:
        super().__init__()
        self._simulator = Simulator(wave_size, self._thread_count, support_binaries(cache_dir))
        self._threads = self._simulator.threads
        self._live: WeakValueDictionary[int, Span] = WeakValueDictionary()
        self.facts = Facts(
            name=f"sim:{wave_size}",
            model="simulated GPU, for checking correctness only",
            target=f"wave{wave_size}",
            wave_size=wave_size,
            compute_units=4,
            cache_bytes=1 << 20,
            memory_bytes=self._memory_bytes,
        )
        self.slice_effort = self._thread_count * (4 << 20)
        self.compiler = sim_compiler(self._toolchain)

    def load(self, binary: bytes) -> Program:
        return _SimProgram(binary)

    def allocate(self, nbytes: int) -> Memory:
        lease = self._pool.take(nbytes + 2 * _MARGIN)
        memory = Span(lease.address + _MARGIN, nbytes, lease)
        ctypes.memset(memory.address, _POISON, nbytes)
        self._live[memory.address] = memory
        return memory

    def share(self, nbytes: int) -> Shared:
        shared = super().share(nbytes)
        self._live[shared.memory.address] = cast(Span, shared.memory)
        return shared

    def _run(self, step: Sequence[Dispatch]) -> float:
        return sum((self._simulate(dispatch) for dispatch in step if dispatch.blocks), 0.0)

    def describe(self) -> Mapping[str, Any]:
        return {**super().describe(), "note": "for correctness only: its times mean nothing"}

    def _simulate(self, dispatch: Dispatch) -> float:
        program = cast(_SimProgram, dispatch.program)
        if len(dispatch.arguments) != program.argument_bytes:
            raise DeviceError(
                f"the kernel's Args has {program.argument_bytes} bytes, "
                f"but the launch has {len(dispatch.arguments)}"
            )
        if not (
            1 <= dispatch.threads <= MAX_THREADS
            and 0 < dispatch.blocks * dispatch.threads < 1 << 32
        ):
            raise DeviceError(
                f"no GPU can launch {dispatch.blocks} blocks of {dispatch.threads} threads"
            )
        buffers = self._buffers_named_in(dispatch.arguments)
        return self._simulator.run_strictly(program.entry, program.prepare, dispatch, buffers)

    def _buffers_named_in(self, arguments: bytes) -> list[Span]:
        """A kernel may touch only the live buffers that its arguments point into."""
        words = sorted(memoryview(arguments)[: len(arguments) // 8 * 8].cast("Q"))
        return [
            memory
            for reference in self._live.valuerefs()
            if (memory := reference())
            and bisect_left(words, memory.address)
            < bisect_right(words, memory.address + memory.nbytes)
        ]
