"""Graphs: a request's steps and memory, worked out once. A graph holds no tensor."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple, TypeAlias

from kernelserve_api.dtypes import DType
from kernelserve_kernels.engine.routines import Routine

IDLE_BYTES = 8 << 20
"""How much more memory than it needs a run may hold during a section, to spare it a wait."""

Slot: TypeAlias = int
"""Stands for a tensor or a scratch buffer of a graph. The inputs have the first numbers."""


class GraphInput(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    is_resident: bool


class Value(NamedTuple):
    """A contiguous tensor of a graph."""

    slot: Slot
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Step(NamedTuple):
    name: str
    routine: Routine
    slots: Mapping[str, Slot]
    """What each buffer that the routine names stands for."""


class Section(NamedTuple):
    """Steps that get their memory together. Unless they are long, they are awaited once."""

    steps: list[Step]
    begins: dict[Slot, Slot | None]
    """The slots that it is the first to use, each with the finished slot whose memory it takes
    over, or with None if it needs its own."""
    ends: list[Slot]
    """The slots that nothing needs afterwards."""


class Graph:
    """Immutable, and shared by all requests that differ only in their tensors' contents.

    Memory cannot go back to the pool while the device may still use it. So within a section, a step
    takes over the memory of finished tensors of the right size. A graph has several sections only
    where that would leave too much memory idle.
    """

    def __init__(
        self,
        inputs: Sequence[GraphInput],
        steps: Sequence[Step],
        sizes: Sequence[int],
        outputs: Mapping[str, Value],
        nbytes: int,
    ) -> None:
        self.inputs, self.steps = tuple(inputs), tuple(steps)
        self.sizes = tuple(sizes)
        """Each slot's bytes."""
        self.outputs = outputs
        """By name, in the reply's order."""
        self.results = frozenset(output.slot for output in outputs.values())
        routines = dict.fromkeys(step.routine for step in steps)
        self.kernels = tuple(dict.fromkeys(kernel for each in routines for kernel in each.kernels))
        self.launches = sum(len(step.routine.kernels) for step in steps)
        self.work_bytes = sum(step.routine.work_bytes for step in steps)
        """What the kernels will read and write, with every repeat of a broadcast counted."""
        self.effort = sum(step.routine.effort for step in steps)
        self.nbytes = nbytes
        """The host memory that it takes, with its routines and its key in a cache."""
        _, self.peak_bytes = self._cut(budget=0)
        """The most device memory that a run needs, besides resident inputs."""
        self.sections, self.held_bytes = self._cut(self.peak_bytes + IDLE_BYTES)

    def with_arrays(self, slots: Collection[Slot]) -> "Graph":
        """The same work, where only these inputs need uploading."""
        inputs = [each._replace(is_resident=at not in slots) for at, each in enumerate(self.inputs)]
        return Graph(inputs, self.steps, self.sizes, self.outputs, self.nbytes)

    def _cut(self, budget: int) -> tuple[list[Section], int]:
        """Start a section wherever idle memory would pass `budget`. Also gives the most held."""
        sizes, first_written = self.sizes, len(self.inputs)
        resident = {slot for slot, each in enumerate(self.inputs) if each.is_resident}
        last_user = {slot: step for step in self.steps for slot in step.slots.values()}
        passed_through = [slot for slot in self.results - resident if slot < first_written]
        sections = [Section([], dict.fromkeys(passed_through), [])]
        begun = {*resident, *passed_through}
        live = held = peak = sum(sizes[slot] for slot in passed_through)
        spare: dict[int, list[Slot]] = defaultdict(list)  # finished slots, by size

        for step in self.steps:
            slots = dict.fromkeys(step.slots.values())
            begins: dict[Slot, Slot | None] = {slot: None for slot in slots if slot not in begun}
            for slot in begins:
                # Uploads precede a section's kernels, so an input cannot take over their memory.
                if slot >= first_written and spare[sizes[slot]]:
                    begins[slot] = spare[sizes[slot]].pop()
            has_idle = held > live
            live += sum(sizes[slot] for slot in begins)
            held += sum(sizes[slot] for slot, donor in begins.items() if donor is None)
            if has_idle and held > budget:
                sections.append(Section([], {}, []))
                begins, held = dict.fromkeys(begins), live
                spare.clear()
            peak = max(peak, held)
            sections[-1].steps.append(step)
            sections[-1].begins.update(begins)
            begun.update(begins)

            for slot in slots:
                if last_user[slot] is step and slot not in self.results and slot not in resident:
                    sections[-1].ends.append(slot)
                    live -= sizes[slot]
                    if slot >= first_written:  # An input may be the caller's own memory.
                        spare[sizes[slot]].append(slot)
        return sections, peak
