"""From a body to a request model, and from outputs to a reply, each where it stalls nobody."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar
from urllib.parse import parse_qsl

from kernelserve_api.errors import InvalidRequest, LimitExceeded
from kernelserve_api.fields import unknown_field
from kernelserve_api.formats import json_text, media, requests
from kernelserve_api.formats.costs import MOST_KEPT_PER_BYTE, ParseCost
from kernelserve_api.formats.media import Body, Format
from kernelserve_api.formats.replies import ReplyBody
from kernelserve_api.requests import Request
from kernelserve_api.tensors import CopyNeeded, Encoding, Part
from kernelserve_kernels.devices.base import Bytes
from kernelserve_kernels.engine.graph import Value
from kernelserve_service.http.body import SNIFF_BYTES, check_json_size, read_body
from kernelserve_service.http.exchange import Exchange
from kernelserve_service.http.openapi import BINARY, parameter
from kernelserve_service.http.sharing import shared_tensors
from kernelserve_service.node.text import LOOP_PARSE_BYTES, THREAD_PARSE_BYTES

T = TypeVar("T", covariant=True)
R = TypeVar("R", bound=Request)

SAFETENSORS_BODY = {Format.SAFETENSORS.value: BINARY}
BINARY_BODIES = {**SAFETENSORS_BODY, Format.NPY.value: BINARY}
MAX_QUERY_FIELDS = 1024

# The event loop counts, copies or writes this many bytes in about a millisecond.
_COUNTED_BYTES = _COPIED_BYTES = 256 << 10
_WRITTEN_BYTES = 48 << 10

_UNCOUNTED_BYTES = 512  # For a small call, assuming the worst is quicker than counting.
_THREAD_JSON_BYTES = 1 << 20  # Single calls on more text would hold the GIL for too long.
_TEXT_BYTES_PER_NUMBER = 26  # the longest float64, and a separator


class Reader(Protocol[T]):
    """It must pickle. Unless it `may_copy` a binary tensor, it raises `CopyNeeded`."""

    def __call__(self, body: memoryview, /, *, may_copy: bool) -> T: ...


async def read_request(exchange: Exchange, model: type[R]) -> tuple[R, Format]:
    """The validated request, and the format for its reply."""
    content_type = exchange.header(b"content-type") or None
    labelled = media.check_content_type(content_type)
    json_end = partial(_json_end, labelled)
    if exchange.declared_bytes and labelled is Format.JSON:
        check_json_size(exchange, exchange.declared_bytes)
    body = await read_body(exchange, json_end)
    sent = media.request_format(content_type, body.data)
    json_bytes = _json_end(sent, body[:SNIFF_BYTES].tobytes(), len(body))
    query, limits = _query_pairs(exchange), exchange.settings.limits
    shared = shared_tensors(exchange)
    read = partial(
        requests.read_request, model, format=sent, query=query, limits=limits, shared=shared
    )
    return await decode(exchange, read, body, json_bytes, query), reply_format(exchange, sent)


def reply_format(exchange: Exchange, default: Format) -> Format:
    return media.reply_format(exchange.header(b"accept") or None, default)


def text_bytes(spelled: Iterable[Value], encoding: Encoding = "data") -> int:
    """The most memory that it takes to spell these outputs out in JSON."""
    if encoding == "data":
        return sum(output.size * _TEXT_BYTES_PER_NUMBER for output in spelled)
    return sum(output.nbytes * 4 // 3 for output in spelled)


def read_query(exchange: Exchange, known: Collection[str]) -> dict[str, str]:
    """The query of a request that has no body."""
    fields: dict[str, str] = {}
    for name, value in _query_pairs(exchange):
        if name not in known:
            raise unknown_field(name, known)
        if name in fields:
            raise InvalidRequest(f"{name} is in the query twice", field=name)
        fields[name] = value
    return fields


async def decode(
    exchange: Exchange,
    read: Reader[T],
    body: Bytes,
    json_bytes: int,
    query: Sequence[tuple[str, str]] = (),
) -> T:
    """Count what it takes to `read` a body that starts with JSON, and read it where that suits."""
    scheduler, job = exchange.scheduler, exchange.job
    admission, raw_bytes = scheduler.admission, len(body) - json_bytes
    check_json_size(exchange, json_bytes)
    may_copy = raw_bytes <= _COPIED_BYTES
    with job.timing("decode"):
        if json_bytes <= _UNCOUNTED_BYTES and may_copy and not query:
            admission.claim(job, json_bytes * MOST_KEPT_PER_BYTE + raw_bytes)
            return read(body.data, may_copy=True)

        cost = await _cost_of(exchange, body[:json_bytes], query)
        kept_bytes, peak_bytes = cost.kept_bytes, cost.peak_bytes
        if peak_bytes > THREAD_PARSE_BYTES or json_bytes > _THREAD_JSON_BYTES:
            # The request comes back as a copy, whose objects are larger. Meanwhile, the child has
            # the raw tensors and may align them, and each end remembers all that it has pickled.
            copied_bytes = max(job.body_bytes - json_bytes, 0) + cost.structure_bytes
            admission.claim(job, kept_bytes + copied_bytes)
            with admission.claiming(job, peak_bytes + 2 * copied_bytes):
                return await scheduler.text.processes.call(job, partial(_read, read, body, True))

        admission.claim(job, kept_bytes + raw_bytes * may_copy)
        with admission.claiming(job, peak_bytes - kept_bytes):
            try:
                work = partial(_read, read, body, may_copy)
                return await scheduler.text.parse(job, work, peak_bytes)
            except CopyNeeded:
                admission.claim(job, raw_bytes)
            work = partial(_read, read, body, True)
            if peak_bytes <= LOOP_PARSE_BYTES:  # Only the copy is slow, and it needs no GIL.
                return await scheduler.on_thread(job, work)
            return await scheduler.text.parse(job, work, peak_bytes)


def _read(read: Reader[T], body: Bytes, may_copy: bool) -> T:
    """An array can be sent to another process, and a memoryview cannot."""
    return read(body.data, may_copy=may_copy)


async def _cost_of(exchange: Exchange, text: Bytes, query: Sequence[tuple[str, str]]) -> ParseCost:
    cost = ParseCost()
    if query:
        cost.add(",".join(map(":".join, query)).encode())
    if len(text) <= _COUNTED_BYTES:
        cost.add(text.tobytes())
    else:
        starts = range(0, len(text), _COUNTED_BYTES)
        async for start in exchange.scheduler.text.in_turns(exchange.job, starts):
            cost.add(text[start : start + _COUNTED_BYTES].tobytes())
    return cost


async def encode(exchange: Exchange, write: Callable[[], ReplyBody]) -> Body:
    """JSON is spelled into one buffer, since many small ones would stay in the heap once freed."""
    with exchange.job.timing("encode"):
        body = write()
        if body.format is not Format.JSON:
            return Body(body.format, list(body.parts))
        text = bytearray()
        slices = _spell(body.parts, text)
        if next(slices, None):
            async for _ in exchange.scheduler.text.in_turns(exchange.job, slices):
                pass
        return Body(body.format, [memoryview(text)])


def _spell(parts: Iterable[Part], text: bytearray) -> Iterator[int]:
    """Add the parts to the text, and pause after each slice of it."""
    paused_at = 0
    for part in parts:
        text += part
        if len(text) - paused_at >= _WRITTEN_BYTES:
            yield (paused_at := len(text))


def query_parameters(model: type[Request]) -> Sequence[Mapping[str, Any]]:
    """For OpenAPI: the fields that may stand in the query, as one exploded object."""
    names = [name for name in model.model_fields if name not in model.tensor_fields]
    description = f"For a binary body: any of {', '.join(names)}, as in `?axes=0,2`."
    properties = {name: {"type": "string"} for name in names}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    described = parameter("query", "fields", description, **schema)
    return [described | {"style": "form", "explode": True, "example": {}}]


def _query_pairs(exchange: Exchange) -> list[tuple[str, str]]:
    query = exchange.scope["query_string"]
    if query.count(b"&") >= MAX_QUERY_FIELDS:
        raise LimitExceeded(f"the query is over the limit of {MAX_QUERY_FIELDS} fields")
    return parse_qsl(query.decode("latin-1"), keep_blank_values=True) if query else []


def _json_end(labelled: Format | None, first: bytes, size: int) -> int:
    form = labelled or _sniff(first)
    if form is Format.SAFETENSORS:
        end = 8 + int.from_bytes(first[:8], "little")
        return end if end <= size else 0  # damaged, which the reader will explain
    return size if form is Format.JSON else 0


def _sniff(first: bytes) -> Format:
    """A body in no known format is refused from its first bytes. Only JSON can start blank."""
    if form := media.sniff(first):
        return form
    is_blank = not json_text.decode(first, errors="replace").strip()
    return Format.JSON if is_blank else media.request_format(None, first)
