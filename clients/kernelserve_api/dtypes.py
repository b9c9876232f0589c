"""The element types that tensors may have."""

from contextlib import suppress
from enum import StrEnum
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from kernelserve_api.errors import InvalidRequest, brief


class DType(StrEnum):
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    INT8 = "int8"
    UINT8 = "uint8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    BOOL = "bool"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E4M3FNUZ = "float8_e4m3fnuz"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT8_E5M2FNUZ = "float8_e5m2fnuz"

    @staticmethod
    def of(dtype: np.dtype[Any]) -> "DType":
        """The type that a NumPy dtype of either byte order stands for."""
        return _BY_NUMPY.get(dtype) or DType.parse(dtype.name)

    @staticmethod
    def parse(value: Any) -> "DType":
        """The type that a name, or a NumPy or torch dtype, stands for."""
        if isinstance(value, np.dtype | type):
            with suppress(TypeError):
                value = np.dtype(value).name
        elif type(value).__module__ == "torch":
            value = str(value).removeprefix("torch.")
        if isinstance(value, str) and value in _BY_NAME:
            return _BY_NAME[value]
        raise InvalidRequest(f"the dtype {brief(value)} is not one of {', '.join(DType)}")

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.value, self.value))

    @cached_property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return not issubclass(self.numpy.type, np.integer | np.bool_)

    @cached_property
    def is_signed(self) -> bool:
        return not issubclass(self.numpy.type, np.unsignedinteger | np.bool_)

    @cached_property
    def is_in_numpy(self) -> bool:
        """False for the types that `ml_dtypes` adds, which other libraries cannot exchange."""
        return not hasattr(ml_dtypes, self.value)

    @cached_property
    def as_float(self) -> "DType":
        """What an operation that needs a float makes of this type."""
        if self.is_float:
            return self if self.itemsize > 1 else DType.FLOAT32
        return DType.FLOAT32 if self.itemsize <= 2 else DType.FLOAT64


_BY_NAME = {dtype.value: dtype for dtype in DType}
_BY_NUMPY = {dtype.numpy: dtype for dtype in DType}

ADDED_FLOATS = tuple(dtype.numpy.type for dtype in DType if not dtype.is_in_numpy)
"""The classes of the scalars that are floats, but not `np.floating`."""
