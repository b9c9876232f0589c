"""What all requests have in common."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BeforeValidator

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import Model, sequence
from kernelserve_api.operands import Operand
from kernelserve_api.tensors import Tensor


def names(value: object) -> tuple[str, ...]:
    items = sequence(value)
    if not all(isinstance(item, str) for item in items):
        raise InvalidRequest(f"expected a list of names, got {brief(value)}")
    return tuple(dict.fromkeys(items))


def _keep(value: object) -> bool | tuple[str, ...]:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, list | tuple):
        return names(value)
    raise InvalidRequest(f"expected true, false or a list of output names, got {brief(value)}")


Keep = Annotated[bool | tuple[str, ...], BeforeValidator(_keep)]


def check_names(wanted: Collection[str], available: Collection[str], field: str) -> None:
    for name in wanted:
        if name not in available:
            message = f"{field}: {brief(name)} is not one of {brief(list(available))}"
            raise InvalidRequest(message, field=field)


class Request(Model):
    """The body of a POST."""

    path: ClassVar[str]
    tensor_fields: ClassVar[tuple[str, ...]] = ()
    example: ClassVar[dict[str, Any]]
    """A JSON body that every device accepts."""

    @classmethod
    def flattened(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields as given, but with any tensor within one moved out to a field of its own."""
        return fields

    def operands(self) -> dict[str, Operand]:
        """The tensors that were given, by field."""
        fields = self.__dict__
        return {name: fields[name] for name in filter(fields.get, self.tensor_fields)}

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        result: dict[str, Any] = handler(schema)
        handler.resolve_ref_schema(result)["examples"] = [cls.example]
        return result


class PutRequest(Request):
    """Store a tensor on the device."""

    path = "/v1/tensors"
    tensor_fields = ("x",)
    example: ClassVar[dict[str, Any]] = {"x": {"dtype": "float32", "data": [[1, 2, 3], [4, 5, 6]]}}

    x: Tensor
