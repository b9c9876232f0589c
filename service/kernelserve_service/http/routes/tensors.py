"""Tensors that stay on the device."""

from collections.abc import Mapping
from functools import partial

from pydantic import RootModel

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.formats import Format, json_text, write_tensor
from kernelserve_api.replies import Summary, TensorBase64, TensorData, TensorId
from kernelserve_api.requests import PutRequest
from kernelserve_api.tensors import Encoding, Operand, Resident, tensor_to_json
from kernelserve_api.views import parse_view, view_shape
from kernelserve_service.http.exchange import Exchange
from kernelserve_service.http.messages import (
    BINARY_BODIES,
    encode,
    in_json,
    read_query,
    read_request,
    reply_format,
)
from kernelserve_service.http.replies import JSON, Reply, json_reply
from kernelserve_service.http.route import Route, parameter
from kernelserve_service.node.scheduler import admit_job, check_work, on_device, run_job

_ENCODINGS: dict[str, Encoding] = {"data": "data", "base64": "base64"}


class FetchedTensor(RootModel[TensorData | TensorBase64]):
    """A resident tensor's values."""


async def _put(exchange: Exchange) -> Reply:
    node = exchange.node
    request, _ = await read_request(exchange, PutRequest)
    job = node.engine.prepare_copy(request.x, node.resolve)
    finished = await run_job(exchange, job, in_json={}, kept=job.outputs)
    return json_reply(tensor_to_json(finished.outputs["x"]))


async def _fetch(exchange: Exchange) -> Reply:
    node = exchange.node
    query = read_query(exchange, ["view", "encoding"])
    if not (encoding := _ENCODINGS.get(query.get("encoding", "data"))):
        message = f"encoding: expected data or base64, got {brief(query['encoding'])}"
        raise InvalidRequest(message, field="encoding")
    form = reply_format(exchange, Format.JSON)
    job = node.engine.prepare_copy(_operand(exchange, query), node.resolve)
    array = (await run_job(exchange, job, in_json=in_json(job, form, encoding))).outputs["x"]
    assert not isinstance(array, Resident)
    write = partial(write_tensor, array, form, encoding)
    body = await encode(exchange, write, [array] if form is Format.JSON else ())
    return Reply(body.parts, body.format)


async def _summarize(exchange: Exchange) -> Reply:
    node = exchange.node
    operand = _operand(exchange, read_query(exchange, ["view"]))
    job = node.engine.prepare_summary(operand, node.resolve)
    check_work(exchange, job.work_bytes)
    await admit_job(exchange, job, job.peak_bytes)
    summarize = partial(node.engine.summarize, job)
    return json_reply(await on_device(exchange, summarize, job.work_bytes, "kernel"))


async def _free(exchange: Exchange) -> Reply:
    exchange.node.store.free(exchange.path_parameter("id"))
    return Reply(status=204)


def _operand(exchange: Exchange, query: Mapping[str, str]) -> Operand:
    """The tensor in the path, under the view in the query."""
    source = Resident(exchange.path_parameter("id"))
    shape = exchange.node.store.get(source.id).shape
    if "view" not in query:
        return Operand(source)
    try:
        view = parse_view(json_text.loads(query["view"], exchange.settings.max_json_depth))
        view_shape(shape, view, "view")
    except InvalidRequest as error:
        raise InvalidRequest(f"view: {str(error).removeprefix('view: ')}", field="view") from None
    return Operand(source, view)


_PATH = f"{PutRequest.path}/{{id}}"
_ID = parameter("path", "id", "From `POST /v1/tensors`, or from a kept output.")
_VIEW = parameter("query", "view", 'Index transforms in JSON, such as `[{"permute": [1, 0]}]`.')
_ENCODING = parameter("query", "encoding", "How JSON holds the values.", enum=list(_ENCODINGS))

ROUTES = (
    Route(
        "POST",
        PutRequest.path,
        _put,
        "Store a tensor on the device.",
        reply={JSON: TensorId},
        body={JSON: PutRequest, **BINARY_BODIES},
    ),
    Route(
        "GET",
        _PATH,
        _fetch,
        "Fetch a tensor, or a view of it.",
        reply={JSON: FetchedTensor, **BINARY_BODIES},
        parameters=[_ID, _VIEW, _ENCODING],
    ),
    Route("DELETE", _PATH, _free, "Free a tensor.", parameters=[_ID], status=204),
    Route(
        "GET",
        f"{_PATH}/summary",
        _summarize,
        "A tensor's edge values and statistics, computed on the device.",
        reply={JSON: Summary},
        parameters=[_ID, _VIEW],
    ),
)
