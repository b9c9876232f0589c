"""What operations ask of a planner: validated work on descriptors, the same for every device.

Outputs are allocated already, contiguous and never empty.
"""

from dataclasses import dataclass
from enum import StrEnum
from math import prod

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorOp
from kernelserve_kernels.ir.descriptor import Descriptor


@dataclass(frozen=True, slots=True)
class Chain:
    """Device functions applied in order: their names in `common/functions.h`, with constants."""

    steps: tuple[tuple[str, float], ...] = ()
    fast: bool = False

    @property
    def cpp_type(self) -> str:
        fast = "true" if self.fast and self.steps else "false"
        return f"Chain<{', '.join([fast, *(name for name, _ in self.steps)])}>"

    @property
    def words(self) -> tuple[float, ...]:
        """The chain as a field of `Args`. C++ has no empty arrays, so there is a spare word."""
        return (*(float(constant) for _, constant in self.steps), 0.0)


class Norm(StrEnum):
    """The values are the names of the norms in the kernel sources."""

    LAYER = "LayerNorm"
    RMS = "RmsNorm"
    SOFTMAX = "Softmax"
    LOG_SOFTMAX = "LogSoftmax"


@dataclass(frozen=True, slots=True)
class Normalization:
    """`y = post(norm(x + residual) * gamma + beta)` over `axes`, which ascend.

    `mean` and `inv_std` hold one `acc` for each slice, in row-major order. Every other tensor has
    the shape of `x`: gamma and beta are broadcast to it. `residual` and `sum` have its type too.
    """

    norm: Norm
    x: Descriptor
    y: Descriptor
    axes: tuple[int, ...]
    acc: DType
    epsilon: float = 0.0
    gamma: Descriptor | None = None
    beta: Descriptor | None = None
    residual: Descriptor | None = None
    sum: Descriptor | None = None
    mean: Descriptor | None = None
    inv_std: Descriptor | None = None
    post: Chain = Chain()

    @property
    def length(self) -> int:
        """The number of elements in a slice."""
        return prod(self.x.shape[axis] for axis in self.axes)


@dataclass(frozen=True, slots=True)
class Reduction:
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
