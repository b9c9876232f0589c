"""Where a tensor's elements lie in a buffer, and how its axes simplify."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Self

from kernelserve_api.dtypes import DType

BUFFER_ALIGNMENT = 16
"""Every buffer starts at a multiple of this many bytes, so a plan can tell what is aligned."""


def cpp_type(dtype: DType) -> str:
    """The name that `common/numbers.h` gives a type: f32, bf16, u8, b8 for bool, and so on."""
    return "b8" if dtype is DType.BOOL else re.sub("loat|nt|(?<=u)int", "", dtype.value)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, slots=True)
class Descriptor:
    """A strided tensor. Strides and offset count elements; a stride may be zero or negative.

    The buffer is only a name. Memory is bound to it when a plan runs, so plans are plain values
    that can be cached, and made where there is no device.
    """

    buffer: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def contiguous(cls, buffer: str, dtype: DType, shape: Sequence[int]) -> Self:
        return cls(buffer, dtype, tuple(shape), row_major_strides(shape))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        dense = row_major_strides(self.shape)
        return self.size == 0 or all(
            length == 1 or stride == wanted
            for length, stride, wanted in zip(self.shape, self.strides, dense, strict=True)
        )


def numbered(tensor: Descriptor, axes: Iterable[int]) -> Descriptor:
    """With strides that count through `axes` in row-major order, and are 0 on the others."""
    lengths = {axis: tensor.shape[axis] for axis in axes}
    strides = dict(zip(lengths, row_major_strides(list(lengths.values())), strict=True))
    return replace(tensor, strides=tuple(strides.get(at, 0) for at in range(len(tensor.shape))))


class Axis(NamedTuple):
    """An axis that several operands share, with each operand's stride along it."""

    length: int
    strides: tuple[int, ...]


def merge_axes(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Drop axes of length 1, and join neighbours that every operand steps through evenly."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.length == 1:
            continue
        if merged and merged[-1].strides == tuple(step * axis.length for step in axis.strides):
            merged[-1] = Axis(merged[-1].length * axis.length, axis.strides)
        else:
            merged.append(axis)
    return tuple(merged)


def split_axes(
    operands: Sequence[Descriptor], reduced: Collection[int]
) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """The kept and the reduced axes of operands of one shape, merged, and at least one of each."""
    axes = [
        Axis(length, tuple(operand.strides[position] for operand in operands))
        for position, length in enumerate(operands[0].shape)
    ]
    single = (Axis(1, (1,) * len(operands)),)
    return (
        merge_axes(axis for at, axis in enumerate(axes) if at not in reduced) or single,
        merge_axes(axis for at, axis in enumerate(axes) if at in reduced) or single,
    )
