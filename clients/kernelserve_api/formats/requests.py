"""Whole request bodies: read in any format, and written as the SDK sends them."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from kernelserve_api.errors import (
    InvalidRequest,
    KernelServeError,
    LimitExceeded,
    brief,
    unreadable,
)
from kernelserve_api.expressions import in_field, is_expression
from kernelserve_api.fields import Model, at_most, printable, replaced
from kernelserve_api.formats import json_text, npy, safetensors
from kernelserve_api.formats.media import Body, Format, sniff
from kernelserve_api.formats.query import fields_from_text
from kernelserve_api.functions import MAX_CHAIN_LENGTH
from kernelserve_api.operands import Array, Computed, Operand, Ref
from kernelserve_api.requests import OPERATIONS, BatchRequest, OperationRequest, Request
from kernelserve_api.requests.prepared import CallRequest
from kernelserve_api.requests.profile import ProblemRequest
from kernelserve_api.requests.programs import EvaluateRequest, Program
from kernelserve_api.tensors import Buffer, operand_to_json, to_operand
from kernelserve_api.views import parse_view, view_to_json

RequestT = TypeVar("RequestT", bound=Request)
Query = tuple[tuple[str, str], ...]

_CALLS = {*OPERATIONS.values(), CallRequest}

# The most that a remembered request has.
_BATCH_CHARACTERS, _BATCH_OBJECTS = 32 << 10, 2 << 10
_CALL_CHARACTERS, _CALL_TENSORS = 512, 16


class Limits(NamedTuple):
    json_bytes: int = 64 << 20
    """Of a JSON body, and of a safetensors header."""
    json_depth: int = json_text.DEFAULT_DEPTH
    batch_steps: int = 1024
    batch_inputs: int = 16_384
    chain_steps: int = MAX_CHAIN_LENGTH

    def loads(self, text: Buffer | str) -> Any:
        return json_text.loads(text, self.json_depth, flag="--max-json-depth")


_DEFAULT_LIMITS = Limits()


def read_request(
    model: type[RequestT],
    body: Buffer,
    format: Format,
    query: Iterable[tuple[str, str]] = (),
    limits: Limits = _DEFAULT_LIMITS,
    may_copy: bool = True,
    shared: Mapping[str, Array] = {},
) -> RequestT:
    """The validated request. The arrays of a binary body are views of it, where they can be.

    `shared` are more tensors of a safetensors body, which came another way.
    """
    try:
        return _read(model, body, format, tuple(query), limits, may_copy, shared)
    except InvalidRequest as error:
        if error.code == "unreadable_body" and (found := sniff(body)) not in (None, format):
            message = f"the content type is {format}, but the body looks like {found} ({error})"
            raise unreadable(message) from None
        raise


def _read(
    model: type[RequestT],
    body: Buffer,
    format: Format,
    query: Query,
    limits: Limits,
    may_copy: bool,
    shared: Mapping[str, Array],
) -> RequestT:
    if format is Format.NPY:
        return _validate(model, {}, {"x": npy.read(body, may_copy=may_copy)}, query, limits)
    if format is Format.JSON:
        if len(body) > limits.json_bytes:
            raise LimitExceeded(
                f"the body has {len(body)} bytes, over the limit of {limits.json_bytes} for JSON: "
                "send safetensors or .npy"
            )
        value = limits.loads(body)
        is_x = isinstance(value, list) and "x" in model.tensor_fields
        return _validate(model, {"x": value} if is_x else _object(value), {}, query, limits)
    tensors, metadata = safetensors.read(body, limits.json_bytes, may_copy=may_copy)
    tensors |= shared
    text = metadata.get("request", "{}")
    recall = None if query else _memory_for(model, text, tensors)
    if not (recall and (known := recall(model, text, tuple(tensors), limits))):
        return _validate(model, _object(limits.loads(text)), tensors, query, limits)
    if not tensors:
        return cast(RequestT, known)
    fields = vars(known)
    named = fields.get("inputs", fields)
    operands = {name: Operand(array, named[name].view) for name, array in tensors.items()}
    changes = operands if named is fields else {"inputs": named | operands}
    return cast(RequestT, replaced(known, changes))


def _memory_for(
    model: type[Request], text: str, names: Collection[str]
) -> Callable[..., Request | None] | None:
    """Where a request may be remembered. No request answers for that memory, so it is bounded."""
    characters = len(text) + sum(map(len, names))
    if model is BatchRequest:
        objects = text.count("{") + len(names)
        is_short = characters <= _BATCH_CHARACTERS and objects <= _BATCH_OBJECTS
        return _remembered_batch if is_short else None
    is_short = characters <= _CALL_CHARACTERS and len(names) <= _CALL_TENSORS
    return _remembered_call if is_short and model in _CALLS else None


def _without_arrays(
    model: type[Request], text: str, names: tuple[str, ...], limits: Limits
) -> Request | None:
    """A caller in a loop sends the same fields each time, and no rule of theirs needs an array.

    None if an array may stand elsewhere than under its own name.
    """
    fields = _object(limits.loads(text))
    if names:
        has_inputs = "inputs" in model.field_names
        named = fields.get("inputs") if has_inputs else model.flattened(fields)
        if isinstance(named, dict) and any(map(_may_refer, named.values())):
            return None
        if not (has_inputs or set(names) <= set(model.tensor_fields)):
            return None
    return _validate(model, fields, dict.fromkeys(names, np.empty(0)), (), limits)


# They are apart, so that many single calls do not push out a batch, which is slower to check.
_remembered_batch = lru_cache(maxsize=32)(_without_arrays)
_remembered_call = lru_cache(maxsize=128)(_without_arrays)


def _validate(
    model: type[RequestT],
    fields: dict[str, Any],
    tensors: dict[str, Array],
    query: Query,
    limits: Limits,
) -> RequestT:
    for name, value in fields_from_text(query).items():
        if fields.get(name) is not None:
            message = f"{brief(name)} is given in both the query and the body"
            raise InvalidRequest(message, field=printable(name))
        fields[name] = value
    if has_inputs := "inputs" in model.field_names:
        _add_inputs(fields, tensors, limits)
    elif tensors:
        fields = model.flattened(fields)
        referred = _resolve_refs(fields, model.tensor_fields, tensors, "{}") if fields else set()
        _add_tensors(fields, _by_field(model, fields, tensors, referred), referred)
    request = model(**fields)
    if limits.chain_steps < MAX_CHAIN_LENGTH:
        check_chains(request, limits)
    if not has_inputs:
        _refuse_refs(request.operands())
    return request


def _object(fields: object) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise InvalidRequest(f'a request is an object such as {{"x": ...}}, got {brief(fields)}')
    return fields


def _may_refer(value: object) -> bool:
    return isinstance(value, dict) and ("ref" in value or is_expression(value))


def _resolve_refs(
    fields: dict[str, Any], names: Iterable[str], tensors: dict[str, Array], label: str
) -> set[str]:
    """Put the body's tensors in place of the refs to them. Returns the names referred to."""
    referred: set[str] = set()

    def resolved(tensor: Operand) -> Operand:
        if not isinstance(ref := tensor.source, Ref):
            return tensor
        if ref.name not in tensors:
            place = operand.place_of(tensor)
            problem = f"the ref {brief(ref.name)} is not one of the body's {brief(list(tensors))}"
            raise InvalidRequest(f"{place}: {problem}" if place else problem)
        referred.add(ref.name)
        return Operand(tensors[ref.name], tensor.view)

    for name in names:
        if name in fields and _may_refer(fields[name]):
            try:
                operand = to_operand(fields[name])
                fields[name] = operand.with_tensors(resolved)
            except InvalidRequest as error:
                raise in_field(label.format(printable(name)), error) from None
    return referred


def _by_field(
    model: type[Request], fields: dict[str, Any], tensors: dict[str, Array], referred: set[str]
) -> dict[str, Array]:
    """A file of one tensor can be sent as it is, whatever it calls that tensor."""
    by_field = {}
    for name, array in tensors.items():
        if name in model.tensor_fields:
            by_field[name] = array
        elif name not in referred:
            could_be_x = "x" in model.tensor_fields and name not in model.field_names
            if could_be_x and len(tensors) == 1 and fields.get("x") is None:
                return {"x": array}
            raise InvalidRequest(
                f"the body holds a tensor named {brief(name)}, "
                f"which is not one of {list(model.tensor_fields)}, and no ref names it",
                field=printable(name),
            )
    return by_field


def _add_inputs(fields: dict[str, Any], tensors: dict[str, Array], limits: Limits) -> None:
    if isinstance(steps := fields.get("steps"), list):
        at_most(limits.batch_steps, steps, "operations in one batch", "steps", "--max-batch-steps")
    if fields.get("inputs") is None:
        fields["inputs"] = {}
    if isinstance(inputs := fields["inputs"], dict):
        names = inputs.keys() | tensors.keys() if tensors else inputs
        at_most(limits.batch_inputs, names, "tensors", "inputs", "--max-batch-inputs")
        if tensors:
            _add_tensors(inputs, tensors, _resolve_refs(inputs, inputs, tensors, "inputs[{!r}]"))


def _add_tensors(fields: dict[str, Any], tensors: dict[str, Array], referred: set[str]) -> None:
    """Add the binary tensors to the fields. The JSON may give such a tensor a view, and no more."""
    for name, array in tensors.items():
        given = fields.get(name)
        if given is None:
            fields[name] = Operand(array)
        elif isinstance(given, dict) and given.keys() == {"view"}:
            try:
                fields[name] = Operand(array, parse_view(given["view"]))
            except InvalidRequest as error:
                raise InvalidRequest(f"{printable(name)}: {error}", field=printable(name)) from None
        elif name not in referred:
            message = f"{brief(name)} is given both as a binary tensor and as a field"
            raise InvalidRequest(message, field=printable(name))


def check_chains(request: Request, limits: Limits) -> None:
    """Enforce a node's limit on chains, where it is lower than the models' own."""
    if isinstance(request, OperationRequest):
        for field in request.chain_fields:
            chain = getattr(request, field)
            at_most(limits.chain_steps, chain, "functions in one chain", field, "--max-chain-steps")
    elif isinstance(request, ProblemRequest):
        check_chains(request.request(), limits)
    elif isinstance(request, EvaluateRequest):
        for expected in request.expected.values():
            check_chains(expected.request, limits)
    elif isinstance(request, BatchRequest):
        for step in request.steps:
            try:
                check_chains(step.request, limits)
            except KernelServeError as error:
                raise error.in_step(step.name) from None


def _refuse_refs(operands: dict[str, Operand]) -> None:
    for field, operand in operands.items():
        if not isinstance(operand.source, (Ref, Computed)):
            continue
        for tensor in operand.tensors:
            if isinstance(ref := tensor.source, Ref):
                raise InvalidRequest(
                    f"{field}{operand.place_of(tensor)}: the ref {brief(ref.name)} means nothing "
                    "outside a batch, unless it names a safetensors body's tensor",
                    field=field,
                )


def write_request(request: Request) -> Body:
    """A safetensors body that views the request's arrays."""
    if isinstance(request, BatchRequest):
        arrays = _Arrays(request.inputs)
        fields = _batch_fields(request, arrays)
    elif isinstance(request, Program):
        arrays = _Arrays(request.given_inputs)
        fields = _program_fields(request, arrays)
    elif isinstance(request, CallRequest):
        arrays = _Arrays(request.inputs)
        fields = _options(request, ["inputs"]) | {"inputs": arrays.fields()}
    else:
        _refuse_refs(operands := request.operands())
        arrays = _Arrays(operands)
        fields = _options(request, request.tensor_fields) | arrays.fields()
    return safetensors_body(arrays.tensors, {"request": json_text.dumps(fields).decode()})


def safetensors_body(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> Body:
    return Body(Format.SAFETENSORS, safetensors.write(tensors, metadata), tensors, metadata)


def _options(request: Model, excluded: Iterable[str]) -> dict[str, Any]:
    """The fields that the caller set, as JSON."""
    wanted = request.__pydantic_fields_set__.difference(excluded)
    return request.model_dump(mode="json", include=wanted, exclude_unset=True) if wanted else {}


class _Arrays:
    """A body's tensors. One that refs name is sent once, however many they are."""

    def __init__(self, named: dict[str, Operand]) -> None:
        """`named` are a request's fields, or its inputs."""
        self._named = named
        self.tensors: dict[str, Array] = {}
        self._refs: dict[Hashable, Operand] = {}

    def fields(self) -> dict[str, Any]:
        """Take the named arrays, and return what JSON must still say."""
        fields: dict[str, Any] = {}
        for name, operand in self._named.items():
            if isinstance(operand.source, np.ndarray):
                self.tensors[name] = operand.source
                if operand.view:
                    fields[name] = {"view": view_to_json(operand.view)}
            else:
                fields[name] = self.to_json(operand)
        return fields

    def to_json(self, operand: Operand) -> dict[str, Any]:
        """Take an operand's arrays, and leave refs to them."""
        if isinstance(operand.source, np.ndarray):
            operand = self._as_ref(operand)
        elif isinstance(operand.source, Computed):
            operand = operand.with_tensors(self._as_ref)
        return operand_to_json(operand)

    def _as_ref(self, tensor: Operand) -> Operand:
        if not isinstance(tensor.source, np.ndarray):
            return tensor
        if not self._refs:
            for name, each in self._named.items():
                if isinstance(each.source, np.ndarray) and not each.view:
                    self._refs[each.identity] = Operand(Ref(name))
        if (ref := self._refs.get(id(tensor.source))) is None:  # far quicker than its identity
            ref = self._refs.get(identity := tensor.identity) or self._add(tensor.source)
            self._refs[identity] = self._refs[id(tensor.source)] = ref
        return Operand(ref.source, tensor.view) if tensor.view else ref

    def _add(self, array: Array) -> Operand:
        name = f"#{len(self.tensors)}"
        while name in self.tensors or name in self._named:
            name += "#"
        self.tensors[name] = array
        return Operand(Ref(name))


def _batch_fields(batch: BatchRequest, arrays: _Arrays) -> dict[str, Any]:
    """An array that steps hold directly becomes an input."""
    inputs = arrays.fields()
    steps = []
    for position, (name, request) in enumerate(batch.steps):
        step = _step_fields(request, arrays)
        if name != str(position):
            step["name"] = name
        steps.append(step)
    return {"inputs": inputs, "steps": steps, **_options(batch, ("inputs", "steps"))}


def _step_fields(request: OperationRequest, arrays: _Arrays) -> dict[str, Any]:
    step = _options(request, request.tensor_fields)
    step["operation"] = request.operation
    for field, operand in request.operands().items():
        step[field] = arrays.to_json(operand)
    return step


def _program_fields(program: Program, arrays: _Arrays) -> dict[str, Any]:
    """As in a batch, every array becomes an input. A kernel gets only those that it is passed."""
    fields = _options(program, ("inputs", "outputs", "expected"))
    drawn = {name: _options(random, ()) for name, random in program.random_inputs.items()}
    fields["inputs"] = drawn | arrays.fields()
    fields["outputs"] = {
        name: _options(out, ["fill"]) | {"fill": out.fill and arrays.to_json(out.fill)}
        for name, out in program.outputs.items()
    }
    if isinstance(program, EvaluateRequest):
        fields["expected"] = {
            name: _step_fields(request, arrays) | {"output": output}
            for name, (request, output) in program.expected.items()
        }
    return fields
