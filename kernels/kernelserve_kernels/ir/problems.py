"""What operations ask of a planner: validated work on descriptors, the same for every device.

Outputs are allocated already, contiguous and never empty.
"""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorOp
from kernelserve_kernels.ir.descriptor import Descriptor, split_axes
from kernelserve_kernels.ir.views import View

# A device function's time, where reading an element counts 1. A CPU vectorizes only these.
_EFFORTS = {
    f"functions::{name}": effort
    for effort, names in ((1, "Abs Neg Square"), (8, "Exp Exp10 Rsqrt Sigmoid Sqrt Swish"))
    for name in names.split()
}
_SLOW_EFFORT = 32


@dataclass(frozen=True, slots=True)
class Chain:
    """Device functions applied in order: their names in `common/functions.h`, with constants."""

    steps: tuple[tuple[str, float], ...] = ()
    fast: bool = False

    @property
    def effort(self) -> int:
        """For each element, where reading or writing one counts 1."""
        return 1 + sum(_EFFORTS.get(name, _SLOW_EFFORT) for name, _ in self.steps)

    @property
    def cpp_type(self) -> str:
        fast = "true" if self.fast and self.steps else "false"
        return f"Chain<{', '.join([fast, *(name for name, _ in self.steps)])}>"

    @property
    def fields(self) -> dict[str, Any]:
        """The chain as a kernel argument. C++ has no empty arrays, so there is a spare constant."""
        return {"constants": [*(float(constant) for _, constant in self.steps), 0.0]}


class Problem:
    """A kind of work. Each kind is a frozen dataclass, with a planner for each family of device."""

    __slots__ = ()

    @property
    def effort(self) -> int:
        """For each element, as if every one went through every chain."""
        fields = (getattr(self, name) for name in type(self).__annotations__)
        return 1 + sum(field.effort - 1 for field in fields if isinstance(field, Chain))

    @property
    def tuning_key(self) -> str | None:
        """What problems must have in common to share a tuned instance, or None if none is tuned.

        Tuning files store these strings, so they must never change.
        """
        return None


@dataclass(frozen=True, slots=True)
class Reduction(Problem):
    """`y = alpha * post(op(pre(x))) + beta * prior` over `axes`, which ascend and may be none.

    `y`, `indices` and `prior` are contiguous, with one element for each slice. Slices may be empty,
    except under MIN, MAX and AMAX. `prior` is None when `beta` is 0. `acc` is a float type, which
    integer input ignores.
    """

    op: ReduceTensorOp
    x: Descriptor
    y: Descriptor
    axes: tuple[int, ...]
    acc: DType
    propagate_nan: bool = True
    indices: Descriptor | None = None
    alpha: float = 1.0
    beta: float = 0.0
    prior: Descriptor | None = None
    pre: Chain = Chain()
    post: Chain = Chain()

    @property
    def length(self) -> int:
        """The number of elements in a slice."""
        return prod(self.x.shape[axis] for axis in self.axes)

    @property
    def tuning_key(self) -> str:
        indexed = "+indices" if self.indices else ""
        slices = 1 << (self.y.size - 1).bit_length()
        described = describe_slices(self.x, self.axes, self.acc)
        return f"{self.op.name.lower()}{indexed} {described} slices<={slices}"


def describe_slices(x: Descriptor, axes: tuple[int, ...], acc: DType) -> str:
    """The part of a tuning key that says what is in a slice, and how it lies in memory."""
    kept, reduced = split_axes([x], axes)
    if reduced[-1].strides == (1,):
        layout = "rows" if len(reduced) == 1 else "segments"
    else:
        layout = "columns" if kept[-1].strides == (1,) else "strided"
    return f"{x.dtype} acc={acc} {layout} length={prod(x.shape[axis] for axis in axes)}"


class Noise(NamedTuple):
    """Repeatable values, spread evenly over `[low, high)`."""

    seed: int
    low: float
    high: float
    dtype: DType = DType.FLOAT32


@dataclass(frozen=True, slots=True)
class Map(Problem):
    """`y = tail(head(x))` and `sine = sin(head(x))`. Outputs are contiguous and never empty."""

    x: View | Noise
    y: Descriptor
    acc: DType = DType.FLOAT32
    head: Chain = Chain()
    tail: Chain = Chain()
    sine: Descriptor | None = None

    @property
    def only_moves(self) -> bool:
        is_same_type = isinstance(self.x, View) and self.x.dtype is self.y.dtype
        return is_same_type and not (self.head.steps or self.tail.steps)
