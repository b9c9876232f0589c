"""A route for each operation in the table, and one for a batch of them."""

from collections.abc import Awaitable, Callable, Collection
from functools import partial

from fastapi import APIRouter, Request, Response

from kernelserve_api.formats.json_text import dumps
from kernelserve_api.formats.media import Format
from kernelserve_api.formats.replies import write_reply
from kernelserve_api.replies import BatchReply, OperationReply
from kernelserve_api.requests import OPERATIONS, BatchRequest, OperationRequest
from kernelserve_api.requests.prepared import CallRequest
from kernelserve_kernels.engine.run import GraphRun, RunFields
from kernelserve_kernels.jit.cache import slowest
from kernelserve_service.http.exchange import Exchange, exchange_of
from kernelserve_service.http.messages import (
    BINARY_BODIES,
    SAFETENSORS_BODY,
    encode,
    query_parameters,
    read_request,
    text_bytes,
)
from kernelserve_service.http.openapi import described
from kernelserve_service.http.replies import JSON, RUN_HEADER, BufferResponse
from kernelserve_service.http.sharing import land

router = APIRouter()


async def answer(
    exchange: Exchange,
    run: GraphRun,
    request: OperationRequest | BatchRequest | CallRequest,
    form: Format,
) -> Response:
    if form is Format.NPY and run.kept:  # it has no place for an id
        form = Format.JSON
    nbytes = text_bytes(run.fetched.values(), request.encoding) if form is Format.JSON else 0
    headers = land(exchange, run)
    outputs, runs = await exchange.scheduler.run(exchange.job, run, nbytes)
    for name in run.landings:
        del outputs[name]
    if not isinstance(request, BatchRequest):
        headers[RUN_HEADER] = dumps(_as_one(runs.values(), request)).decode()
    write = partial(write_reply, outputs, headers.get(RUN_HEADER, runs), form, request.encoding)
    body = await encode(exchange, write)
    return BufferResponse(body.parts, body.format, headers=headers)


def _as_one(runs: Collection[RunFields], request: OperationRequest | CallRequest) -> RunFields:
    first, *_ = runs
    if isinstance(request, OperationRequest):
        return first
    cache, ms = slowest(each["cache"] for each in runs), sum(each["kernel_ms"] for each in runs)
    return RunFields(device=first["device"], instance="prepared", cache=cache, kernel_ms=ms)


def _endpoint(model: type[OperationRequest | BatchRequest]) -> Callable[..., Awaitable[Response]]:
    async def run(http: Request) -> Response:
        exchange = exchange_of(http)
        request, form = await read_request(exchange, model)
        graph_run = await exchange.scheduler.prepare(exchange.job, request)
        return await answer(exchange, graph_run, request, form)

    return run


for _model in OPERATIONS.values():
    _description = described(
        _model.__doc__ or _model.operation,
        reply={JSON: OperationReply, **BINARY_BODIES},
        body={JSON: _model, **BINARY_BODIES},
        parameters=query_parameters(_model),
    )
    router.add_api_route(_model.path, _endpoint(_model), methods=["POST"], **_description)

_description = described(
    "Run several operations, which may read each other's outputs on the device.",
    reply={JSON: BatchReply, **BINARY_BODIES},
    body={JSON: BatchRequest, **SAFETENSORS_BODY},
)
router.add_api_route(BatchRequest.path, _endpoint(BatchRequest), methods=["POST"], **_description)
