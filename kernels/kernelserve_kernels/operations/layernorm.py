"""Layernorm, and rmsnorm, which is layernorm without the mean and beta."""

import math
from dataclasses import replace

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.requests.operations import LayernormRequest, RmsnormRequest
from kernelserve_api.views import resolve_axes
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.normalizations import Norm, Normalization
from kernelserve_kernels.operations.normalization import normalization
from kernelserve_kernels.operations.registry import operation
from kernelserve_kernels.operations.workspace import Workspace


@operation(LayernormRequest, Normalization, ("y", "mean", "inv_std", "sum"))
def layernorm(request: LayernormRequest, work: Workspace) -> Normalization | None:
    return _normalize(Norm.LAYER, request, work)


@operation(RmsnormRequest, Normalization, ("y", "inv_std", "sum"))
def rmsnorm(request: RmsnormRequest, work: Workspace) -> Normalization | None:
    return _normalize(Norm.RMS, request, work)


def _normalize(
    norm: Norm, request: LayernormRequest | RmsnormRequest, work: Workspace
) -> Normalization | None:
    x = work.inputs["x"]
    problem = normalization(norm, request, work, resolve_axes(request.axes, len(x.shape)))
    statistics = {
        name: work.output(name, problem.acc, request.output_shape(name, x.shape))
        for name in (request.statistics if request.stats else ())
    }
    residual = _residual(work)
    problem = replace(
        problem,
        epsilon=request.epsilon + 0.0,
        gamma=_weights(work, "gamma", problem.axes),
        beta=_weights(work, "beta", problem.axes),
        residual=residual,
        sum=residual and work.output("sum", x.dtype, x.shape),
        mean=statistics.get("mean"),
        inv_std=statistics.get("inv_std"),
    )
    if problem.y.size:
        return problem
    for statistic in statistics.values():
        work.fill(statistic, math.nan)  # as the AVG of an empty slice is
    return None


def _weights(work: Workspace, field: str, axes: tuple[int, ...]) -> Descriptor | None:
    """Gamma or beta, broadcast to the shape of x."""
    weights, shape = work.inputs.get(field), work.inputs["x"].shape
    if weights is None:
        return None
    slice_shape = tuple(shape[axis] for axis in axes)
    if weights.shape == slice_shape:
        weights = weights.reshape([n if axis in axes else 1 for axis, n in enumerate(shape)])
    elif len(weights.shape) != len(shape) or any(
        length not in (1, wanted) for length, wanted in zip(weights.shape, shape, strict=True)
    ):
        raise InvalidRequest(
            f"{field} has shape {list(weights.shape)}, but must have shape {list(slice_shape)}, "
            f"that of axes {list(axes)} of x, or have rank {len(shape)} and broadcast "
            f"to {list(shape)}",
            field=field,
        )
    return work.strided(weights.broadcast(shape))


def _residual(work: Workspace) -> Descriptor | None:
    residual, x = work.inputs.get("residual"), work.inputs["x"]
    if residual is None:
        return None
    if (residual.dtype, residual.shape) != (x.dtype, x.shape):
        raise InvalidRequest(
            f"residual is {residual.dtype} {list(residual.shape)}, "
            f"but must match x, which is {x.dtype} {list(x.shape)}",
            field="residual",
        )
    return work.strided(residual)
