"""The rules about element types that all operations share."""

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.requests import OperationRequest

_FLOATS = ", ".join(dtype for dtype in DType if dtype.is_float)


def accumulator(request: OperationRequest, x: DType) -> DType:
    """The float type to compute in."""
    if x is DType.FLOAT64 and request.acc_dtype is DType.FLOAT32:
        message = f"acc_dtype is {request.acc_dtype}, which is narrower than x, which is {x}"
        raise InvalidRequest(message, field="acc_dtype")
    return request.accumulator(x)


def float_result(request: OperationRequest, default: DType) -> DType:
    dtype = request.out_dtype or default.as_float
    if not dtype.is_float:
        message = f"out_dtype is {dtype}, but the result is a float: use one of {_FLOATS}"
        raise InvalidRequest(message, field="out_dtype")
    return dtype
