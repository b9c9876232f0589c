"""The nine reductions."""

from math import prod

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import NanPropagation
from kernelserve_api.enums import ReduceTensorOp as Op
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.requests.operations import ReduceRequest
from kernelserve_api.views import resolve_axes
from kernelserve_kernels.ir.arithmetic import chain
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.problems import Reduction
from kernelserve_kernels.operations.precision import accumulator, float_result
from kernelserve_kernels.operations.registry import operation
from kernelserve_kernels.operations.workspace import Workspace


@operation(ReduceRequest, Reduction, ("y", "indices"))
def reduce(request: ReduceRequest, work: Workspace) -> Reduction:
    x = work.inputs["x"]
    axes = tuple(sorted(resolve_axes(request.axes, len(x.shape))))
    length, shape = prod(x.shape[axis] for axis in axes), request.output_shape("y", x.shape)
    if request.op.selects and length == 0 and 0 not in shape:
        raise InvalidRequest(
            f"x has shape {list(x.shape)}, so its slices over axes {list(axes)} are empty, "
            f"and {request.op} of nothing has no value",
            field="x",
        )
    y = work.output("y", _result_type(request, x.dtype), shape)
    indices = (
        work.output("indices", _index_type(request, length), shape) if request.indices else None
    )
    is_float = x.dtype.is_float or bool(request.pre)
    first, pre, others = work.operands(work.arithmetic.chain(x, request.pre) if request.pre else x)
    return Reduction(
        request.op,
        first,
        y,
        axes,
        accumulator(request, x.dtype) if is_float else DType.FLOAT64,
        propagate_nan=request.nan_propagation is NanPropagation.PROPAGATE_NAN,
        indices=indices,
        alpha=request.alpha + 0.0,
        beta=request.beta + 0.0,
        prior=_prior(work, shape) if request.beta else None,
        pre=pre,
        post=chain(request.post, request.fast),
        others=others,
    )


def _result_type(request: ReduceRequest, x: DType) -> DType:
    result = request.output_dtype("y", x)
    if x.is_float or request.pre or request.op in (Op.AVG, Op.NORM2):
        return float_result(request, result)
    float_only = {
        "alpha": request.alpha != 1,
        "beta": request.beta != 0,
        "post": bool(request.post),
        "out_dtype": request.out_dtype not in (None, result),
    }
    for field, is_given in float_only.items():
        if is_given:
            value = "" if field == "post" else f" ({getattr(request, field)})"
            message = f"{field}{value} needs a float result, but {request.op} of {x} gives {result}"
            raise InvalidRequest(message, field=field)
    return result


def _index_type(request: ReduceRequest, length: int) -> DType:
    dtype = request.output_dtype("indices", DType.INT64)
    largest = 2 ** (8 * dtype.itemsize - 1) - 1
    if length - 1 > largest:
        raise InvalidRequest(
            f"indices_type {request.indices_type} holds indices up to {largest}, "
            f"but a slice has {length} elements, so its last index is {length - 1}",
            field="indices_type",
        )
    return dtype


def _prior(work: Workspace, shape: tuple[int, ...]) -> Descriptor:
    prior = work.inputs["prior"]
    if prior.shape != shape:
        message = f"prior has shape {list(prior.shape)}, but the result has shape {list(shape)}"
        raise InvalidRequest(message, field="prior")
    return work.contiguous(work.view("prior"))
