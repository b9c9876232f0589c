"""Batchnorm, and the backward passes. None of them needs statistics that a forward pass saved."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.fields import Flag, Integer, finite
from kernelserve_api.functions import Functions
from kernelserve_api.requests.operations import AlongAxes, Epsilon, Groups, OperationRequest
from kernelserve_api.tensors import Tensor
from kernelserve_api.views import Lengths, resolve_axes, resolve_axis

RUNNING = ("running_mean", "running_var")
WEIGHT_GRADIENTS = ("dgamma", "dbeta")


class BackwardRequest(OperationRequest):
    """The gradients of a loss, from its gradient at an operation's y."""

    gradients: ClassVar[tuple[str, ...]] = ("dx", *WEIGHT_GRADIENTS)

    dy: Tensor
    """Shaped as x."""

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.gradients


class WeightedRequest(OperationRequest):
    """Each of its outputs but the first has an element for each weight."""

    gamma: Tensor | None = None
    epsilon: Epsilon = 1e-5

    def weight_axes(self, rank: int) -> tuple[int, ...]:
        """The axes of x that gamma spans, unless it is broadcast."""
        raise NotImplementedError

    def output_shape(self, name: str, x_shape: Lengths) -> Lengths:
        if name == self.output_names[0]:
            return x_shape
        return tuple(x_shape[axis] for axis in self.weight_axes(len(x_shape)))

    def output_dtype(self, name: str, x: DType) -> DType:
        is_first = name == self.output_names[0]
        return super().output_dtype(name, x) if is_first else self.accumulator(x)


class _OfSlices(AlongAxes, WeightedRequest, BackwardRequest):
    dsum: Tensor | None = None
    """The gradient at the forward pass's `sum`, which x then is. It is added to dx."""

    def weight_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(sorted(resolve_axes(self.axes, rank)))


class _OfChannels(WeightedRequest):
    channel_axis: Integer = 1

    def weight_axes(self, rank: int) -> tuple[int, ...]:
        return (resolve_axis(self.channel_axis, rank, "channel_axis"),)


class _OfBatches(_OfChannels):
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    training: Flag = True
    """Normalize by the statistics of x. If false, by the running ones."""

    def _check(self) -> None:
        super()._check()
        missing = [name for name in RUNNING if getattr(self, name) is None]
        if len(missing) == 1 or (missing and not self.training):
            reason = (
                "the other running statistic is given" if self.training else "training is false"
            )
            raise InvalidRequest(f"{missing[0]} is required, since {reason}", field=missing[0])


_EXAMPLE: dict[str, Any] = {"x": [[1, 2, 3, 4], [2, 4, 6, 9]], "dy": [[1, 0, 0, 0], [1, 1, 2, 0]]}


class LayernormBackwardRequest(_OfSlices):
    """The gradients of layernorm."""

    operation = "layernorm_backward"
    example: ClassVar[dict[str, Any]] = _EXAMPLE | {"gamma": [1, 1, 2, 2]}


class RmsnormBackwardRequest(_OfSlices):
    """The gradients of rmsnorm."""

    operation = "rmsnorm_backward"
    gradients = ("dx", "dgamma")
    example: ClassVar[dict[str, Any]] = _EXAMPLE | {"gamma": [1, 1, 2, 2]}


class GroupnormBackwardRequest(_OfChannels, BackwardRequest):
    """The gradients of groupnorm."""

    operation = "groupnorm_backward"
    example: ClassVar[dict[str, Any]] = _EXAMPLE | {"groups": 1}

    groups: Groups


class SoftmaxBackwardRequest(AlongAxes, BackwardRequest):
    """The gradient of softmax, or of its logarithm. x is the forward pass's input."""

    operation = "softmax_backward"
    gradients = ("dx",)
    example: ClassVar[dict[str, Any]] = _EXAMPLE

    log: Flag = False


class BatchnormBackwardRequest(_OfBatches, BackwardRequest):
    """The gradients of batchnorm."""

    operation = "batchnorm_backward"
    example: ClassVar[dict[str, Any]] = _EXAMPLE


class BatchnormRequest(_OfBatches):
    """Layernorm of each channel over all the other axes, with gamma and beta for each channel."""

    operation = "batchnorm"
    tensor_fields = ("x", "gamma", "beta", *RUNNING)  # in the order that users know
    example: ClassVar[dict[str, Any]] = {
        "x": [[1, 2], [3, 6], [5, 7]],
        "running_mean": [0, 0],
        "running_var": [1, 1],
    }

    beta: Tensor | None = None
    momentum: Annotated[float, Field(ge=0, le=1), BeforeValidator(finite)] = 0.1
    """The weight of this batch in the new running statistics."""
    stats: Flag = False
    """Also return the mean and inv_std that each channel was normalized by."""
    post: Functions = ()
    """Device functions applied to y before it is stored."""

    @property
    def output_names(self) -> tuple[str, ...]:
        updates = self.training and self.running_mean is not None
        return ("y", *("mean", "inv_std") * self.stats, *RUNNING * updates)
