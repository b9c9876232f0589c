"""What each call sends, and how its answer is read. Both clients use these."""

import sys
from array import ArrayType
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import numpy as np
from pydantic import TypeAdapter
from pydantic_core import from_json

from kernelserve._client.transfers import Progress, check_progress
from kernelserve_api.errors import InvalidRequest, NotFound, brief, error_from_json
from kernelserve_api.fields import mapping
from kernelserve_api.formats import json_text, safetensors
from kernelserve_api.formats.media import Body, Format
from kernelserve_api.formats.replies import read_reply, resident_from_json
from kernelserve_api.formats.requests import write_request
from kernelserve_api.operands import Array, Handle, Operand, Ref, Resident
from kernelserve_api.printing import escaped_lines
from kernelserve_api.pytorch import from_torch, is_torch, to_torch
from kernelserve_api.replies import (
    BatchResult,
    Compilation,
    Error,
    Evaluation,
    Explanation,
    InstanceList,
    Instances,
    LaunchRun,
    Profile,
    ProfileProgress,
    Replicas,
    Residents,
    Result,
    Run,
    Summary,
    UploadId,
)
from kernelserve_api.requests import BatchRequest, OperationRequest, ProfileRequest, PutRequest
from kernelserve_api.requests.profile import ExplainRequest, ProblemRequest
from kernelserve_api.requests.programs import (
    CompileRequest,
    EvaluateRequest,
    LaunchRequest,
    Program,
)
from kernelserve_api.requests.uploads import PartRequest, UploadRequest
from kernelserve_api.views import Transform, view_to_json

T = TypeVar("T")
ProgramT = TypeVar("ProgramT", bound=Program)

Headers = dict[bytes, bytes]
"""By lower-case name."""

REPLICA_HEADER = b"kernelserve-replica"
CALL_HEADER = "kernelserve-call"

_RUNS = TypeAdapter(dict[str, Run])
_EVENT: TypeAdapter[Error | ProfileProgress] = TypeAdapter(Error | ProfileProgress)
_DETACHED_BYTES = 1 << 20


class Answer(NamedTuple):
    status: int
    headers: Headers
    body: memoryview
    shared: Mapping[str, Array] = {}
    """The outputs that came through shared memory."""

    @property
    def replica(self) -> str | None:
        return self.headers.get(REPLICA_HEADER, b"").decode() or None

    def json(self) -> Any:
        return from_json(bytes(self.body))


@dataclass(slots=True)
class ApiCall(Generic[T]):
    method: str
    path: str
    parse: Callable[[Answer], T]
    body: Body | None = None
    accept: str = Format.JSON.value
    replica: str | None = None
    operands: Collection[Operand] = ()
    """What the size of its reply depends on."""
    creates_tensor: bool = False
    id: str | None = None
    """Of the attempt in progress, if it creates a tensor. `abandon` frees that by this id."""
    shared: str | None = None
    """The header that tells of shared memory."""
    refused_by: str | None = None
    """The replica that last refused it."""
    on_line: Callable[[bytes], None] | None = None
    """Receives each line of a streamed reply."""
    progress: Progress | None = None
    """Is told how its body goes, in place of the client's."""


def run(request: object, remote: Callable[[Resident], Any]) -> ApiCall[Any]:
    """Any operation, batch or launch. `remote` wraps the outputs that were kept."""
    if not isinstance(request, (OperationRequest, BatchRequest, LaunchRequest)):
        raise InvalidRequest(f"expected an operation's or a batch's request, got {brief(request)}")

    as_torch = torch_outputs(request) if "torch" in sys.modules else ()

    def parse(answer: Answer) -> Result | BatchResult:
        outputs, metadata = outputs_of(answer, request.output_names, remote, as_torch)
        if isinstance(request, BatchRequest):
            return BatchResult(outputs, _RUNS.validate_json(metadata["runs"]))
        kind = LaunchRun if isinstance(request, LaunchRequest) else Run
        return Result(outputs, kind.model_validate_json(metadata["run"]))

    return ApiCall(
        "POST",
        request.path,
        parse,
        write_request(request),
        accept=Format.SAFETENSORS.value,
        replica=replica_of(operands := request.operands().values()),
        operands=operands,
        creates_tensor=bool(request.kept),
    )


def outputs_of(
    answer: Answer,
    names: Iterable[str],
    remote: Callable[[Resident], Any],
    as_torch: Collection[str],
) -> tuple[dict[str, Any], dict[str, str]]:
    """And the reply's metadata."""
    tensors, metadata = read_reply(answer.body)
    outputs = {}
    for name in names:
        tensor = answer.shared[name] if name in answer.shared else tensors[name]
        if isinstance(tensor, Resident):
            outputs[name] = remote(replace(tensor, replica=answer.replica))
            continue
        # A view would keep the whole reply alive, so copy a small output of a large reply.
        if tensor.nbytes <= _DETACHED_BYTES < len(answer.body) - tensor.nbytes * 8:
            tensor = tensor.copy()
        outputs[name] = to_torch(tensor) if name in as_torch else tensor
    return outputs, metadata


def returned(request: OperationRequest, outputs: Collection[Any]) -> Any:
    """What an operation's method returns: its one output, or a tuple, which may be a named one."""
    if request.result_type is not None:
        return request.result_type(*outputs)
    return _one_or_all(outputs)


def _one_or_all(outputs: Collection[Any]) -> Any:
    return next(iter(outputs)) if len(outputs) == 1 else tuple(outputs)


def torch_outputs(
    request: OperationRequest | BatchRequest | LaunchRequest, placeholders: Iterable[str] = ()
) -> Collection[str]:
    """An output is a torch tensor if its operation's x was, or any tensor in that expression.

    `placeholders` are those that torch tensors fill.
    """
    if isinstance(request, OperationRequest):
        return request.output_names if request.x.from_torch else ()
    if isinstance(request, LaunchRequest):
        return (
            request.output_names if any(x.from_torch for x in request.operands().values()) else ()
        )
    names = {*placeholders, *(name for name, x in request.inputs.items() if x.from_torch)}
    for step in request.steps:
        for x in step.request.x.tensors:
            if x.from_torch or (isinstance(x.source, Ref) and x.source.name in names):
                names.update(step.output_names)
    return names


def replica_of(operands: Iterable[Operand], known: str | None = None) -> str | None:
    replicas = set() if known is None else {known}
    for operand in operands:
        for tensor in operand.tensors:
            if isinstance(source := tensor.source, Resident) and source.replica is not None:
                replicas.add(source.replica)
    if len(replicas) > 1:
        raise NotFound(
            f"the tensors live on different replicas, {sorted(replicas)}: "
            "store tensors that are used together with put(x, near=other)",
            code="wrong_replica",
        )
    return next(iter(replicas), None)


def memory_of(value: Any) -> Array | None:
    """A view of a value's own memory, if that is all there is to it."""
    if type(value) is np.ndarray:
        return value
    if is_torch(value):
        return from_torch(value)
    is_buffer = isinstance(value, np.ndarray | ArrayType | memoryview)
    return np.asarray(value) if is_buffer and not np.ma.is_masked(value) else None


def _near(other: object) -> list[Operand]:
    if isinstance(other, Handle) and isinstance(other.__operand__().source, Resident):
        return [other.__operand__()]
    if other is not None:
        raise InvalidRequest(f"near: expected a remote tensor, got {brief(other)}", field="near")
    return []


def _stored(answer: Answer) -> Resident:
    return replace(resident_from_json(answer.json()), replica=answer.replica)


def put(x: object, near: object) -> ApiCall[Resident]:
    request = PutRequest(x=x)
    body, replica = write_request(request), replica_of([request.x, *_near(near)])
    return ApiCall("POST", request.path, _stored, body, replica=replica, creates_tensor=True)


def begin_upload(x: Array, near: object) -> ApiCall[tuple[Resident, int]]:
    """Gives the tensor, and the most elements that a part may hold."""

    def parse(answer: Answer) -> tuple[Resident, int]:
        return _stored(answer), UploadId(**answer.json()).part_size

    request, replica = UploadRequest(shape=x.shape, dtype=x.dtype), replica_of(_near(near))
    body = Body(Format.JSON, [request.model_dump_json().encode()])
    call = ApiCall("POST", request.path, parse, body, replica=replica, creates_tensor=True)
    return replace(call, progress=lambda _: None)  # Its few bytes would pass for the whole upload.


def upload_part(
    tensor: Resident, offset: int, x: Array, progress: Progress | None
) -> ApiCall[None]:
    request = PartRequest(x=x, offset=offset)
    path, body = request.path.format(id=quote(tensor.id, safe="")), write_request(request)
    return ApiCall("PATCH", path, lambda _: None, body, replica=tensor.replica, progress=progress)


def _tensor_path(tensor: Resident, suffix: str = "", view: tuple[Transform, ...] = ()) -> str:
    query = "?" + urlencode({"view": json_text.dumps(view_to_json(view))}) if view else ""
    return f"/v1/tensors/{quote(tensor.id, safe='')}{suffix}{query}"


def fetch(tensor: Resident, view: tuple[Transform, ...]) -> ApiCall[Array]:
    def parse(answer: Answer) -> Array:
        return (answer.shared or safetensors.read(answer.body)[0])["x"]

    path = _tensor_path(tensor, view=view)
    accept, operands = Format.SAFETENSORS.value, [Operand(tensor, view)]
    return ApiCall("GET", path, parse, accept=accept, replica=tensor.replica, operands=operands)


def summary(tensor: Resident, view: tuple[Transform, ...]) -> ApiCall[Summary]:
    path = _tensor_path(tensor, "/summary", view)
    return ApiCall("GET", path, lambda a: Summary.model_validate(a.json()), replica=tensor.replica)


def free(tensor: Resident) -> ApiCall[None]:
    return ApiCall("DELETE", _tensor_path(tensor), lambda _: None, replica=tensor.replica)


def abandon(call_id: str, replica: str | None) -> ApiCall[list[str]]:
    """Free what a call has kept, or will keep. A balancer's answer names all its replicas."""

    def parse(answer: Answer) -> list[str]:
        return answer.headers.get(b"kernelserve-replicas", b"").decode().split()

    return ApiCall("DELETE", f"/v1/calls/{call_id}", parse, replica=replica)


def instances(operation: str | None) -> ApiCall[Instances]:
    def parse(answer: Answer) -> Instances:
        return Instances(InstanceList.model_validate(answer.json()).instances)

    query = "" if operation is None else "?" + urlencode({"operation": operation})
    return ApiCall("GET", f"/v1/instances{query}", parse)


def _facts(path: str) -> ApiCall[Any]:
    return ApiCall("GET", path, lambda answer: dict(answer.json()))


def device() -> ApiCall[dict[str, Any]]:
    return _facts("/v1/device")


def cache(kernels: bool) -> ApiCall[dict[str, Any]]:
    return _facts("/v1/cache?kernels=true" if kernels else "/v1/cache")


def tensors() -> ApiCall[Residents]:
    return _facts(PutRequest.path)


def replicas() -> ApiCall[Replicas]:
    return _facts("/v1/replicas")


def _problem(model: type[ProblemRequest], arguments: Mapping[str, Any]) -> Body:
    """`arguments` mixes the request's own fields with those of its operation."""
    own = {k: v for k, v in arguments.items() if k in model.field_names}
    fields = {k: v for k, v in arguments.items() if k not in own}
    request = model(**own | {"fields": fields | dict(mapping(own.get("fields") or {}))})
    # The operation's model turns arrays, enums and dtypes into plain JSON.
    operation = request.request()
    # An older service refuses a field that it does not know, even if that is false.
    named = {*request.generated, *operation.flattened(request.fields)} - {"x"}
    tensors = {name: name in request.generated for name in operation.tensor_fields if name in named}
    plain = operation.model_dump(
        mode="json", exclude_unset=True, exclude=set(operation.tensor_fields)
    )
    body = request.model_dump(mode="json", exclude_unset=True, exclude={"fields"})
    return Body(Format.JSON, [json_text.dumps(body | {"fields": plain | tensors})])


def explain(arguments: Mapping[str, Any]) -> ApiCall[Explanation]:
    body = _problem(ExplainRequest, arguments)
    return ApiCall("POST", ExplainRequest.path, lambda a: Explanation(**a.json()), body)


def compile_source(**fields: Any) -> ApiCall[Compilation]:
    text = CompileRequest(**fields).model_dump_json(exclude_unset=True).encode()
    body = Body(Format.JSON, [text])
    return ApiCall("POST", CompileRequest.path, lambda a: Compilation(**a.json()), body)


def evaluate(request: EvaluateRequest) -> ApiCall[Evaluation]:
    body, replica = write_request(request), replica_of(request.operands().values())
    return ApiCall("POST", request.path, lambda a: Evaluation(**a.json()), body, replica=replica)


def with_program(model: type[ProgramT], program: object, fields: Mapping[str, Any]) -> ProgramT:
    given = program if isinstance(program, Program) else Program.parse(program)
    own = {name: getattr(given, name) for name in given.model_fields_set & model.field_names}
    return model(**own | {name: value for name, value in fields.items() if value is not None})


def launched(result: Result) -> Any:
    """What `launch` returns. It shows what the kernels printed, as a local GPU would."""
    assert isinstance(result.run, LaunchRun)
    print(end=escaped_lines(result.run.printed))
    return _one_or_all(result.outputs.values())


def profile(
    arguments: Mapping[str, Any], progress: Callable[[ProfileProgress], object] | None
) -> ApiCall[Profile]:
    check_progress(progress)

    def on_line(line: bytes) -> None:
        try:
            event = _EVENT.validate_json(line)
        except ValueError:
            return  # the last line, which `parse` reads, or refuses if it is not kernelserve's
        if isinstance(event, Error):
            raise error_from_json(event.model_dump(), 200)
        if progress is not None:
            progress(event)

    return ApiCall(
        "POST",
        ProfileRequest.path,
        lambda answer: Profile.model_validate(answer.json()),
        _problem(ProfileRequest, arguments),
        accept="application/x-ndjson",
        on_line=on_line,
    )
