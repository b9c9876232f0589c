"""Prepared batches."""

import re

from fastapi import APIRouter, Request, Response

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.replies import OperationReply
from kernelserve_api.requests.prepared import CallRequest, PrepareRequest
from kernelserve_service.http.exchange import Current, exchange_of
from kernelserve_service.http.messages import BINARY_BODIES, SAFETENSORS_BODY, read_request
from kernelserve_service.http.openapi import described, parameter
from kernelserve_service.http.replies import JSON
from kernelserve_service.http.routes.operations import answer

router = APIRouter()

_ID_PATTERN = "^[A-Za-z0-9_-]{1,128}$"
_ID = parameter(
    "path", "id", "Of the caller's own choice, and best random.", pattern=_ID_PATTERN
) | {"example": "b6f1c2"}


@router.put(
    PrepareRequest.path,
    status_code=204,
    **described(
        "Validate and plan a batch, and keep it.",
        body={JSON: PrepareRequest, **SAFETENSORS_BODY},
        parameters=[_ID],
    ),
)
async def prepare(exchange: Current) -> Response:
    if not re.fullmatch(_ID_PATTERN, batch_id := exchange.scope["path_params"]["id"]):
        raise InvalidRequest(f"an id has 1 to 128 letters, digits, - and _, got {brief(batch_id)}")
    request, _ = await read_request(exchange, PrepareRequest)
    await exchange.node.prepared.add(exchange.job, batch_id, request)
    return Response(status_code=204)


@router.post(
    CallRequest.path,
    **described(
        "Run a prepared batch.",
        reply={JSON: OperationReply, **BINARY_BODIES},
        body={JSON: CallRequest, **SAFETENSORS_BODY},
        parameters=[_ID],
    ),
)
async def call(http: Request) -> Response:
    exchange = exchange_of(http)
    batch = exchange.node.prepared.find(exchange.scope["path_params"]["id"])
    request, form = await read_request(exchange, CallRequest)
    run = await exchange.node.prepared.bind(exchange.job, batch, request)
    return await answer(exchange, run, request, form)
