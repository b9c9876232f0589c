"""Histograms and quantiles."""

import math

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import NanPropagation
from kernelserve_api.enums import ReduceTensorOp as Op
from kernelserve_api.requests.distributions import HistogramRequest, QuantileRequest
from kernelserve_api.views import resolve_axes
from kernelserve_kernels.ir.arithmetic import Arithmetic
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.distributions import Histogram, Quantile
from kernelserve_kernels.ir.problems import Reduction
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.operations.precision import float_result
from kernelserve_kernels.operations.registry import operation
from kernelserve_kernels.operations.workspace import Workspace
from kernelserve_kernels.planners.registry import solve


@operation(HistogramRequest, Histogram, ("counts", "edges"))
def histogram(request: HistogramRequest, work: Workspace) -> Histogram:
    shape = work.inputs["x"].shape
    axes = resolve_axes(request.axes, len(shape))
    counts = work.output("counts", DType.INT64, request.output_shape("counts", shape))
    edges = work.output("edges", DType.FLOAT64, request.output_shape("edges", shape))
    x = work.strided(work.view("x"))
    ends = request.range or (_finite_range(work, x) if x.size else (0.0, 1.0))
    return Histogram(x, axes, counts, edges, ends)


@operation(QuantileRequest, Quantile)
def quantile(request: QuantileRequest, work: Workspace) -> Quantile:
    x = work.inputs["x"]
    axes = resolve_axes(request.axes, len(x.shape))
    return Quantile(
        work.strided(work.view("x")),
        axes,
        work.output("y", float_result(request, x.dtype), request.output_shape("y", x.shape)),
        request.q if isinstance(request.q, tuple) else (request.q,),
        request.method,
        propagate_nan=request.nan_propagation is NanPropagation.PROPAGATE_NAN,
    )


def _finite_range(work: Workspace, x: Descriptor) -> tuple[Descriptor, Descriptor]:
    """The least and the greatest finite element, which stay on the device. NaN if there is none."""
    acc = DType.FLOAT64 if x.dtype.as_float is DType.FLOAT64 else DType.FLOAT32
    distinct, apply = View.of(x).without_repeats(), Arithmetic(acc)
    finite = apply("where", apply("isfinite", distinct), distinct, math.nan)
    first, pre, _ = work.operands(finite if x.dtype.is_float else distinct)
    low, high = (work.plan.allocate(name, DType.FLOAT64, ()) for name in ("low", "high"))
    axes = tuple(range(len(x.shape)))
    for op, y in ((Op.MIN, low), (Op.MAX, high)):
        solve(work.plan, Reduction(op, first, y, axes, acc, propagate_nan=False, pre=pre))
    return low, high
