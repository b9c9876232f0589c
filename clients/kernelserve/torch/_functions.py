"""The client's methods of the same names, made differentiable."""

from typing import Any, TypedDict, Unpack

from numpy.typing import DTypeLike

from kernelserve._client.clients import Client
from kernelserve._client.operations import AxesLike
from kernelserve.torch._autograd import Tensor, differentiable
from kernelserve_api.instances import LayernormInstance
from kernelserve_api.pytorch import is_torch
from kernelserve_api.replies import Instance


class Options(TypedDict, total=False):
    out_dtype: DTypeLike | None
    acc_dtype: DTypeLike | None
    fast: bool
    instance: str | Instance | LayernormInstance | None


def layernorm(
    ks: Client,
    x: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    axes: AxesLike = None,
    epsilon: float | None = None,
    *,
    stats: bool = False,
    residual: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """Gives y, then mean and inv_std with `stats` (with no gradient), and sum with `residual`."""
    fields = {"axes": axes, "epsilon": epsilon, "stats": stats, "residual": residual}
    return differentiable(ks, "layernorm", x=x, gamma=gamma, beta=beta, **fields, **options)


def rmsnorm(
    ks: Client,
    x: Tensor,
    gamma: Tensor | None = None,
    axes: AxesLike = None,
    epsilon: float | None = None,
    *,
    stats: bool = False,
    residual: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """Gives y, then inv_std with `stats` (with no gradient), and sum with `residual`."""
    fields = {"axes": axes, "epsilon": epsilon, "stats": stats, "residual": residual}
    return differentiable(ks, "rmsnorm", x=x, gamma=gamma, **fields, **options)


def softmax(
    ks: Client,
    x: Tensor,
    axes: AxesLike = None,
    log: bool | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Softmax over `axes` (the last), or with `log`, its logarithm."""
    return differentiable(ks, "softmax", x=x, axes=axes, log=log, **options)


def groupnorm(
    ks: Client,
    x: Tensor,
    groups: int,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float | None = None,
    channel_axis: int | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normalize groups of channels along `channel_axis` (1), with `epsilon` (1e-5)."""
    fields = {"groups": groups, "gamma": gamma, "beta": beta, "epsilon": epsilon}
    return _of_channels(ks, "groupnorm", x, channel_axis, **fields, **options)


def batchnorm(
    ks: Client,
    x: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool | None = None,
    momentum: float | None = None,
    epsilon: float | None = None,
    channel_axis: int | None = None,
    *,
    stats: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Gives y, then mean and inv_std with `stats` (with no gradient).

    In `training` (the default), the running statistics are updated in place, as in PyTorch.
    """
    running = {"running_mean": running_mean, "running_var": running_var, "momentum": momentum}
    fields = {"training": training, "epsilon": epsilon, "stats": stats, **running}
    return _of_channels(
        ks, "batchnorm", x, channel_axis, gamma=gamma, beta=beta, **fields, **options
    )


def _of_channels(
    ks: Client, operation: str, x: Tensor, channel_axis: int | None, **fields: Any
) -> Any:
    """A channels-last tensor is sent as it lies in memory, and its result is laid out alike."""
    if channel_axis not in (None, 1) or not _is_channels_last(x):
        return differentiable(ks, operation, x=x, channel_axis=channel_axis, **fields)
    found = differentiable(ks, operation, x=x.movedim(1, -1), channel_axis=-1, **fields)
    if isinstance(found, tuple):
        return found[0].movedim(-1, 1), *found[1:]
    return found.movedim(-1, 1)


def _is_channels_last(x: Tensor) -> bool:
    is_image = is_torch(x) and x.ndim in (4, 5)
    return is_image and not x.is_contiguous() and x.movedim(1, -1).is_contiguous()
