"""Layernorm, and rmsnorm, which is layernorm without the mean and beta."""

import math
from dataclasses import replace

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.requests.operations import LayernormRequest, RmsnormRequest
from kernelserve_api.views import resolve_axes
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.normalizations import Norm, Normalization
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.operations.normalization import normalization, weights
from kernelserve_kernels.operations.quantize import quantizer
from kernelserve_kernels.operations.registry import operation
from kernelserve_kernels.operations.workspace import Workspace
from kernelserve_kernels.planners.gathers import fill


@operation(LayernormRequest, Normalization, ("y", "scale", "mean", "inv_std", "sum"))
def layernorm(request: LayernormRequest, work: Workspace) -> Normalization | None:
    return _normalize(Norm.LAYER, request, work)


@operation(RmsnormRequest, Normalization, ("y", "scale", "inv_std", "sum"))
def rmsnorm(request: RmsnormRequest, work: Workspace) -> Normalization | None:
    return _normalize(Norm.RMS, request, work)


def _normalize(
    norm: Norm, request: LayernormRequest | RmsnormRequest, work: Workspace
) -> Normalization | None:
    x = work.inputs["x"]
    axes, quantize = resolve_axes(request.axes, len(x.shape)), request.quantize
    total, out_dtype = _sum_written_first(work), quantize.out_dtype if quantize else None
    problem = normalization(norm, request, work, axes, out_dtype, total)
    if quantize:
        resolve_axes(quantize.axes, len(x.shape), "quantize.axes")  # The norm has `axes` too.
        problem = replace(problem, quantizer=quantizer(quantize, work))
    statistics = {
        name: work.output(name, problem.acc, request.output_shape(name, x.shape))
        for name in (request.statistics if request.stats else ())
    }
    if total is not None:
        work.plan.outputs["sum"] = total
    elif "residual" in work.inputs:
        residual = work.strided(work.view("residual"))
        problem = replace(problem, residual=residual, sum=work.output("sum", x.dtype, x.shape))
    problem = replace(
        problem,
        epsilon=request.epsilon + 0.0,
        gamma=weights(work, "gamma", problem.axes),
        beta=weights(work, "beta", problem.axes),
        mean=statistics.get("mean"),
        inv_std=statistics.get("inv_std"),
    )
    if problem.y.size:
        return problem
    for statistic in statistics.values():
        fill(work.plan, statistic, math.nan)  # as the AVG of an empty slice is
    return None


def _sum_written_first(work: Workspace) -> Descriptor | None:
    """Check the residual. The norms' kernels add only tensors of floats with 16 bits or more."""
    residual, x = work.inputs.get("residual"), work.inputs["x"]
    if residual is None:
        return None
    if (residual.dtype, residual.shape) != (x.dtype, x.shape):
        raise InvalidRequest(
            f"residual is {residual.dtype} {list(residual.shape)}, "
            f"but must match x, which is {x.dtype} {list(x.shape)}",
            field="residual",
        )
    if isinstance(x, View) and isinstance(residual, View) and x.dtype is x.dtype.as_float:
        return None
    floats = (work.arithmetic.as_float(term) for term in (x, residual))
    return work.write(work.arithmetic("add", *floats), x.dtype.as_float)
