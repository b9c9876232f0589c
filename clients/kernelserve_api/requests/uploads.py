"""A tensor that is sent in parts, since one body could not hold it."""

from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.fields import Integer
from kernelserve_api.requests.base import Request
from kernelserve_api.requests.prepared import TensorOutline
from kernelserve_api.tensors import Tensor


class UploadRequest(TensorOutline, Request):
    """Set room aside for a tensor. It can be read once its last part has come."""

    path = "/v1/uploads"
    example: ClassVar[dict[str, Any]] = {"shape": [2, 3], "dtype": "float32"}


class PartRequest(Request):
    """The next elements of an upload, in row-major order. Sending a part again changes nothing."""

    path = "/v1/uploads/{id}"
    tensor_fields = ("x",)
    example: ClassVar[dict[str, Any]] = {"x": {"dtype": "float32", "data": [4, 5, 6]}, "offset": 3}

    x: Tensor
    """Of the upload's type, and of any shape."""
    offset: Annotated[Integer, Field(ge=0)]
    """How many elements come before these."""

    def _check(self) -> None:
        if self.x.view or not isinstance(self.x.source, np.ndarray):
            raise InvalidRequest("x: a part holds its values, and has no view", field="x")
