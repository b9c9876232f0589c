"""The rules about element types that all operations share."""

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.requests import OperationRequest

_FLOATS = ", ".join(dtype for dtype in DType if dtype.is_float)


def require_float(request: OperationRequest, field: str, dtype: DType) -> None:
    if not dtype.is_float:
        message = f"{field} is {dtype}, but {request.operation} takes one of {_FLOATS}"
        raise InvalidRequest(message, field=field)


def accumulator(request: OperationRequest, x: DType) -> DType:
    """The float type to compute in. Integers that give a float result are summed in float64."""
    if not x.is_float:
        return DType.FLOAT64
    acc = request.acc_dtype or (x if x is DType.FLOAT64 else DType.FLOAT32)
    if acc.itemsize < x.itemsize:
        message = f"acc_dtype is {acc}, which is narrower than x, which is {x}"
        raise InvalidRequest(message, field="acc_dtype")
    return acc


def float_result(request: OperationRequest, default: DType) -> DType:
    dtype = request.out_dtype or default
    if not dtype.is_float:
        message = f"out_dtype is {dtype}, but the result is a float: use one of {_FLOATS}"
        raise InvalidRequest(message, field="out_dtype")
    return dtype
