"""The problem of rewriting each slice of a tensor by that slice's own statistics."""

from dataclasses import dataclass
from enum import StrEnum
from math import prod

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.formulas import Formula
from kernelserve_kernels.ir.problems import Problem, describe_slices


class Norm(StrEnum):
    """The values are the names of the norms in the kernel sources."""

    LAYER = "LayerNorm"
    RMS = "RmsNorm"
    SOFTMAX = "Softmax"
    LOG_SOFTMAX = "LogSoftmax"
    NONE = "NoNorm"

    @property
    def has_variance(self) -> bool:
        return self in (Norm.LAYER, Norm.RMS)


@dataclass(frozen=True, slots=True)
class Quantizer:
    """Stores `round(clamp(y * smooth / scale, -qmax, qmax))` in place of `y`.

    `scale` and `smooth` are broadcast to the shape of `y`. Unless the scale is given, it is an
    output: the greatest magnitude over `axes`, divided by `qmax`.
    """

    axes: tuple[int, ...]
    qmax: float
    scale: Descriptor
    is_given: bool = False
    smooth: Descriptor | None = None
    group_size: int | None = None
    """Cuts the last axis, which is longer. `scale` is then the first group's."""
    group_stride: int = 0
    """From one group's scale to the next's."""

    def follows(self, axes: tuple[int, ...]) -> bool:
        """Whether each slice over `axes` has one scale, or is cut into the groups."""
        if self.is_given and self.group_size is None:
            return not any(self.scale.strides[axis] for axis in axes)
        return axes == self.axes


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
    post: Formula = Formula()
    quantizer: Quantizer | None = None
    """With `Norm.NONE` it has the same axes, and no groups. Only then may `y` have gaps."""

    @property
    def length(self) -> int:
        """The number of elements in a slice."""
        return prod(self.x.shape[axis] for axis in self.axes)

    @property
    def tuning_key(self) -> str:
        """The number of slices is left out, so a row's result never depends on the batch size."""
        quantized = f"+{self.y.dtype}" if self.quantizer else ""
        return f"{self.norm.name.lower()}{quantized} {describe_slices(self.x, self.axes, self.acc)}"
