"""The operations as methods, shared by both clients and by batches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar, Unpack

from numpy.typing import ArrayLike, DTypeLike

from kernelserve_api.enums import IndicesType, NanPropagation, ReduceTensorIndices, ReduceTensorOp
from kernelserve_api.instances import LayernormInstance
from kernelserve_api.replies import Instance
from kernelserve_api.requests import OperationRequest
from kernelserve_api.requests.operations import (
    GroupnormRequest,
    LayernormRequest,
    MapRequest,
    ReduceRequest,
    RmsnormRequest,
    SoftmaxRequest,
)
from kernelserve_api.tensors import Handle

R = TypeVar("R")

TensorLike: TypeAlias = ArrayLike | Handle | Mapping[str, Any]
AxesLike: TypeAlias = int | Sequence[int] | None
Chain: TypeAlias = str | Sequence[str | Mapping[str, Any]]


class Options(TypedDict, total=False):
    out_dtype: DTypeLike | None
    acc_dtype: DTypeLike | None
    fast: bool
    instance: str | Instance | LayernormInstance | None
    keep: bool | Sequence[str]


class FusedOptions(Options, total=False):
    post: Chain | None


class NormOptions(FusedOptions, total=False):
    stats: bool
    residual: TensorLike | None


class ReduceOptions(FusedOptions, total=False):
    keepdims: bool
    nan_propagation: NanPropagation | str | int
    indices: ReduceTensorIndices | str | int
    indices_type: IndicesType | str | int
    alpha: float
    beta: float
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
        epsilon: float | None = None,
        **options: Unpack[NormOptions],
    ) -> R:
        """Normalize over `axes` (the last), with `epsilon` (1e-5).

        Gives y, then mean and inv_std with `stats`, then sum with `residual`.
        """
        return self._submit(
            LayernormRequest, x=x, gamma=gamma, beta=beta, axes=axes, epsilon=epsilon, **options
        )

    def rmsnorm(
        self,
        x: TensorLike,
        gamma: TensorLike | None = None,
        axes: AxesLike = None,
        epsilon: float | None = None,
        **options: Unpack[NormOptions],
    ) -> R:
        """Divide by the root mean square over `axes` (the last), with `epsilon` (1e-5).

        Gives y, then inv_std with `stats`, then sum with `residual`.
        """
        return self._submit(RmsnormRequest, x=x, gamma=gamma, axes=axes, epsilon=epsilon, **options)

    def groupnorm(
        self,
        x: TensorLike,
        groups: int,
        gamma: TensorLike | None = None,
        beta: TensorLike | None = None,
        epsilon: float | None = None,
        channel_axis: int | None = None,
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

    def map(self, x: TensorLike, steps: Chain, **options: Unpack[Options]) -> R:
        """Run a chain of device functions as one kernel. Gives y, then sin after a `sincos`."""
        return self._submit(MapRequest, x=x, steps=steps, **options)


def one_or_all(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
