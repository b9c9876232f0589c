"""Callers' own kernels, and a look at the built-in ones."""

from collections.abc import Iterable
from functools import partial

from fastapi import APIRouter, Response

from kernelserve_api.formats.media import Format
from kernelserve_api.formats.replies import write_reply
from kernelserve_api.replies import Compilation, Evaluation, Explanation, LaunchReply, Run
from kernelserve_api.requests.profile import ExplainRequest
from kernelserve_api.requests.programs import CompileRequest, EvaluateRequest, LaunchRequest
from kernelserve_kernels.engine.graph import Value
from kernelserve_service.http.exchange import Current
from kernelserve_service.http.messages import (
    BINARY_BODIES,
    SAFETENSORS_BODY,
    encode,
    read_request,
    text_bytes,
)
from kernelserve_service.http.openapi import described
from kernelserve_service.http.replies import JSON, BufferResponse, json_reply, run_header

router = APIRouter()


@router.post(
    LaunchRequest.path,
    **described(
        "Run a caller's own kernels.",
        reply={JSON: LaunchReply, **BINARY_BODIES},
        body={JSON: LaunchRequest, **SAFETENSORS_BODY},
    ),
)
async def launch(exchange: Current) -> Response:
    exchange.node.custom.check_allowed()
    request, form = await read_request(exchange, LaunchRequest)
    if form is Format.NPY and request.kept:  # it has no place for an id
        form = Format.JSON

    def spelled(fetched: Iterable[Value]) -> int:
        return text_bytes(fetched if form is Format.JSON else (), request.encoding)

    outputs, run = await exchange.node.custom.launch(exchange.job, request, spelled)
    body = await encode(exchange, partial(write_reply, outputs, run, form, request.encoding))
    return BufferResponse(body.parts, body.format, headers=run_header(Run(**dict(run))))


@router.post(
    EvaluateRequest.path,
    **described(
        "Check and time a caller's own kernels.",
        reply={JSON: Evaluation},
        body={JSON: EvaluateRequest, **SAFETENSORS_BODY},
    ),
)
async def evaluate(exchange: Current) -> Response:
    exchange.node.custom.check_allowed()
    request, _ = await read_request(exchange, EvaluateRequest)
    return json_reply(await exchange.node.custom.evaluate(exchange.job, request))


@router.post(
    CompileRequest.path,
    **described("Compile a caller's source.", {JSON: Compilation}, {JSON: CompileRequest}),
)
async def compile_source(exchange: Current) -> Response:
    exchange.node.custom.check_allowed()
    request, _ = await read_request(exchange, CompileRequest)
    return json_reply(await exchange.node.custom.compile(exchange.job, request))


@router.post(
    ExplainRequest.path,
    **described(
        "Show the built-in kernels of a problem.", {JSON: Explanation}, {JSON: ExplainRequest}
    ),
)
async def explain(exchange: Current) -> Response:
    request, _ = await read_request(exchange, ExplainRequest)
    return json_reply(await exchange.node.custom.explain(exchange.job, request))
