"""The problem of rewriting each slice of a tensor by that slice's own statistics."""

from dataclasses import dataclass
from enum import StrEnum
from math import prod

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.problems import Chain, Problem, describe_slices


class Norm(StrEnum):
    """The values are the names of the norms in the kernel sources."""

    LAYER = "LayerNorm"
    RMS = "RmsNorm"
    SOFTMAX = "Softmax"
    LOG_SOFTMAX = "LogSoftmax"


@dataclass(frozen=True, slots=True)
class Normalization(Problem):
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

    @property
    def tuning_key(self) -> str:
        """The number of slices is left out, so a row's result never depends on the batch size."""
        return f"{self.norm.name.lower()} {describe_slices(self.x, self.axes, self.acc)}"
