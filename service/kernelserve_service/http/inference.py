"""The bodies of the Open Inference Protocol, with its extension for binary tensors."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, StrictStr, WithJsonSchema

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorIndices
from kernelserve_api.errors import InvalidRequest, brief, unreadable
from kernelserve_api.fields import Model, Shape, flag, integer, mapping, unknown_field
from kernelserve_api.formats import json_text
from kernelserve_api.formats.media import Format
from kernelserve_api.formats.query import fields_from_text
from kernelserve_api.formats.replies import ReplyBody, json_numbers
from kernelserve_api.formats.requests import Limits, check_chains
from kernelserve_api.operands import Array
from kernelserve_api.replies import AnyNumber, Run
from kernelserve_api.requests import OperationRequest
from kernelserve_api.requests.base import check_names
from kernelserve_api.tensors import dense

HEADER_LENGTH = "inference-header-content-length"
MODEL_VERSION = "1"

DATATYPES = {dtype.replace("bfloat", "bf").replace("float", "fp").upper(): dtype for dtype in DType}
DATATYPE_OF = {dtype: name for name, dtype in DATATYPES.items()}
_HINTS = ("priority", "timeout", "content_type")  # Triton's and KServe's; they change no result
_OUTPUT_SWITCHES = {"stats": True, "indices": ReduceTensorIndices.FLATTENED_INDICES}


def _datatype(name: object) -> DType:
    if isinstance(name, str) and name in DATATYPES:
        return DATATYPES[name]
    raise InvalidRequest(f"expected one of {', '.join(DATATYPES)}, got {brief(name)}")


_Datatype = Annotated[
    DType, BeforeValidator(_datatype), WithJsonSchema({"type": "string", "enum": list(DATATYPES)})
]


class _TensorParameters(Model):
    content_type: StrictStr | None = None
    """KServe's hint of how to decode a tensor. It is ignored."""


class InputParameters(_TensorParameters):
    binary_data_size: Annotated[int, Field(ge=0), BeforeValidator(integer)] | None = None


class OutputParameters(_TensorParameters):
    binary_data: Annotated[bool, BeforeValidator(flag)] | None = None


class InferInput(Model):
    name: StrictStr
    shape: Shape
    datatype: _Datatype
    data: Annotated[Any, WithJsonSchema({"type": "array", "items": {}})] = None
    parameters: Annotated[InputParameters, BeforeValidator(InputParameters.parse)] = (
        InputParameters()
    )


class RequestedOutput(Model):
    name: StrictStr
    parameters: Annotated[OutputParameters, BeforeValidator(OutputParameters.parse)] = (
        OutputParameters()
    )


_Input = Annotated[InferInput, BeforeValidator(InferInput.parse)]
_Output = Annotated[RequestedOutput, BeforeValidator(RequestedOutput.parse)]


class InferRequest(Model):
    """The inputs are an operation's tensor fields, and the parameters are its other fields."""

    example: ClassVar[dict[str, Any]] = {
        "inputs": [{"name": "x", "shape": [2, 2], "datatype": "FP32", "data": [1, 2, 3, 5]}],
        "parameters": {"axes": "1"},
    }

    id: Annotated[StrictStr, Field(max_length=1024)] | None = None
    model_name: StrictStr | None = None
    """KServe's client sends it. The path alone chooses the model."""
    inputs: Annotated[list[_Input], Field(fail_fast=True)]
    outputs: Annotated[list[_Output], Field(fail_fast=True)] | None = None
    parameters: Annotated[dict[str, Any], BeforeValidator(mapping)] = Field(default_factory=dict)


class InferOutput(BaseModel):
    name: str
    shape: list[int]
    datatype: _Datatype
    data: list[AnyNumber | bool] | None = None
    parameters: InputParameters | None = None


class InferReply(BaseModel):
    """Describes what `write_inference` writes. The parameters are the operation's run."""

    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, str | float]
    outputs: list[InferOutput]


class Inference(NamedTuple):
    request: OperationRequest
    id: str | None
    is_binary: dict[str, bool]
    """For each output that is wanted, in order."""


def read_inference(
    model: type[OperationRequest],
    listed: Collection[str],
    header_bytes: int,
    limits: Limits,
    body: memoryview,
    *,
    may_copy: bool,
) -> Inference:
    """`listed` is every output in the model's metadata."""
    infer = InferRequest.parse(limits.loads(body[:header_bytes]))
    parameters = {k: v for k, v in infer.parameters.items() if k not in _HINTS}
    all_binary = parameters.pop("binary_data_output", None) is True
    tensors = _tensors(model, infer, body[header_bytes:], may_copy)
    request = model(**_fields(model, parameters), **tensors)
    check_chains(request, limits)

    choices = {output.name: output.parameters.binary_data for output in infer.outputs or ()}
    request = _with_outputs(request, choices)
    if choices.keys() == set(listed):  # A tool that names them all wants whichever there are.
        choices = {name: choices[name] for name in choices if name in request.output_names}
    check_names(choices, request.output_names, "outputs")
    is_binary = {
        name: all_binary if choice is None else choice
        for name, choice in (choices or dict.fromkeys(request.output_names)).items()
    }
    return Inference(request, infer.id, is_binary)


def _with_outputs(request: OperationRequest, wanted: Collection[str]) -> OperationRequest:
    """Asking for an output switches it on, unless a parameter has said otherwise."""
    if missing := set(wanted).difference(request.output_names):
        for field in _OUTPUT_SWITCHES.keys() & request.field_names - request.model_fields_set:
            with suppress(InvalidRequest):  # a sum has no indices
                switched = request.model_copy(update={field: _OUTPUT_SWITCHES[field]})
                if missing.intersection(switched.output_names):
                    return switched
    return request


def _fields(model: type[OperationRequest], parameters: Mapping[str, Any]) -> dict[str, Any]:
    for name in parameters:
        if name in model.tensor_fields:
            raise InvalidRequest(f"{name} is an input, not a parameter", field=name)
        if name in ("keep", "encoding"):
            raise InvalidRequest(f"{name} exists only under /v1", field=name)
    # The protocol's parameters are scalars, so a list comes as text, like one in a query.
    return fields_from_text(parameters.items())


def _tensors(
    model: type[OperationRequest], infer: InferRequest, raw: memoryview, may_copy: bool
) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for given in infer.inputs:
        name, dtype, size = given.name, given.datatype, given.parameters.binary_data_size
        if name not in model.tensor_fields:
            raise unknown_field(name, model.tensor_fields)
        if name in tensors:
            raise InvalidRequest(f"the input {name} is given twice", field=name)
        if (size is None) == (given.data is None):
            raise InvalidRequest(f"{name} needs either data or a binary_data_size", field=name)
        if size is None:
            tensors[name] = {"dtype": dtype, "shape": given.shape, "data": given.data}
            continue
        if size != (needed := prod(given.shape) * dtype.itemsize):
            message = (
                f"binary_data_size is {brief(size)}, but {dtype} {list(given.shape)} takes {needed}"
            )
            raise InvalidRequest(f"{name}: {message}", field=name)
        if size > len(raw):
            raise unreadable(f"{name} takes {size} bytes, but only {len(raw)} are left in the body")
        array = np.ndarray(given.shape, dtype.numpy, raw[:size])
        tensors[name], raw = dense(array, may_copy=may_copy), raw[size:]
    if len(raw):
        raise unreadable(f"the body has {len(raw)} bytes after its last input")
    return tensors


def write_inference(inference: Inference, outputs: Mapping[str, Array], run: Run) -> ReplyBody:
    """The JSON, which the outputs that are binary must follow."""
    return ReplyBody(Format.JSON, _reply(inference, outputs, run))


def _reply(inference: Inference, outputs: Mapping[str, Array], run: Run) -> Iterator[bytes]:
    reply = {"model_name": inference.request.operation, "model_version": MODEL_VERSION}
    if inference.id is not None:
        reply["id"] = inference.id
    yield _open(reply | {"parameters": run.model_dump()}) + b'"outputs":['
    for position, (name, is_binary) in enumerate(inference.is_binary.items()):
        array = outputs[name]
        output = {
            "name": name,
            "datatype": DATATYPE_OF[DType.of(array.dtype)],
            "shape": array.shape,
        }
        yield b"," * bool(position)
        if is_binary:
            yield json_text.dumps(output | {"parameters": {"binary_data_size": array.nbytes}})
        else:
            yield _open(output) + b'"data":['
            yield from json_numbers(array)
            yield b"]}"
    yield b"]}"


def _open(fields: Mapping[str, Any]) -> bytes:
    """A JSON object to which more members can be added."""
    return json_text.dumps(fields)[:-1] + b","
