"""Jobs: validated steps with their tensors, and what running them will cost."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.replies import Run
from kernelserve_api.tensors import Array, Operand
from kernelserve_kernels.devices.base import Device, Memory
from kernelserve_kernels.devices.machine import thread_count
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.ir.descriptor import Descriptor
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


Resolve: TypeAlias = Callable[[Operand], DeviceTensor]
"""Finds the tensor that an operand's id stands for."""

Slot: TypeAlias = Hashable
"""Names a tensor within a job: as a `ref` does, or by a number if nothing can refer to it."""


class Outcome(NamedTuple):
    outputs: dict[str, DeviceTensor]
    runs: dict[str, Run]

    @property
    def run(self) -> Run:
        """How the last step ran."""
        return next(reversed(self.runs.values()))


@dataclass(slots=True)
class Step:
    name: str
    routine: Routine
    reads: dict[str, Slot]
    """By field."""
    writes: dict[str, Slot]
    """By output."""
    releases: list[Slot] = field(default_factory=list)
    """The tensors that nothing needs after this step."""
    programs: list[Program] | None = None
    tier: Tier = "memory"


class Job:
    """Work that is known to be valid and has not touched the device. For one thread at a time."""

    def __init__(
        self,
        cache: KernelCache,
        steps: list[Step],
        sources: Mapping[Slot, Array | DeviceTensor],
        outputs: dict[str, Descriptor],
        kept: Iterable[str] = (),
    ) -> None:
        self._cache, self.steps, self._sources = cache, steps, sources
        self.outputs = outputs
        """Types and shapes by name, in the reply's order. The names are slots too."""
        self.kept = frozenset(kept)
        """The outputs that the request wants left on the device."""
        last_uses = {
            slot: step for step in steps for slot in (*step.reads.values(), *step.writes.values())
        }
        for slot, step in last_uses.items():
            if slot not in outputs:
                step.releases.append(slot)

    @property
    def work_bytes(self) -> int:
        """What the kernels will read and write, with every repeat of a broadcast counted."""
        return sum(step.routine.work_bytes for step in self.steps)

    @property
    def peak_bytes(self) -> int:
        """The most device memory that the job will hold, besides its resident inputs."""
        waiting = {
            slot: source.nbytes
            for slot, source in self._sources.items()
            if isinstance(source, np.ndarray)
        }
        sizes = dict(waiting)
        held = peak = sum(waiting.pop(name, 0) for name in self.outputs)
        for step in self.steps:
            held += sum([waiting.pop(slot, 0) for slot in step.reads.values()])
            peak = max(peak, held + step.routine.allocated_bytes)
            for name, slot in step.writes.items():
                sizes[slot] = step.routine.output_bytes[name]
                held += sizes[slot]
            held -= sum([sizes.get(slot, 0) for slot in step.releases])
        return peak

    @property
    def is_cold(self) -> bool:
        """Whether `compile` would wait for a compiler or the disk."""
        return bool(self._cold_kernels())

    def compile(self) -> None:
        """Load every kernel. The job holds them, whatever the cache evicts before it runs."""
        fresh: dict[Kernel, tuple[Program, Tier]] = {}
        if len(cold := self._cold_kernels()) > 1:
            with ThreadPoolExecutor(min(thread_count(), _COMPILES_AT_ONCE), "compile") as pool:
                fresh = dict(zip(cold, pool.map(self._cache.program, cold), strict=True))
        for step in self.steps:
            if step.programs is None:
                loaded = [
                    fresh.pop(kernel) if kernel in fresh else self._cache.program(kernel)
                    for kernel in step.routine.kernels
                ]
                step.programs = [program for program, _ in loaded]
                step.tier = slowest(tier for _, tier in loaded)

    def _cold_kernels(self) -> set[Kernel]:
        waiting = {step.routine for step in self.steps if step.programs is None}
        warm = self._cache.warm
        return {kernel for routine in waiting for kernel in routine.kernels if warm(kernel) is None}

    def execute(self, device: Device) -> Outcome:
        self.compile()
        live: dict[Slot, Memory] = {}
        runs = {step.name: self._run(device, step, live) for step in self.steps}
        outputs = {
            name: DeviceTensor(
                live[name] if name in live else self._memory(device, name, borrow=False),
                output.dtype,
                output.shape,
            )
            for name, output in self.outputs.items()
        }
        return Outcome(outputs, runs)

    def _run(self, device: Device, step: Step, live: dict[Slot, Memory]) -> Run:
        """The step's scratch, and whatever it was the last to use, go when this returns."""
        routine, memory = step.routine, {}
        for name, slot in step.reads.items():
            if slot not in live:
                live[slot] = self._memory(device, slot, borrow=True)
            memory[name] = live[slot]
        calls = routine.bind(device, step.programs or (), memory)
        kernel_ms = device.run(calls) if calls else 0.0
        for name, slot in step.writes.items():
            live[slot] = memory[routine.outputs[name].buffer]
        for slot in step.releases:
            del live[slot]
        name = device.facts.name
        return Run(device=name, instance=routine.instance, cache=step.tier, kernel_ms=kernel_ms)

    def _memory(self, device: Device, slot: Slot, *, borrow: bool) -> Memory:
        source = self._sources[slot]
        if isinstance(source, DeviceTensor):
            return source.memory
        return device.upload(source.reshape(-1).view(np.uint8), borrow=borrow)
