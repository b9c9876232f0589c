"""Requests about a problem that has no data: to time its instances, or to show its kernels."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, WithJsonSchema

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import DTypeField, Flag, Shape, at_most, mapping, sequence
from kernelserve_api.operands import Ref
from kernelserve_api.requests.base import Request
from kernelserve_api.requests.operations import NormInstance, OperationRequest
from kernelserve_api.requests.programs import Architecture, Seconds
from kernelserve_api.requests.table import OPERATIONS, operation_named
from kernelserve_api.requests.training import RUNNING

MAX_PROFILED_INSTANCES = 1024


def _instances(value: object) -> Any:
    return at_most(MAX_PROFILED_INSTANCES, sequence(value), "entries", "instances")


class ProblemRequest(Request):
    """An operation on tensors that are only described."""

    noun: ClassVar[str]
    refused: ClassVar[tuple[str, ...]] = ("x", "keep", "encoding")

    operation: Annotated[str, WithJsonSchema({"type": "string", "enum": list(OPERATIONS)})]
    shape: Shape
    dtype: DTypeField = DType.FLOAT32
    fields: Annotated[dict[str, Any], BeforeValidator(mapping)] = Field(default_factory=dict)
    """The operation's other fields. A tensor field is true, to have it made, or false."""

    @property
    def _given(self) -> dict[str, Any]:
        return operation_named(self.operation).flattened(self.fields)

    @property
    def generated(self) -> tuple[str, ...]:
        """The tensors to make: those required or asked for, and gamma and beta unless refused."""
        model = OPERATIONS[self.operation]
        asked = {name: field.is_required() for name, field in model.model_fields.items()}
        asked |= {"gamma": True, "beta": True, "prior": bool(self.fields.get("beta"))}
        asked |= dict.fromkeys(RUNNING, self.fields.get("training") is False)
        asked |= {name: value for name, value in self._given.items() if value is not None}
        return tuple(name for name in model.tensor_fields if asked[name])

    def request(self, tensors: Mapping[str, Any] | None = None, **more: Any) -> OperationRequest:
        """The request to time. A generated tensor that is not given is a `Ref` of its own name."""
        model = OPERATIONS[self.operation]
        plain = {k: v for k, v in self._given.items() if k not in model.tensor_fields}
        refs = {name: Ref(name) for name in self.generated}
        return model(**(plain | refs | dict(tensors or {}) | more))

    def _check(self) -> None:
        model = operation_named(self.operation)
        for name, value in self._given.items():
            if name in self.refused:
                raise InvalidRequest(f"fields: {self.noun} takes no {name}", field=name)
            if name in model.tensor_fields and not isinstance(value, bool | None):
                message = f"fields: the node makes {name}, so say true or false, not {brief(value)}"
                raise InvalidRequest(message, field=name)
        self.request()


class ProfileRequest(ProblemRequest):
    """A problem whose data the node makes itself."""

    noun = "a profile"
    refused = (*ProblemRequest.refused, "instance")
    path = "/v1/profile"
    example: ClassVar[dict[str, Any]] = {
        "operation": "reduce",
        "shape": [16, 64],
        "dtype": "float32",
        "fields": {"op": "max", "axes": 0},
        "time_limit_s": 5,
    }

    instances: (
        Annotated[
            tuple[NormInstance, ...],
            Field(min_length=1, fail_fast=True),
            BeforeValidator(_instances),
        ]
        | None
    ) = None
    """Instances to try, or shell-style patterns. By default, the candidates for the problem."""
    save: Flag = False
    """Make the fastest correct instance the node's default for such problems."""
    time_limit_s: Seconds = 60.0


class ExplainRequest(ProblemRequest):
    """A problem whose kernels are to be shown, and not run."""

    noun = "an explanation"
    path = "/v1/explain"
    example: ClassVar[dict[str, Any]] = {"operation": "softmax", "shape": [16, 64]}

    arch: Architecture | None = None
    """By default, the device's."""
    assembly: Flag = False
