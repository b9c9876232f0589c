"""Describe, logsumexp and compare: reductions with reducers of their own."""

from dataclasses import replace

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.requests.operations import SlicesRequest
from kernelserve_api.requests.statistics import CompareRequest, DescribeRequest, LogsumexpRequest
from kernelserve_api.results import Comparison, Description
from kernelserve_api.views import Lengths, resolve_axes
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.formulas import Call, Expression
from kernelserve_kernels.ir.problems import Reduction, Statistic
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.operations.precision import accumulator, float_result
from kernelserve_kernels.operations.registry import operation
from kernelserve_kernels.operations.workspace import Workspace

# `torch.testing.assert_close`'s rtol and atol, from the coarsest type. It wants the others equal.
_TOLERANCES = {
    **{dtype: (0.0, 0.0) for dtype in DType if dtype.is_float and dtype.itemsize == 1},
    DType.BFLOAT16: (1.6e-2, 1e-5),
    DType.FLOAT16: (1e-3, 1e-5),
    DType.FLOAT32: (1.3e-6, 1e-5),
    DType.FLOAT64: (1e-7, 1e-7),
}


@operation(LogsumexpRequest, Reduction)
def logsumexp(request: LogsumexpRequest, work: Workspace) -> Reduction:
    x = work.inputs["x"]
    y = work.output("y", float_result(request, x.dtype), request.output_shape("y", x.shape))
    return _reduction(Statistic.LOGSUMEXP, request, work, x, y)


@operation(DescribeRequest, Reduction, Description._fields)
def describe(request: DescribeRequest, work: Workspace) -> Reduction:
    outputs = _outputs(request, work)
    problem = _reduction(Statistic.DESCRIBE, request, work, work.inputs["x"], outputs["mean"])
    return replace(problem, outputs=tuple(outputs.items()))


@operation(CompareRequest, Reduction, Comparison._fields)
def compare(request: CompareRequest, work: Workspace) -> Reduction:
    x, expected = (work.arithmetic.read(work.inputs[field]) for field in ("x", "expected"))
    _check_broadcast(expected.shape, x.shape)
    defaults = (pair for dtype, pair in _TOLERANCES.items() if dtype in (x.dtype, expected.dtype))
    rtol, atol = next(defaults, (0.0, 0.0))
    rtol = rtol if request.rtol is None else float(request.rtol)
    atol = atol if request.atol is None else float(request.atol)

    held = DType.FLOAT64 if DType.FLOAT64 in (x.held, expected.held) else DType.FLOAT32
    terms = (*x.terms, *expected.terms, rtol, atol, Call("sides", arity=4, effort=1))
    pairs, outputs = Expression(terms, x.shape, held, held), _outputs(request, work)
    problem = _reduction(Statistic.COMPARE, request, work, pairs, outputs["bias"])
    return replace(problem, indices=outputs["worst"], outputs=tuple(outputs.items()))


def _reduction(
    op: Statistic, request: SlicesRequest, work: Workspace, x: View | Expression, y: Descriptor
) -> Reduction:
    axes = tuple(sorted(resolve_axes(request.axes, len(x.shape))))
    first, pre, others = work.operands(x)
    return Reduction(op, first, y, axes, accumulator(request, x.dtype), pre=pre, others=others)


def _outputs(request: SlicesRequest, work: Workspace) -> dict[str, Descriptor]:
    x = work.inputs["x"]
    return {
        name: work.output(
            name, request.output_dtype(name, x.dtype), request.output_shape(name, x.shape)
        )
        for name in request.output_names
    }


def _check_broadcast(expected: Lengths, x: Lengths) -> None:
    ends = zip(reversed(expected), reversed(x), strict=False)
    if len(expected) > len(x) or any(given not in (1, wanted) for given, wanted in ends):
        raise InvalidRequest(
            f"expected has shape {list(expected)}, which does not broadcast to x's {list(x)}",
            field="expected",
        )
