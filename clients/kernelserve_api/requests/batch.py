"""Several operations in one request."""

from itertools import starmap
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator

from kernelserve_api.errors import InvalidRequest, KernelServeError, brief
from kernelserve_api.fields import mapping, sequence
from kernelserve_api.operands import Operand, Ref
from kernelserve_api.requests.base import Keep, Request, check_names, names
from kernelserve_api.requests.operations import OperationRequest
from kernelserve_api.requests.table import OPERATIONS, operation_named
from kernelserve_api.tensors import MAX_NAME_LENGTH, Encoding, Name, Tensor, to_operand

MAX_STEP_NAME_LENGTH = MAX_NAME_LENGTH // 2


class BatchStep(NamedTuple):
    name: str
    request: OperationRequest

    @property
    def output_names(self) -> list[str]:
        """The step's outputs, as `ref`, `outputs` and `keep` spell them."""
        return [f"{self.name}.{output}" for output in self.request.output_names]


def _inputs(value: object) -> dict[str, Any]:
    """Pydantic gets only the first bad tensor, since it would keep an error for each."""
    operands = {}
    for name, tensor in mapping(value).items():
        try:
            operands[name] = to_operand(tensor)
        except InvalidRequest:
            return {name: tensor}
    return operands


Inputs = Annotated[dict[Name, Tensor], BeforeValidator(_inputs)]


def _steps(value: object) -> tuple[BatchStep, ...]:
    steps = tuple(starmap(_step, enumerate(sequence(value))))
    if not steps:
        raise InvalidRequest("a batch needs at least one step")
    return steps


def _step(position: int, value: object) -> BatchStep:
    if isinstance(value, BatchStep):
        return value
    name = str(position)
    try:
        fields = dict(mapping(value))
        if (given := fields.pop("name", None)) is not None:
            name = _step_name(given)
        return BatchStep(name, operation_named(fields.pop("operation", None))(**fields))
    except KernelServeError as error:
        raise error.in_step(name) from None


def _step_name(name: object) -> str:
    if isinstance(name, str) and 0 < len(name) <= MAX_STEP_NAME_LENGTH and name.isprintable():
        return name
    message = f"name: expected 1 to {MAX_STEP_NAME_LENGTH} printable characters, got {brief(name)}"
    raise InvalidRequest(message, field="name")


def _steps_to_json(steps: tuple[BatchStep, ...]) -> list[dict[str, Any]]:
    return [
        {"name": name, "operation": request.operation}
        | request.model_dump(mode="json", exclude_unset=True)
        for name, request in steps
    ]


class _StepsSchema:
    """The JSON schema of the steps: each is an operation's request, plus a name and operation."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        choices = []
        for operation, model in OPERATIONS.items():
            request = handler.resolve_ref_schema(handler(model.__pydantic_core_schema__))
            properties = {
                "name": {"type": ["string", "null"], "maxLength": MAX_STEP_NAME_LENGTH},
                "operation": {"type": "string", "enum": [operation]},
                **request["properties"],
            }
            choices.append(
                {
                    "title": f"{operation} step",
                    "type": "object",
                    "properties": properties,
                    "required": ["operation", *request["required"]],
                    "additionalProperties": False,
                }
            )
        return {"type": "array", "minItems": 1, "items": {"anyOf": choices}}


_Steps = Annotated[
    tuple[BatchStep, ...], PlainValidator(_steps), PlainSerializer(_steps_to_json), _StepsSchema()
]


class BatchRequest(Request):
    """Steps that run in order. Each may read the inputs, and the outputs of earlier steps."""

    path = "/v1/batch"
    example: ClassVar[dict[str, Any]] = {
        "inputs": {"a": [[1, 2, 3], [4, 6, 9]]},
        "steps": [
            {"name": "n", "operation": "layernorm", "x": {"ref": "a"}},
            {"name": "m", "operation": "reduce", "x": {"ref": "n.y"}, "op": "amax", "axes": 0},
        ],
        "outputs": ["m.y"],
    }

    inputs: Inputs = Field(default_factory=dict)
    steps: _Steps
    """An unnamed step is named by its position, from 0."""
    outputs: Annotated[tuple[str, ...], BeforeValidator(names)] | None = None
    """The outputs to return, as `step.output`. By default, the last step's."""
    keep: Keep = False
    """The outputs to leave on the device; true for all of `outputs`."""
    encoding: Encoding = "data"
    """How a JSON reply holds its tensors."""

    @property
    def output_names(self) -> tuple[str, ...]:
        """Everything in the reply, the kept outputs included."""
        wanted = self.steps[-1].output_names if self.outputs is None else self.outputs
        return tuple(dict.fromkeys((*wanted, *(() if self.keep is True else self.keep or ()))))

    @property
    def kept(self) -> tuple[str, ...]:
        """The outputs that stay on the device."""
        return self.output_names if self.keep is True else self.keep or ()

    def operands(self) -> dict[str, Operand]:
        """The inputs by name, and the tensors of each step as `step/field`."""
        in_steps = {}
        for name, request in self.steps:
            for field, operand in request.operands().items():
                in_steps[f"{name}/{field}"] = operand
        return in_steps | self.inputs

    def _given_names(self) -> list[str]:
        """What the first step may refer to."""
        return list(self.inputs)

    def _check(self) -> None:
        for name, operand in self.inputs.items():
            for tensor in operand.tensors:
                if isinstance(tensor.source, Ref):
                    verb = "be" if tensor is operand else "hold"
                    message = f"inputs: {brief(name)} cannot {verb} a ref"
                    raise InvalidRequest(f"{message}, except to a binary tensor", field="inputs")
        known = dict.fromkeys(given := self._given_names())
        for step in self.steps:
            try:
                _check_step(step, known)
            except InvalidRequest as error:
                raise error.in_step(step.name) from None
        produced = dict.fromkeys(list(known)[len(given) :])
        check_names(self.outputs or (), produced, "outputs")
        check_names(self.keep if isinstance(self.keep, tuple) else (), produced, "keep")


def _check_step(step: BatchStep, known: dict[str, None]) -> None:
    """Check what a step reads against the names known so far, and add those that it writes."""
    request = step.request
    if request.keep or request.encoding != "data":
        field = "keep" if request.keep else "encoding"
        raise InvalidRequest(f"{field} is a field of the batch, not of a step", field=field)
    for field, operand in request.operands().items():
        for tensor in operand.tensors:
            if isinstance(ref := tensor.source, Ref) and ref.name not in known:
                raise InvalidRequest(
                    f"{field}{operand.place_of(tensor)}: the ref {brief(ref.name)} is neither an "
                    f"input nor an earlier step's output; the latest are {brief(list(known)[-8:])}",
                    field=field,
                )
    for output in request.output_names:
        if (name := f"{step.name}.{output}") in known:
            raise InvalidRequest(f"name: {name!r} is taken by a step or an input", field="name")
        known[name] = None
