"""The index algebra of views: any chain of transforms, as a short stack of strided stages.

Slices, permutations, broadcasts and most pads and reshapes only edit the outermost stage. The rest
put a new stage on top. `transforms.py` has already validated the arguments.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Self

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor, row_major_strides


class Extent(NamedTuple):
    """An axis whose indices outside `[begin, end)` are padding."""

    length: int
    stride: int
    begin: int
    end: int

    @classmethod
    def whole(cls, length: int, stride: int) -> Self:
        return cls(length, stride, 0, length)

    @property
    def is_padded(self) -> bool:
        return self.end - self.begin != self.length


@dataclass(frozen=True, slots=True)
class Stage:
    """`offset` is that of the first element that is not padding; `fill` is the padding's bits."""

    axes: tuple[Extent, ...]
    offset: int = 0
    fill: int = 0

    @classmethod
    def strided(cls, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Self:
        return cls(tuple(map(Extent.whole, shape, strides)), offset)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.length for axis in self.axes)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_padded(self) -> bool:
        return any(axis.is_padded for axis in self.axes)

    def merged_axes(self) -> list[Extent]:
        """The fewest axes that visit the same positions in the same order."""
        merged: list[Extent] = []
        for axis in self.axes:
            if axis.length == 1 and not axis.is_padded:
                continue
            if (
                merged
                and not (axis.is_padded or merged[-1].is_padded)
                and merged[-1].stride == axis.stride * axis.length
            ):
                merged[-1] = Extent.whole(merged[-1].length * axis.length, axis.stride)
            else:
                merged.append(axis)
        return merged

    def reshaped(self, shape: Sequence[int]) -> "Stage | None":
        """The same elements in another shape, or None if strides cannot express that."""
        runs, axes = self.merged_axes(), []
        for length in reversed(shape):
            run = runs.pop() if length != 1 else Extent.whole(1, 0)
            if run.length != length:
                if run.length % length or run.is_padded:
                    return None
                runs.append(Extent.whole(run.length // length, run.stride * length))
                run = Extent.whole(length, run.stride)
            axes.append(run)
        return replace(self, axes=tuple(reversed(axes)))


@dataclass(frozen=True, slots=True)
class View:
    """Each stage indexes the row-major elements of the next, and the last indexes the buffer."""

    buffer: str
    dtype: DType
    top: Stage
    below: tuple[Stage, ...] = ()

    @classmethod
    def of(cls, tensor: Descriptor) -> Self:
        stage = Stage.strided(tensor.shape, tensor.strides, tensor.offset)
        return cls(tensor.buffer, tensor.dtype, stage)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.top.shape

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (self.top, *self.below)

    def descriptor(self) -> Descriptor | None:
        """The view as an offset, a shape and strides, or None if it needs more than those."""
        if self.below or self.top.is_padded:
            return None
        strides = tuple(axis.stride for axis in self.top.axes)
        return Descriptor(self.buffer, self.dtype, self.shape, strides, self.top.offset)

    def slice(self, picks: Sequence[range]) -> "View":
        """The indices in `picks`, which has a range for each axis."""
        offset, axes = self.top.offset, []
        for axis, pick in zip(self.top.axes, picks, strict=True):
            begin, end = _within(pick, axis.begin, axis.end)
            if begin < end:
                offset += (pick[begin] - axis.begin) * axis.stride
            stride = axis.stride * pick.step if end - begin > 1 else 0
            axes.append(Extent(len(pick), stride, begin, end))
        return self._with_top(Stage(tuple(axes), offset, self.top.fill))

    def permute(self, order: Iterable[int]) -> "View":
        return self._with_top(replace(self.top, axes=tuple(self.top.axes[at] for at in order)))

    def broadcast(self, shape: Sequence[int]) -> "View":
        leading = (Extent.whole(1, 0),) * (len(shape) - len(self.top.axes))
        axes = tuple(
            axis if axis.length == length else Extent.whole(length, 0)
            for axis, length in zip(leading + self.top.axes, shape, strict=True)
        )
        return self._with_top(replace(self.top, axes=axes))

    def reshape(self, shape: Sequence[int]) -> "View":
        if self.top.size == 0:
            return self._with_top(Stage.strided(shape, [0] * len(shape)))
        view = self.without_reshape()
        top = view.top.reshaped(shape)
        return view._with_top(top) if top else view._stacked(shape)

    def without_reshape(self) -> "View":
        """The same elements in the same order, less any top stage that only reshapes the next."""
        if self.below and self.top.merged_axes() == [Extent.whole(self.below[0].size, 1)]:
            return replace(self, top=self.below[0], below=self.below[1:]).without_reshape()
        return self

    def pad(self, widths: Sequence[tuple[int, int]], fill: int) -> "View":
        if not any(before or after for before, after in widths):
            return self
        if self.top.is_padded and self.top.fill != fill:
            return self._stacked(self.shape).pad(widths, fill)
        axes = tuple(
            Extent(before + length + after, stride, before + begin, before + end)
            for (length, stride, begin, end), (before, after) in zip(
                self.top.axes, widths, strict=True
            )
        )
        return self._with_top(Stage(axes, self.top.offset, fill))

    def without_repeats(self) -> "View":
        """The view with each broadcast axis cut to length 1."""
        lengths = (a.length if a.stride or a.is_padded else min(a.length, 1) for a in self.top.axes)
        return self.slice([range(length) for length in lengths])

    def _stacked(self, shape: Sequence[int]) -> "View":
        return replace(self, top=Stage.strided(shape, row_major_strides(shape)), below=self.stages)

    def _with_top(self, top: Stage) -> "View":
        """A view that is empty or all padding gets one fixed form, which spares later tests."""
        if all(axis.begin < axis.end for axis in top.axes):
            return replace(self, top=top)
        constant = () if top.size == 0 else (Stage((Extent(1, 0, 0, 0),), fill=top.fill),)
        return replace(self, top=Stage.strided(top.shape, [0] * len(top.axes)), below=constant)


def _within(pick: range, begin: int, end: int) -> tuple[int, int]:
    """The span of positions in `pick` whose values lie in `[begin, end)`."""
    edges = (begin, end) if pick.step > 0 else (end - 1, begin - 1)
    first, beyond = (min(len(range(pick.start, edge, pick.step)), len(pick)) for edge in edges)
    return first, beyond
