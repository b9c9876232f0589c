"""The element types that tensors may have."""

from enum import StrEnum
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np


class DType(StrEnum):
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    INT8 = "int8"
    UINT8 = "uint8"
    INT16 = "int16"  # only as an index type
    INT32 = "int32"
    INT64 = "int64"

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(ml_dtypes.bfloat16 if self is DType.BFLOAT16 else self.value)

    @cached_property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value
