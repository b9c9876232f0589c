"""Layouts, divisors and vector sizes: the Python side of `gpu/layout.h` and `operand.h`."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import gcd, prod
from typing import Self

from kernelserve_kernels.ir.descriptor import Axis, Descriptor, ceil_div, cpp_type, merge_axes
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Fields

ALONG_M, ALONG_K = 0, 1
VECTOR_BYTES, MAX_VECTOR = 16, 8
SECTOR_BYTES = 32  # the least that moves between a cache and memory
BLOCK = 256
MAX_TERMS = 128  # that a thread may add in sequence, which bounds the rounding error
_ANY_STEP = "ANY_STEP"
_LOOKAHEAD_BYTES_PER_UNIT = 12 << 10


def ceil_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def full_vector(x: Descriptor) -> int:
    """The most elements of `x` that one load takes."""
    return min(VECTOR_BYTES // x.dtype.itemsize, MAX_VECTOR)


def lookahead(block_bytes: int, facts: Facts) -> int:
    """For how many blocks later a block prefetches. Further ahead, the cache would not keep it."""
    return ceil_div(_LOOKAHEAD_BYTES_PER_UNIT * facts.compute_units, block_bytes)


def divisor(value: int) -> Fields:
    """A `Divisor`, by Granlund and Montgomery's method. The multiplier is passed as an i64."""
    shift = (value - 1).bit_length()
    multiplier = (1 << 63 + shift) // value + 1 - (1 << 64)
    return {"value": value, "multiplier": multiplier, "shift": shift}


@dataclass(frozen=True, slots=True)
class Layout:
    """Maps a flat index to an operand's offset. Each axis is (length, stride), outermost first."""

    axes: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, axes: Iterable[tuple[int, int]]) -> Self:
        merged = merge_axes(Axis(length, (stride,)) for length, stride in axes)
        return cls(tuple((length, stride) for length, (stride,) in merged) or ((1, 0),))

    @classmethod
    def along(cls, axes: Iterable[Axis], operand: int) -> Self:
        return cls.of((length, strides[operand]) for length, strides in axes)

    @classmethod
    def split(cls, tensor: Descriptor, reduced: Collection[int]) -> tuple[Self, Self]:
        """The layouts of the kept and of the reduced axes."""
        axes = list(enumerate(zip(tensor.shape, tensor.strides, strict=True)))
        return (
            cls.of(axis for at, axis in axes if at not in reduced),
            cls.of(axis for at, axis in axes if at in reduced),
        )

    @property
    def size(self) -> int:
        return prod(length for length, _ in self.axes)

    @property
    def is_in_one_piece(self) -> bool:
        return self.axes == ((self.size, 1),)

    @property
    def run(self) -> int:
        """The innermost axis's length."""
        return self.axes[-1][0]

    @property
    def step(self) -> int:
        """The innermost axis's stride."""
        return self.axes[-1][1]

    @property
    def is_narrow(self) -> bool:
        """Whether every index and offset lies in [0, 2**31)."""
        reaches = [(length - 1) * stride for length, stride in self.axes]
        return min(reaches) >= 0 and max(self.size, sum(reaches)) < 2**31

    def cpp_type(self, *known_steps: int, per_element: bool = False) -> str:
        """The step is compiled in if it is one of `known_steps`. A layout that is worked out
        `per_element` divides in 32 bits if it can, which costs a second kernel for huge tensors."""
        step = self.step if self.step in known_steps else _ANY_STEP
        is_narrow = per_element and len(self.axes) > 1 and self.is_narrow
        return f"Layout<{len(self.axes)}, {step}{', true' * is_narrow}>"

    @property
    def fields(self) -> Fields:
        fields: Fields = {"stride": self.axes[0][1]}
        for length, stride in self.axes[1:]:
            fields = {"stride": stride, "length": divisor(length), "outer": fields}
        return fields

    def vector_size(self, limit: int, across: "Layout", offset: int) -> int:
        """The longest vector along this layout that is always whole and aligned."""
        if self.step != 1:
            return 1
        outer_strides = (stride for _, stride in self.axes[:-1] + across.axes)
        return gcd(limit, self.run, offset, *outer_strides)


def vector_size(
    tensor: Descriptor, reduced: Collection[int], dim: int, limit: int, broadcasts: bool
) -> int:
    """The longest vector along `dim`. If the tensor `broadcasts`, that may repeat one element."""
    rows, columns = Layout.split(tensor, reduced)
    along, across = (columns, rows) if dim == ALONG_K else (rows, columns)
    if broadcasts and along.step == 0:
        return gcd(limit, along.run)
    return along.vector_size(limit, across, tensor.offset)


def operand(
    tensor: Descriptor | None,
    reduced: Collection[int],
    dim: int,
    limit: int,
    broadcasts: bool,
    element: str = "",
) -> tuple[str, Fields]:
    """An `Operand`'s type and fields. A zero stride is compiled in only if it `broadcasts`."""
    if tensor is None:
        return "Absent", {"data": None, "rows": {"stride": 0}, "columns": {"stride": 0}}
    rows, columns = Layout.split(tensor, reduced)
    size = vector_size(tensor, reduced, dim, limit, broadcasts)
    zero = (0,) if broadcasts else ()
    row_steps = zero if dim == ALONG_K else (1, *zero)
    layouts = f"{rows.cpp_type(*row_steps)}, {columns.cpp_type(1, *zero, per_element=True)}"
    fields: Fields = {"data": tensor, "rows": rows.fields, "columns": columns.fields}
    return f"Operand<{element or cpp_type(tensor.dtype)}, {layouts}, {dim}, {size}>", fields
