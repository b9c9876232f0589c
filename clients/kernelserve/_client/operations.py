"""The operations as methods, shared by both clients and by batches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, SupportsFloat, SupportsIndex, TypeAlias, TypedDict, TypeVar, Unpack

from numpy.typing import ArrayLike, DTypeLike

from kernelserve_api.enums import IndicesType, NanPropagation, ReduceTensorIndices, ReduceTensorOp
from kernelserve_api.instances import LayernormInstance
from kernelserve_api.operands import Handle
from kernelserve_api.replies import Instance
from kernelserve_api.requests import OperationRequest
from kernelserve_api.requests.distributions import HistogramRequest, QuantileRequest
from kernelserve_api.requests.operations import (
    GroupnormRequest,
    LayernormRequest,
    MapRequest,
    ReduceRequest,
    RmsnormRequest,
    SoftmaxRequest,
)
from kernelserve_api.requests.quantization import QuantizeRequest
from kernelserve_api.requests.statistics import CompareRequest, DescribeRequest, LogsumexpRequest
from kernelserve_api.requests.training import (
    BatchnormBackwardRequest,
    BatchnormRequest,
    GroupnormBackwardRequest,
    LayernormBackwardRequest,
    RmsnormBackwardRequest,
    SoftmaxBackwardRequest,
)

R = TypeVar("R")

TensorLike: TypeAlias = ArrayLike | Handle | Mapping[str, Any]
AxesLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | None
Number: TypeAlias = SupportsFloat
"""Also a tensor of rank 0, such as another call's result."""
Chain: TypeAlias = str | Sequence[str | Mapping[str, Any]]


class RunOptions(TypedDict, total=False):
    acc_dtype: DTypeLike | None
    fast: bool | None
    instance: str | Instance | LayernormInstance | None
    keep: bool | Sequence[str] | None


class Options(RunOptions, total=False):
    out_dtype: DTypeLike | None


class FusedOptions(Options, total=False):
    post: Chain | None


class StatsOptions(FusedOptions, total=False):
    stats: bool | None


class NormOptions(StatsOptions, total=False):
    residual: TensorLike | None
    quantize: DTypeLike | Mapping[str, Any] | None


class SliceOptions(Options, total=False):
    keepdims: bool | None


class NanOptions(SliceOptions, total=False):
    nan_propagation: NanPropagation | str | int | None


class ReduceOptions(FusedOptions, NanOptions, total=False):
    indices: ReduceTensorIndices | str | int | None
    indices_type: IndicesType | str | int | None
    alpha: Number | None
    beta: Number | None
    prior: TensorLike | None
    pre: Chain | None


class Operations(ABC, Generic[R]):
    """Each gives its one output, or a tuple of them. None stands for a field's default."""

    @abstractmethod
    def _submit(self, model: type[OperationRequest], /, **fields: Any) -> R: ...

    def layernorm(
        self,
        x: TensorLike,
        gamma: TensorLike | None = None,
        beta: TensorLike | None = None,
        axes: AxesLike = None,
        epsilon: Number | None = None,
        **options: Unpack[NormOptions],
    ) -> R:
        """Normalize over `axes` (the last), with `epsilon` (1e-5).

        Gives y, then scale with `quantize`, mean and inv_std with `stats`, and sum with `residual`.
        """
        return self._submit(
            LayernormRequest, x=x, gamma=gamma, beta=beta, axes=axes, epsilon=epsilon, **options
        )

    def rmsnorm(
        self,
        x: TensorLike,
        gamma: TensorLike | None = None,
        axes: AxesLike = None,
        epsilon: Number | None = None,
        **options: Unpack[NormOptions],
    ) -> R:
        """Divide by the root mean square over `axes` (the last), with `epsilon` (1e-5).

        Gives y, then scale with `quantize`, inv_std with `stats`, and sum with `residual`.
        """
        return self._submit(RmsnormRequest, x=x, gamma=gamma, axes=axes, epsilon=epsilon, **options)

    def groupnorm(
        self,
        x: TensorLike,
        groups: SupportsIndex,
        gamma: TensorLike | None = None,
        beta: TensorLike | None = None,
        epsilon: Number | None = None,
        channel_axis: SupportsIndex | None = None,
        **options: Unpack[FusedOptions],
    ) -> R:
        """Normalize groups of channels along `channel_axis` (1), with `epsilon` (1e-5)."""
        fields = {"gamma": gamma, "beta": beta, "epsilon": epsilon, "channel_axis": channel_axis}
        return self._submit(GroupnormRequest, x=x, groups=groups, **fields, **options)

    def softmax(
        self,
        x: TensorLike,
        axes: AxesLike = None,
        log: bool | None = None,
        **options: Unpack[FusedOptions],
    ) -> R:
        """Softmax over `axes` (the last), or with `log`, its logarithm."""
        return self._submit(SoftmaxRequest, x=x, axes=axes, log=log, **options)

    def reduce(
        self,
        x: TensorLike,
        op: ReduceTensorOp | str | int,
        axes: AxesLike = None,
        **options: Unpack[ReduceOptions],
    ) -> R:
        """`alpha * post(op(pre(x))) + beta * prior` over `axes` (all). Gives y, and indices."""
        return self._submit(ReduceRequest, x=x, op=op, axes=axes, **options)

    def map(self, x: TensorLike, steps: Chain | None = None, **options: Unpack[Options]) -> R:
        """Work out x and a chain of functions in one kernel. Gives y, then sin after `sincos`."""
        return self._submit(MapRequest, x=x, steps=steps, **options)

    def describe(self, x: TensorLike, axes: AxesLike = None, **options: Unpack[SliceOptions]) -> R:
        """A `Description` of the slices over `axes` (all), in one pass."""
        return self._submit(DescribeRequest, x=x, axes=axes, **options)

    def logsumexp(self, x: TensorLike, axes: AxesLike = None, **options: Unpack[SliceOptions]) -> R:
        """`log(sum(exp(x)))` over `axes` (all), without overflow."""
        return self._submit(LogsumexpRequest, x=x, axes=axes, **options)

    def compare(
        self,
        x: TensorLike,
        expected: TensorLike,
        axes: AxesLike = None,
        rtol: Number | None = None,
        atol: Number | None = None,
        **options: Unpack[SliceOptions],
    ) -> R:
        """A `Comparison` over `axes` (all). The tolerances default to PyTorch's for the type."""
        fields = {"expected": expected, "axes": axes, "rtol": rtol, "atol": atol}
        return self._submit(CompareRequest, x=x, **fields, **options)

    def histogram(
        self,
        x: TensorLike,
        bins: SupportsIndex,
        range: Sequence[Number] | None = None,
        axes: AxesLike = None,
        **options: Unpack[SliceOptions],
    ) -> R:
        """Count over `axes` (all), in `range` (the finite elements'). Gives counts and edges."""
        return self._submit(HistogramRequest, x=x, bins=bins, range=range, axes=axes, **options)

    def quantile(
        self,
        x: TensorLike,
        q: Number | Sequence[Number],
        axes: AxesLike = None,
        method: str | None = None,
        **options: Unpack[NanOptions],
    ) -> R:
        """Exact quantiles over `axes` (all). `method` is linear (the default), lower or higher."""
        return self._submit(QuantileRequest, x=x, q=q, axes=axes, method=method, **options)

    def quantize(
        self,
        x: TensorLike,
        out_dtype: DTypeLike,
        axes: AxesLike = None,
        group_size: SupportsIndex | None = None,
        scale: TensorLike | None = None,
        smooth_scale: TensorLike | None = None,
        qmax: Number | None = None,
        **options: Unpack[RunOptions],
    ) -> R:
        """Round to 8 bits, with a scale for each slice over `axes` (the last). Gives y, scale."""
        slices = {"axes": axes, "group_size": group_size}
        scales = {"scale": scale, "smooth_scale": smooth_scale, "qmax": qmax}
        return self._submit(
            QuantizeRequest, x=x, out_dtype=out_dtype, **slices, **scales, **options
        )

    def layernorm_backward(
        self,
        x: TensorLike,
        dy: TensorLike,
        gamma: TensorLike | None = None,
        axes: AxesLike = None,
        epsilon: Number | None = None,
        dsum: TensorLike | None = None,
        **options: Unpack[Options],
    ) -> R:
        """Gives dx, dgamma and dbeta. `dsum` is added to dx."""
        fields = {"gamma": gamma, "axes": axes, "epsilon": epsilon, "dsum": dsum}
        return self._submit(LayernormBackwardRequest, x=x, dy=dy, **fields, **options)

    def rmsnorm_backward(
        self,
        x: TensorLike,
        dy: TensorLike,
        gamma: TensorLike | None = None,
        axes: AxesLike = None,
        epsilon: Number | None = None,
        dsum: TensorLike | None = None,
        **options: Unpack[Options],
    ) -> R:
        """Gives dx and dgamma. `dsum` is added to dx."""
        fields = {"gamma": gamma, "axes": axes, "epsilon": epsilon, "dsum": dsum}
        return self._submit(RmsnormBackwardRequest, x=x, dy=dy, **fields, **options)

    def groupnorm_backward(
        self,
        x: TensorLike,
        dy: TensorLike,
        groups: SupportsIndex,
        gamma: TensorLike | None = None,
        epsilon: Number | None = None,
        channel_axis: SupportsIndex | None = None,
        **options: Unpack[Options],
    ) -> R:
        """Gives dx, dgamma and dbeta."""
        fields = {"gamma": gamma, "epsilon": epsilon, "channel_axis": channel_axis}
        return self._submit(
            GroupnormBackwardRequest, x=x, dy=dy, groups=groups, **fields, **options
        )

    def softmax_backward(
        self,
        x: TensorLike,
        dy: TensorLike,
        axes: AxesLike = None,
        log: bool | None = None,
        **options: Unpack[Options],
    ) -> R:
        """Gives dx. `x` is the input of softmax, not its result."""
        return self._submit(SoftmaxBackwardRequest, x=x, dy=dy, axes=axes, log=log, **options)

    def batchnorm(
        self,
        x: TensorLike,
        gamma: TensorLike | None = None,
        beta: TensorLike | None = None,
        running_mean: TensorLike | None = None,
        running_var: TensorLike | None = None,
        training: bool | None = None,
        momentum: Number | None = None,
        epsilon: Number | None = None,
        channel_axis: SupportsIndex | None = None,
        **options: Unpack[StatsOptions],
    ) -> R:
        """Normalize each channel of `channel_axis` (1), with `momentum` (0.1) and `epsilon` (1e-5).

        Gives y, then mean and inv_std with `stats`, then in `training` (the default) the new
        running_mean and running_var, if they were given.
        """
        running = {"running_mean": running_mean, "running_var": running_var, "momentum": momentum}
        fields = {"training": training, "epsilon": epsilon, "channel_axis": channel_axis, **running}
        return self._submit(BatchnormRequest, x=x, gamma=gamma, beta=beta, **fields, **options)

    def batchnorm_backward(
        self,
        x: TensorLike,
        dy: TensorLike,
        gamma: TensorLike | None = None,
        running_mean: TensorLike | None = None,
        running_var: TensorLike | None = None,
        training: bool | None = None,
        epsilon: Number | None = None,
        channel_axis: SupportsIndex | None = None,
        **options: Unpack[Options],
    ) -> R:
        """Gives dx, dgamma and dbeta. The running statistics matter only without `training`."""
        running = {"running_mean": running_mean, "running_var": running_var}
        fields = {"training": training, "epsilon": epsilon, "channel_axis": channel_axis, **running}
        return self._submit(BatchnormBackwardRequest, x=x, dy=dy, gamma=gamma, **fields, **options)
