"""A batch that is sent once, and the calls that then run it."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import DTypeField, Model, Shape, at_most, mapping
from kernelserve_api.operands import Operand
from kernelserve_api.requests.base import Request
from kernelserve_api.requests.batch import BatchRequest, Inputs
from kernelserve_api.tensors import Encoding, Name

MAX_PLACEHOLDERS = 1024


class TensorOutline(Model):
    """A tensor that comes later."""

    shape: Shape
    dtype: DTypeField = DType.FLOAT32


def _placeholders(value: object) -> Collection[str]:
    return at_most(MAX_PLACEHOLDERS, mapping(value), "tensors", "placeholders")


class PrepareRequest(BatchRequest):
    """A batch to keep. Its steps may also refer to placeholders, which each call fills in."""

    path = "/v1/prepared/{id}"
    example: ClassVar[dict[str, Any]] = {
        "placeholders": {"a": {"shape": [2, 3], "dtype": "float64"}},
        "steps": [{"operation": "layernorm", "x": {"ref": "a"}, "gamma": [1, 2, 3]}],
    }

    placeholders: Annotated[dict[Name, TensorOutline], BeforeValidator(_placeholders)] = Field(
        default_factory=dict
    )

    def _given_names(self) -> list[str]:
        if both := self.placeholders.keys() & self.inputs:
            message = f"placeholders: {brief(min(both))} is also the name of an input"
            raise InvalidRequest(message, field="placeholders")
        return [*self.placeholders, *self.inputs]


class CallRequest(Request):
    """A tensor for each placeholder of a prepared batch."""

    path = PrepareRequest.path
    example: ClassVar[dict[str, Any]] = {"inputs": {"a": [[1, 2, 3], [4, 6, 9]]}}

    inputs: Inputs = Field(default_factory=dict)
    encoding: Encoding = "data"
    """How a JSON reply holds its tensors."""

    def operands(self) -> dict[str, Operand]:
        return self.inputs
