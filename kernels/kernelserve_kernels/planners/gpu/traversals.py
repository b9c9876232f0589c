"""The ways to walk through a reduction's input: along its slices, across them, or by slabs."""

from dataclasses import dataclass, replace
from math import gcd, prod
from typing import NamedTuple, Self

from kernelserve_kernels.ir.descriptor import row_major_strides
from kernelserve_kernels.ir.problems import Reduction
from kernelserve_kernels.planners.gpu.geometry import MAX_TERMS, VECTOR_BYTES, Layout

_MAX_COLUMN_VECTOR = 8  # each column takes registers of its own
_MIN_ROWS_PER_PARTIAL = 128  # which keeps the partials under 5% of the input
_SHORT_RUN_BYTES = 128
_MAX_SLAB_BYTES = 1024


@dataclass(frozen=True, slots=True)
class RowTraversal:
    """For `rows.hip`: vectors run along a slice."""

    kept: Layout
    reduced: Layout
    vector: int
    """The longest vector that is aligned in every slice."""
    peeled_vector: int
    """The longest vector if each slice's unaligned ends are read separately ("peeled")."""

    @classmethod
    def of(cls, problem: Reduction) -> Self:
        kept, _ = Layout.split(problem.x, problem.axes)
        reduced = _reduced_layout(problem)
        full = VECTOR_BYTES // problem.x.dtype.itemsize
        vector = reduced.vector_size(full, kept, problem.x.offset)
        is_long_run = reduced.axes == ((problem.length, 1),) and problem.length >= 8 * full
        return cls(kept, reduced, vector, full if is_long_run else vector)


class ColumnAxis(NamedTuple):
    """An axis of the columns, with its stride in x, among the slices, and among their members."""

    length: int
    x: int
    slice: int
    member: int


@dataclass(frozen=True, slots=True)
class ColumnTraversal:
    """For `columns.hip`: vectors run across slices."""

    axes: tuple[ColumnAxis, ...]
    reduced: Layout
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
            ColumnAxis(x.shape[axis], x.strides[axis], stride, 0)
            for axis, stride in zip(kept, slice_strides, strict=True)
        ]
        axes.sort(key=lambda axis: _outermost_first(axis.x))
        full = min(VECTOR_BYTES // x.dtype.itemsize, _MAX_COLUMN_VECTOR)
        plain = cls(tuple(axes), _reduced_layout(problem), full, x.offset)
        return plain._defer_short_run(x.dtype.itemsize)._fold()

    @property
    def kept(self) -> Layout:
        return Layout.of((axis.length, axis.x) for axis in self.axes)

    @property
    def slices(self) -> Layout:
        return Layout.of((axis.length, axis.slice) for axis in self.axes)

    @property
    def members(self) -> Layout:
        return Layout.of((axis.length, axis.member) for axis in self.axes)

    @property
    def vector(self) -> int:
        return self.kept.vector_size(self.full_vector, self.reduced, self.offset)

    @property
    def is_natural(self) -> bool:
        """Whether neighbouring columns are nearer in memory than neighbouring rows."""
        return 0 < abs(self.kept.step) < abs(self.reduced.step)

    def _defer_short_run(self, itemsize: int) -> Self:
        """Treat a short or unaligned reduced axis at the end as columns, for the second pass."""
        *outer, (run, step) = self.reduced.axes
        is_awkward = run * itemsize < _SHORT_RUN_BYTES or run % self.full_vector != 0
        rows = prod(length for length, _ in outer)
        if step != 1 or not is_awkward or rows < _MIN_ROWS_PER_PARTIAL:
            return self
        axes = (*self.axes, ColumnAxis(run, 1, 0, 1))
        return replace(self, axes=axes, reduced=Layout.of(outer), interleave=run)

    def _fold(self) -> Self:
        """Join consecutive rows of a dense matrix, until a row is a whole number of vectors."""
        width, rows = self.kept.run, self.reduced.size
        factor = self.full_vector // gcd(self.full_vector, width)
        is_dense = self.kept.step == 1 and self.reduced.axes == ((rows, width),)
        if factor == 1 or not is_dense or rows < factor * _MIN_ROWS_PER_PARTIAL:
            return self
        first = next(
            at for at in range(len(self.axes)) if prod(a.length for a in self.axes[at:]) == width
        )
        fold = ColumnAxis(factor, width, 0, self.interleave)
        folded = replace(
            self,
            axes=(*self.axes[:first], fold, *self.axes[first:]),
            reduced=Layout.of([(rows // factor, width * factor)]),
            interleave=self.interleave * factor,
            is_ragged=rows % factor != 0,
        )
        return folded if folded.vector > self.vector else self


@dataclass(frozen=True, slots=True)
class SlabTraversal:
    """For `slabs.hip`: the tensor is dense, and shaped (slabs, rows, width)."""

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
        return cls(x.size // (rows * width), rows, width, vector) if is_dense and is_small else None

    @property
    def kept(self) -> Layout:
        return Layout.of([(self.slabs, self.rows * self.width), (self.width, 1)])

    @property
    def reduced(self) -> Layout:
        return Layout.of([(self.rows, self.width)])


def _outermost_first(stride: int) -> tuple[bool, int]:
    return stride != 0, -abs(stride)


def _reduced_layout(problem: Reduction) -> Layout:
    """The reduced axes, sorted into memory order unless indices must be reported."""
    if problem.length == 0:
        return Layout(((0, 0),))
    axes = [(problem.x.shape[axis], problem.x.strides[axis]) for axis in problem.axes]
    if problem.indices is None:
        axes.sort(key=lambda axis: _outermost_first(axis[1]))
    return Layout.of(axes)
