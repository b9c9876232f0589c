"""What operations ask of a planner: validated work on descriptors, the same for every device.

Outputs are allocated already, contiguous and never empty.
"""

from dataclasses import dataclass
from enum import Enum, auto
from math import prod

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorOp
from kernelserve_kernels.ir.descriptor import Descriptor, split_axes
from kernelserve_kernels.ir.formulas import Expression, Formula, Source


class Problem:
    """A kind of work. Each kind is a frozen dataclass, with a planner for each family of device."""

    __slots__ = ()

    @property
    def effort(self) -> int:
        """For each element, as if every one went through every formula."""
        fields = (getattr(self, name) for name in type(self).__annotations__)
        return 1 + sum(field.effort - 1 for field in fields if isinstance(field, Formula))

    @property
    def tuning_key(self) -> str | None:
        """What problems must have in common to share a tuned instance, or None if none is tuned.

        Tuning files store these strings, so they must never change.
        """
        return None


class Statistic(Enum):
    """The reducers that have an operation of their own."""

    LOGSUMEXP = auto()
    DESCRIBE = auto()
    COMPARE = auto()


@dataclass(frozen=True, slots=True)
class Reduction(Problem):
    """`y = alpha * post(op(pre(x, *others))) + beta * prior` over `axes`, which ascend.

    `y`, `indices` and `prior` are contiguous, with one element for each slice. There may be no
    axes. Slices may be empty, except under MIN, MAX and AMAX. `prior` is None when `beta` is 0.
    `acc` is a float type, which integer values ignore.
    """

    op: ReduceTensorOp | Statistic
    x: Descriptor
    y: Descriptor
    axes: tuple[int, ...]
    acc: DType
    propagate_nan: bool = True
    indices: Descriptor | None = None
    alpha: float = 1.0
    beta: float = 0.0
    prior: Descriptor | None = None
    pre: Formula = Formula()
    post: Formula = Formula()
    others: tuple[Descriptor, ...] = ()
    """The further arguments of `pre`, in the shape of `x`. Kernels follow the layout of `x`."""
    outputs: tuple[tuple[str, Descriptor], ...] = ()
    """All those of DESCRIBE or COMPARE, by name. `y` and `indices` are among them."""

    @property
    def operands(self) -> tuple[Descriptor, ...]:
        return (self.x, *self.others)

    @property
    def dtype(self) -> DType:
        """Of the values that are reduced."""
        return self.pre.held or self.x.dtype

    @property
    def element_bytes(self) -> int:
        """What is read for each value."""
        return sum(operand.dtype.itemsize for operand in self.operands)

    @property
    def length(self) -> int:
        """The number of elements in a slice."""
        return prod(self.x.shape[axis] for axis in self.axes)

    @property
    def tuning_key(self) -> str:
        indexed = "+indices" if self.indices else ""
        others = "".join(f"+{other.dtype}" for other in self.others)
        slices = 1 << (self.y.size - 1).bit_length()
        described = describe_slices(self.x, self.axes, self.acc)
        return f"{self.op.name.lower()}{indexed}{others} {described} slices<={slices}"


def describe_slices(x: Descriptor, axes: tuple[int, ...], acc: DType) -> str:
    """The part of a tuning key that says what is in a slice, and how it lies in memory."""
    kept, reduced = split_axes([x], axes)
    if reduced[-1].strides == (1,):
        layout = "rows" if len(reduced) == 1 else "segments"
    else:
        layout = "columns" if kept[-1].strides == (1,) else "strided"
    return f"{x.dtype} acc={acc} {layout} length={prod(x.shape[axis] for axis in axes)}"


@dataclass(frozen=True, slots=True)
class Map(Problem):
    """`y = tail(x)` and `sine = sin(x)`. Outputs are contiguous and never empty."""

    x: Source | Expression
    y: Descriptor
    tail: Formula = Formula()
    sine: Descriptor | None = None
    fast: bool = False
    """Of the sine."""
