"""A run binds tensors to a graph, and takes it through the device."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypedDict

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.tensors import Array
from kernelserve_kernels.devices.base import Bytes, Device, Memory, Submission
from kernelserve_kernels.devices.machine import thread_count
from kernelserve_kernels.engine.graph import Graph, TimeSlice
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.jit.cache import KernelCache, Program, Tier, slowest

_COMPILES_AT_ONCE = 4


@dataclass(frozen=True, slots=True, eq=False)
class DeviceTensor:
    """Contiguous, and never written again. Its memory is released with the last reference."""

    memory: Memory
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class RunFields(TypedDict):
    """The fields of a `Run`. Making that model would be a good part of a short step's time."""

    device: str
    instance: str
    cache: Tier
    kernel_ms: float


class Outcome(NamedTuple):
    fetched: dict[str, Array]
    """To read only: they may be the device's own memory."""
    kept: dict[str, DeviceTensor]
    runs: dict[str, RunFields]


class GraphRun:
    """Valid work that has not touched the device yet. It runs once, on one thread at a time.

    A caller that chooses a thread for each kind of work calls `compile` if it `is_cold`, and then
    `advance` until that gives the outcome. Any other calls `finish`.
    """

    def __init__(
        self,
        device: Device,
        cache: KernelCache,
        graph: Graph,
        tensors: Sequence[Array | DeviceTensor],
        kept: Collection[str],
    ) -> None:
        self._device, self._cache, self.graph = device, cache, graph
        self.kept = frozenset(kept)
        """The outputs that stay on the device."""
        self.fetched = {name: out for name, out in graph.outputs.items() if name not in self.kept}
        self._arrays = {at: x for at, x in enumerate(tensors) if not isinstance(x, DeviceTensor)}
        self._memory = {at: x.memory for at, x in enumerate(tensors) if isinstance(x, DeviceTensor)}
        self._programs: dict[Routine, list[Program]] = {}
        self._tiers: dict[Routine, Tier] = {}
        self._runs: dict[str, RunFields] = {}
        self._slices_done = 0

    @property
    def is_cold(self) -> bool:
        """Whether `compile` would wait for a compiler or the disk."""
        return bool(self._cold_kernels())

    def compile(self) -> None:
        """Load every kernel. The run holds them, whatever the cache evicts before its turn."""
        fresh: dict[Kernel, tuple[Program, Tier]] = {}
        if len(cold := self._cold_kernels()) > 1:
            with ThreadPoolExecutor(min(thread_count(), _COMPILES_AT_ONCE), "compile") as pool:
                fresh = dict(zip(cold, pool.map(self._cache.program, cold), strict=True))
        for routine in self.graph.routines:
            if routine not in self._programs:
                loaded = [
                    fresh.pop(kernel) if kernel in fresh else self._cache.program(kernel)
                    for kernel in routine.kernels
                ]
                self._programs[routine] = [program for program, _ in loaded]
                self._tiers[routine] = slowest(tier for _, tier in loaded)

    def advance(self) -> Outcome | None:
        """Submit the next slice and wait for it. The last one gives the outcome."""
        if not self._programs:
            self.compile()
        graph, memory, device = self.graph, self._memory, self._device
        part = graph.slices[self._slices_done]
        self._slices_done += 1
        is_last = self._slices_done == len(graph.slices)

        uploads = self._place(part)
        steps = [
            routine.bind(self._programs[routine], {name: memory[at] for name, at in slots.items()})
            for _, routine, slots in part.steps
        ]
        downloads = [memory[output.slot] for output in self.fetched.values() if is_last]
        done = device.submit(Submission(uploads, steps, downloads)).wait()

        for slot in part.ends:
            del memory[slot]
        for (name, routine, _), kernel_ms in zip(part.steps, done.step_ms, strict=True):
            tier = self._tiers.pop(routine, "memory")  # Only the first use waited for it.
            self._runs[name] = RunFields(
                device=device.facts.name, instance=routine.instance, cache=tier, kernel_ms=kernel_ms
            )
        if not is_last:
            return None
        arrays = {
            name: data.view(output.dtype.numpy).reshape(output.shape)
            for (name, output), data in zip(self.fetched.items(), done.downloads, strict=True)
        }
        kept = {
            name: DeviceTensor(memory[slot], dtype, shape)
            for name, (slot, dtype, shape) in graph.outputs.items()
            if name in self.kept
        }
        memory.clear()
        return Outcome(arrays, kept, self._runs)

    def finish(self) -> Outcome:
        while (outcome := self.advance()) is None:
            pass
        return outcome

    def _cold_kernels(self) -> set[Kernel]:
        waiting = (routine for routine in self.graph.routines if routine not in self._programs)
        return {k for routine in waiting for k in routine.kernels if self._cache.warm(k) is None}

    def _place(self, part: TimeSlice) -> list[tuple[Memory, Bytes]]:
        """Give memory to the slots that begin here. Gives the uploads that this calls for."""
        memory, device, uploads = self._memory, self._device, []
        for slot, donor in part.begins.items():
            if donor is not None:
                memory[slot] = memory[donor]
            elif slot not in self._arrays:
                memory[slot] = device.allocate(self.graph.sizes[slot])
            else:
                data = self._arrays[slot].reshape(-1).view(np.uint8)
                # A result outlives the request, and so must not lie in the request's buffer.
                borrowed = None if slot in self.graph.results else device.borrow(data)
                memory[slot] = borrowed or device.allocate(data.nbytes)
                if borrowed is None:
                    uploads.append((memory[slot], data))
        return uploads
