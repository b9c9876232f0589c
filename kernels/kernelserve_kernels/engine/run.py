"""A run binds tensors to a graph, and takes it through the device."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypedDict

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.operands import Array, Operand, Resident
from kernelserve_api.views import Transform
from kernelserve_kernels.devices.base import Bytes, Completion, Device, Dispatch, Memory, Submission
from kernelserve_kernels.engine.graph import Graph, Section, Slot
from kernelserve_kernels.engine.programs import Programs
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.engine.slices import UPLOAD_BYTES, Slicer
from kernelserve_kernels.jit.cache import KernelCache, Program, Tier


@dataclass(frozen=True, slots=True, eq=False)
class DeviceTensor:
    """Contiguous, and never written again. Its memory is released with the last reference."""

    memory: Memory
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def operand(self, view: tuple[Transform, ...] = ()) -> Operand:
        """For a request that the node makes itself."""
        return Operand(Held("", tensor=self), view)


@dataclass(frozen=True, slots=True, kw_only=True)
class Held(Resident):
    """A tensor on the device that needs no looking up."""

    tensor: DeviceTensor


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


def is_long(graph: Graph, device: Device) -> bool:
    """Whether a section may need several slices."""
    return graph.effort > device.slice_effort or graph.peak_bytes > UPLOAD_BYTES


class GraphRun:
    """Valid work that has not touched the device yet. It runs once, on one thread at a time.

    A caller that chooses a thread for each kind of work loads its `programs`, and then calls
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
        self._device, self.programs, self.graph = device, Programs(cache), graph
        self.kept = frozenset(kept)
        """The outputs that stay on the device."""
        self.fetched = graph.outputs
        if kept:
            self.fetched = {name: y for name, y in graph.outputs.items() if name not in self.kept}
        self.landings: Mapping[str, Bytes] = {}
        """Registered host memory for some of those, if they are to arrive there."""
        self._arrays: dict[Slot, Array] = {}
        self._memory: dict[Slot, Memory] = {}
        for slot, tensor in enumerate(tensors):
            if isinstance(tensor, DeviceTensor):
                self._memory[slot] = tensor.memory
            else:
                self._arrays[slot] = tensor
        self._programs: dict[Routine, list[Program]] = {}
        self._tiers: dict[Routine, Tier] = {}
        self._runs: dict[str, RunFields] = {}
        self._sections_done = 0
        self.is_long = is_long(graph, device)
        self._slicer = Slicer(device) if self.is_long else None
        self._slices: Iterator[Completion | None] | None = None

    def advance(self) -> Outcome | None:
        """Submit the next slice and wait for it. The last one gives the outcome."""
        graph, memory, device = self.graph, self._memory, self._device
        section = graph.sections[self._sections_done]
        is_last = section is graph.sections[-1]
        self._slices = self._slices or self._submit(section, is_last)
        if (done := next(self._slices)) is None:
            return None
        self._slices = None
        self._sections_done += 1

        for slot in section.ends:
            del memory[slot]
        for (name, routine, _), kernel_ms in zip(section.steps, done.step_ms, strict=True):
            tier = self._tiers.pop(routine, "memory")  # Only the first use waited for it.
            self._runs[name] = RunFields(
                device=device.facts.name, instance=routine.instance, cache=tier, kernel_ms=kernel_ms
            )
        return self._outcome(done) if is_last else None

    def only_step(self) -> tuple[Routine, dict[str, Memory]]:
        """The routine of one operation on resident tensors, and those tensors, to run it often."""
        ((_, routine, slots),) = self.graph.steps
        return routine, {field: self._memory[slots[field]] for field in routine.reads}

    def finish(self) -> Outcome:
        for kernel in self.programs.hold(self.graph.kernels):
            self.programs.request(kernel)
        while (outcome := self.advance()) is None:
            pass
        return outcome

    def _outcome(self, done: Completion) -> Outcome:
        memory, downloads, arrays, kept = self._memory, iter(done.downloads), {}, {}
        for name, (slot, dtype, shape) in self.graph.outputs.items():
            if name in self.kept:
                kept[name] = DeviceTensor(memory[slot], dtype, shape)
            else:
                arrays[name] = next(downloads).view(dtype.numpy).reshape(shape)
        memory.clear()
        return Outcome(arrays, kept, self._runs)

    def _submit(self, section: Section, is_last: bool) -> Iterator[Completion | None]:
        uploads, steps = self._place(section), self._bind(section)
        work = self._with_downloads(uploads, steps) if is_last else Submission(uploads, steps)
        if self._slicer:
            return self._slicer.submit(work, [step.routine for step in section.steps])
        return iter([self._device.submit(work).wait()])

    def _bind(self, section: Section) -> list[list[Dispatch]]:
        memory, programs, steps = self._memory, self._programs, []
        for _, routine, slots in section.steps:
            if routine not in programs:
                programs[routine], self._tiers[routine] = self.programs.get(routine.kernels)
            buffers = {name: memory[slot] for name, slot in slots.items()}
            steps.append(routine.bind(programs[routine], buffers))
        return steps

    def _with_downloads(
        self, uploads: Sequence[tuple[Memory, Bytes]], steps: Sequence[Sequence[Dispatch]]
    ) -> Submission:
        downloads: list[Memory] = []
        landings = {}
        for name, output in self.fetched.items():
            if name in self.landings:
                landings[len(downloads)] = self.landings[name]
            downloads.append(self._memory[output.slot])
        return Submission(uploads, steps, downloads, landings)

    def _place(self, section: Section) -> list[tuple[Memory, Bytes]]:
        """Give memory to the slots that begin here. Gives the uploads that this calls for."""
        memory, device, uploads = self._memory, self._device, []
        landings = {self.fetched[name].slot: data for name, data in self.landings.items()}
        for slot, donor in section.begins.items():
            if slot in self._arrays:
                data = self._arrays[slot].reshape(-1).view(np.uint8)
                # A result outlives the request, and so must not lie in the request's buffer.
                borrowed = None if slot in self.graph.results else device.borrow(data)
                memory[slot] = borrowed or device.allocate(data.nbytes)
                if borrowed is None:
                    uploads.append((memory[slot], data))
            elif slot in landings and (borrowed := device.borrow(landings[slot])):
                memory[slot] = borrowed
            elif donor is not None:
                memory[slot] = memory[donor]
            else:
                memory[slot] = device.allocate(self.graph.sizes[slot])
        return uploads
