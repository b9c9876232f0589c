"""How a pass sees the tensors: as cells that each gather a sum, by positions within a cell."""

from dataclasses import dataclass, replace
from typing import Self

from kernelserve_kernels.ir.descriptor import Descriptor, numbered
from kernelserve_kernels.ir.training import Training

_SHORT_RUN = 128  # elements, which fill vectors and cache lines badly
_ENOUGH_POSITIONS = 48  # to repay storing a cell's sums
# Whose rounding errors add up within the bounds, if a thread or a lane takes them in sequence.
MOST_TERMS, _MOST_WIDE_TERMS = 512, 1024


@dataclass(frozen=True, slots=True)
class Sweep:
    problem: Training
    measures: bool
    """The first pass does. The second writes the result, and sums the weights' gradients."""
    totalled: tuple[int, ...]
    """The axes that the pass's totals keep: there is one for each slice, or for each weight."""
    summed: tuple[int, ...]
    """The positions' axes. A merge sums over any that are in neither list."""

    @classmethod
    def of(cls, problem: Training, *, measures: bool) -> Self:
        totalled = problem.weighted if problem.dgamma and not measures else problem.kept
        summed = tuple(sorted({*problem.kept, *problem.reduced} - {*totalled}))

        # A cell that lies in one slice can hold that slice's transform.
        within = tuple(axis for axis in summed if axis in problem.axes)
        if problem.size_of(within) >= _ENOUGH_POSITIONS:
            summed = within
        # If the last axes are short, vectors do better across them and the axis before.
        outer = tuple(axis for axis in summed if axis < max(totalled, default=0))
        is_short = problem.size_of(summed[len(outer) :]) < _SHORT_RUN
        is_batched = max(totalled, default=0) in problem.kept  # if the sums take too much room
        if is_short and problem.size_of(outer) >= (_ENOUGH_POSITIONS if is_batched else MOST_TERMS):
            summed = outer
        return cls(problem, measures, totalled, summed)

    @property
    def cells(self) -> int:
        return self.problem.x.size // self.length

    @property
    def length(self) -> int:
        return self.problem.size_of(self.summed)

    @property
    def is_across(self) -> bool:
        """Whether neighbours in the result belong to different cells."""
        return max((*self.problem.kept, *self.problem.reduced), default=-1) not in self.summed

    @property
    def goes_by_slices(self) -> bool:
        """Whether each slice is some consecutive cells, with vectors along them."""
        kept, members = self.problem.kept, {*self.problem.reduced} - {*self.summed}
        follow = all(member > max(kept, default=-1) for member in members)
        return follow and not self.is_across and {*self.summed}.isdisjoint(kept)

    @property
    def gathers(self) -> bool:
        """Whether its cells have sums to store."""
        return self.measures or self.problem.dgamma is not None

    @property
    def most_terms(self) -> int:
        is_wide = self.measures and self.problem.norm.has_variance
        return MOST_TERMS if self.gathers and not is_wide else _MOST_WIDE_TERMS

    @property
    def slots(self) -> Descriptor:
        """Its strides say where each cell's sums go: a column for each total."""
        shape, named = self.problem.x.shape, (*self.summed, *self.totalled)
        merged = [axis for axis in range(len(shape)) if axis not in named]
        return numbered(self.problem.x, (*merged, *self.totalled))

    @property
    def origins(self) -> Descriptor:
        """Each slice's first element, broadcast."""
        x, kept = self.problem.x, self.problem.kept
        return replace(x, strides=tuple(step * (at in kept) for at, step in enumerate(x.strides)))

    def varies(self, tensor: Descriptor) -> bool:
        """Whether it differs from one position of a cell to another."""
        return any(tensor.strides[axis] for axis in self.summed)

    def spread(self, per_slice: Descriptor) -> Descriptor:
        return numbered(replace(per_slice, shape=self.problem.x.shape), self.problem.kept)
