"""The ways to walk through a reduction's input: along its slices, across them, or by slabs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import Self

from kernelserve_kernels.ir.descriptor import Axis, merge_axes, row_major_strides, split_axes
from kernelserve_kernels.ir.formulas import is_broadcast
from kernelserve_kernels.ir.problems import Reduction, Statistic
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.planners.gpu.geometry import MAX_TERMS, VECTOR_BYTES, Layout

_MIN_ROWS_PER_PARTIAL = 128  # which keeps the partials under 5% of the input
_SHORT_RUN_BYTES = 128
_MAX_SLAB_BYTES = 1024


@dataclass(frozen=True, slots=True)
class Traversal:
    """The kept and the reduced axes, outermost first, each with a stride for every operand."""

    kept_axes: tuple[Axis, ...]
    reduced_axes: tuple[Axis, ...]

    @property
    def kept(self) -> Layout:
        """Of x."""
        return Layout.along(self.kept_axes, 0)

    @property
    def reduced(self) -> Layout:
        """Of x."""
        return Layout.along(self.reduced_axes, 0)


@dataclass(frozen=True, slots=True)
class RowTraversal(Traversal):
    """For `rows.hip`: vectors run along a slice."""

    vector: int
    """The longest vector that is aligned in every slice."""
    peeled_vector: int
    """The longest vector if each slice's unaligned ends are read separately ("peeled")."""

    @classmethod
    def of(cls, problem: Reduction) -> Self:
        axes = Traversal(split_axes(problem.operands, problem.axes)[0], _reduced_axes(problem))
        full = _full_vector(problem)
        vector = axes.reduced.vector_size(full, axes.kept, problem.x.offset)
        is_long_run = axes.reduced.axes == ((problem.length, 1),) and problem.length >= 8 * full
        return cls(axes.kept_axes, axes.reduced_axes, vector, full if is_long_run else vector)


@dataclass(frozen=True, slots=True)
class ColumnTraversal(Traversal):
    """For `columns.hip`: vectors run across slices.

    A kept axis has two more strides at its end: among the slices, and among their members.
    """

    full_vector: int
    offset: int
    interleave: int = 1
    is_ragged: bool = False

    @classmethod
    def of(cls, problem: Reduction) -> Self:
        x = problem.x
        kept = [axis for axis in range(len(x.shape)) if axis not in problem.axes]
        slice_strides = row_major_strides([x.shape[axis] for axis in kept])
        axes = [
            Axis(x.shape[axis], (*(each.strides[axis] for each in problem.operands), stride, 0))
            for axis, stride in zip(kept, slice_strides, strict=True)
        ]
        full = min(_full_vector(problem), _most_columns(problem))
        plain = cls(_in_memory_order(axes), _reduced_axes(problem), full, x.offset)
        return plain._defer_short_run(x.dtype.itemsize)._fold()

    @property
    def slices(self) -> Layout:
        return Layout.along(self.kept_axes, -2)

    @property
    def members(self) -> Layout:
        return Layout.along(self.kept_axes, -1)

    @property
    def vector(self) -> int:
        return self.kept.vector_size(self.full_vector, self.reduced, self.offset)

    @property
    def is_natural(self) -> bool:
        """Whether neighbouring columns are nearer in memory than neighbouring rows."""
        return 0 < abs(self.kept.step) < abs(self.reduced.step)

    def _defer_short_run(self, itemsize: int) -> Self:
        """Treat a short or unaligned reduced axis at the end as columns, for the second pass."""
        if len(self.reduced_axes) < 2:
            return self
        *outer, (run, steps) = self.reduced_axes
        is_awkward = run * itemsize < _SHORT_RUN_BYTES or run % self.full_vector != 0
        rows = prod(length for length, _ in outer)
        if steps[0] != 1 or not is_awkward or rows < _MIN_ROWS_PER_PARTIAL:
            return self
        kept = (*self.kept_axes, Axis(run, (*steps, 0, 1)))
        return replace(self, kept_axes=kept, reduced_axes=tuple(outer), interleave=run)

    def _fold(self) -> Self:
        """Join consecutive rows of a dense matrix, until a row is a whole number of vectors."""
        kept, width, rows = self.kept_axes, self.kept.run, self.reduced.size
        factor = self.full_vector // gcd(self.full_vector, width)
        is_dense = self.kept.step == 1 and self.reduced.axes == ((rows, width),)
        is_foldable = is_dense and len(self.reduced_axes) == 1
        if factor == 1 or not is_foldable or rows < factor * _MIN_ROWS_PER_PARTIAL:
            return self
        first = next(at for at in range(len(kept)) if prod(a.length for a in kept[at:]) == width)
        steps = self.reduced_axes[0].strides
        folded = replace(
            self,
            kept_axes=(*kept[:first], Axis(factor, (*steps, 0, self.interleave)), *kept[first:]),
            reduced_axes=(Axis(rows // factor, tuple(step * factor for step in steps)),),
            interleave=self.interleave * factor,
            is_ragged=rows % factor != 0,
        )
        return folded if folded.vector > self.vector else self


@dataclass(frozen=True, slots=True)
class SlabTraversal(Traversal):
    """For `slabs.hip`: there is one tensor, which is dense, and shaped (slabs, rows, width)."""

    slabs: int
    rows: int
    width: int
    vector: int

    @classmethod
    def of(cls, problem: Reduction) -> Self | None:
        """None unless the slabs are small."""
        x, rows = problem.x, problem.length
        _, reduced = Layout.split(x, problem.axes)
        width, vector = reduced.step, VECTOR_BYTES // x.dtype.itemsize
        is_dense = x.is_contiguous and x.offset % vector == 0 and len(reduced.axes) == 1
        is_small = 1 < rows <= MAX_TERMS and 0 < rows * width * x.dtype.itemsize <= _MAX_SLAB_BYTES
        if problem.others or not (is_dense and is_small):
            return None
        slabs = x.size // (rows * width)
        kept = (Axis(slabs, (rows * width,)), Axis(width, (1,)))
        return cls(kept, (Axis(rows, (width,)),), slabs, rows, width, vector)


def _full_vector(problem: Reduction) -> int:
    """As many elements as fill a load of the widest operand that is not broadcast."""
    streamed = [each for each in problem.others if not is_broadcast(View.of(each))]
    return VECTOR_BYTES // max(each.dtype.itemsize for each in (problem.x, *streamed))


def _most_columns(problem: Reduction) -> int:
    """That a thread can take. Each has registers of its own: the most in describe and compare."""
    if problem.outputs and problem.x.dtype.itemsize > 1:
        return 2
    return 4 if isinstance(problem.op, Statistic) else 8


def _in_memory_order(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """That of x, with broadcast axes outermost."""
    return tuple(sorted(axes, key=lambda axis: (axis.strides[0] != 0, -abs(axis.strides[0]))))


def _reduced_axes(problem: Reduction) -> tuple[Axis, ...]:
    """They are sorted into memory order, unless indices must be reported."""
    operands = problem.operands
    if problem.length == 0:
        return (Axis(0, (0,) * len(operands)),)
    axes = [
        Axis(problem.x.shape[at], tuple(x.strides[at] for x in operands)) for at in problem.axes
    ]
    return merge_axes(axes if problem.indices else _in_memory_order(axes))
