"""Tensors that stay on the device."""

from collections.abc import Mapping
from functools import partial
from typing import cast

import numpy as np
from fastapi import APIRouter, Response
from pydantic import RootModel

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.formats.media import Format
from kernelserve_api.formats.replies import write_tensor
from kernelserve_api.formats.requests import Limits
from kernelserve_api.operands import Array, Operand, Resident
from kernelserve_api.replies import Residents, Summary, TensorBase64, TensorData, TensorId, UploadId
from kernelserve_api.requests import PutRequest
from kernelserve_api.requests.uploads import PartRequest, UploadRequest
from kernelserve_api.tensors import Encoding, tensor_to_json
from kernelserve_api.views import Lengths, Transform, parse_view, view_shape
from kernelserve_kernels.operations.summary import assemble
from kernelserve_service.http.exchange import Current, Exchange
from kernelserve_service.http.messages import (
    BINARY_BODIES,
    decode,
    encode,
    query_parameters,
    read_query,
    read_request,
    reply_format,
    text_bytes,
)
from kernelserve_service.http.openapi import described, parameter
from kernelserve_service.http.replies import JSON, BufferResponse, json_reply
from kernelserve_service.http.sharing import land
from kernelserve_service.node import uploads

router = APIRouter()

_TENSOR = PutRequest.path + "/{id}"
_ENCODINGS: dict[str, Encoding] = {"data": "data", "base64": "base64"}
_ENCODING = parameter("query", "encoding", "How JSON holds the values.", enum=list(_ENCODINGS))
_VIEW = parameter("query", "view", 'Index transforms in JSON, such as `[{"permute": [1, 0]}]`.')
_ID = parameter("path", "id", "From `POST /v1/tensors`, or from a kept output.")
_UPLOAD_ID = parameter("path", "id", "From `POST /v1/uploads`.")


class FetchedTensor(RootModel[TensorData | TensorBase64]):
    """A resident tensor's values."""


class Census(RootModel[Residents]):
    """What is resident."""


@router.get(
    PutRequest.path, **described("Count the resident tensors, by type and shape.", {JSON: Census})
)
async def census(exchange: Current) -> Response:
    return json_reply(await exchange.scheduler.text.report(exchange.node.store.census))


@router.post(
    PutRequest.path,
    **described(
        "Store a tensor on the device.", {JSON: TensorId}, {JSON: PutRequest, **BINARY_BODIES}
    ),
)
async def put(exchange: Current) -> Response:
    node = exchange.node
    request, _ = await read_request(exchange, PutRequest)
    prepare = partial(node.engine.prepare_copy, request.x, node.store.get, keep=True)
    run = await exchange.scheduler.plan(exchange.job, prepare)
    outputs, _ = await exchange.scheduler.run(exchange.job, run)
    return json_reply(tensor_to_json(outputs["x"]))


@router.post(
    UploadRequest.path,
    **described("Begin to store a tensor in parts.", {JSON: UploadId}, {JSON: UploadRequest}),
)
async def begin_upload(exchange: Current) -> Response:
    request, _ = await read_request(exchange, UploadRequest)
    return json_reply(await uploads.begin(exchange.node, exchange.job, request))


@router.patch(
    PartRequest.path,
    status_code=204,
    **described(
        "Send an upload's next part.",
        body={JSON: PartRequest, **BINARY_BODIES},
        parameters=[_UPLOAD_ID, *query_parameters(PartRequest)],
    ),
)
async def upload_part(exchange: Current) -> Response:
    node, tensor_id = exchange.node, exchange.scope["path_params"]["id"]
    with node.store.receiving(tensor_id):
        part, _ = await read_request(exchange, PartRequest)
        upload = node.store.upload(tensor_id)
        await uploads.write(node, exchange.job, upload, part.offset, np.asarray(part.x))
    return Response(status_code=204)


@router.get(
    _TENSOR,
    **described(
        "Fetch a tensor, or a view of it.",
        reply={JSON: FetchedTensor, **BINARY_BODIES},
        parameters=[_ID, _VIEW, _ENCODING],
    ),
)
async def fetch(exchange: Current) -> Response:
    node, query = exchange.node, read_query(exchange, ["view", "encoding"])
    if not (encoding := _ENCODINGS.get(query.get("encoding", "data"))):
        message = f"encoding: expected data or base64, got {brief(query['encoding'])}"
        raise InvalidRequest(message, field="encoding")
    form = reply_format(exchange, Format.JSON)
    prepare = partial(node.engine.prepare_copy, await _operand(exchange, query), node.store.get)
    run = await exchange.scheduler.plan(exchange.job, prepare)
    spelled = run.fetched.values() if form is Format.JSON else ()
    headers = land(exchange, run)
    outputs, _ = await exchange.scheduler.run(exchange.job, run, text_bytes(spelled, encoding))
    if run.landings:
        return Response(headers=headers)
    write = partial(write_tensor, cast(Array, outputs["x"]), form, encoding)
    body = await encode(exchange, write)
    return BufferResponse(body.parts, body.format)


@router.delete(_TENSOR, status_code=204, **described("Free a tensor.", parameters=[_ID]))
async def free(exchange: Current) -> Response:
    exchange.node.store.free(exchange.scope["path_params"]["id"])
    return Response(status_code=204)


@router.get(
    f"{_TENSOR}/summary",
    **described(
        "A tensor's edge values and statistics, computed on the device.",
        reply={JSON: Summary},
        parameters=[_ID, _VIEW],
    ),
)
async def summarize(exchange: Current) -> Response:
    node, operand = exchange.node, await _operand(exchange, read_query(exchange, ["view"]))
    prepare = partial(node.engine.prepare_summary, operand, node.store.get)
    run = await exchange.scheduler.plan(exchange.job, prepare)
    parts, _ = await exchange.scheduler.run(exchange.job, run)
    x = run.graph.steps[0].routine.inputs["x"]
    return json_reply(assemble(x, cast(dict[str, Array], parts)))


async def _operand(exchange: Exchange, query: Mapping[str, str]) -> Operand:
    """The tensor in the path, under the view in the query."""
    source = Resident(exchange.scope["path_params"]["id"])
    shape = exchange.node.store.get(source.id).shape
    if "view" not in query:
        return Operand(source)
    text = np.frombuffer(query["view"].encode(), np.uint8)
    read = partial(_read_view, shape, exchange.settings.limits)
    return Operand(source, await decode(exchange, read, text, len(text)))


def _read_view(
    shape: Lengths, limits: Limits, text: memoryview, *, may_copy: bool
) -> tuple[Transform, ...]:
    try:
        view = parse_view(limits.loads(text))
        view_shape(shape, view, "view")
    except InvalidRequest as error:
        raise InvalidRequest(f"view: {str(error).removeprefix('view: ')}", field="view") from None
    return view
