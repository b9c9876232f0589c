"""A route for each operation in the table, and one for a batch of them."""

from functools import partial

from kernelserve._formats import Format, write_reply
from kernelserve._replies import BatchReply, OperationReply
from kernelserve._requests import BatchRequest, OperationRequest
from kernelserve_kernels.operations import OPERATIONS
from kernelserve_service.http.exchange import Exchange
from kernelserve_service.http.messages import (
    BINARY_BODIES,
    encode,
    in_text,
    query_parameters,
    read_request,
)
from kernelserve_service.http.replies import JSON, Reply, run_header
from kernelserve_service.http.route import BINARY, Route
from kernelserve_service.running import passes_of, run_job

_PLANNED_IN_PLACE = 16


async def _operate(model: type[OperationRequest], exchange: Exchange) -> Reply:
    node = exchange.node
    request, form = await read_request(exchange, model)
    job = node.engine.prepare(request, node.resolve)
    spelled = in_text(job, form, request.encoding)
    finished = await run_job(exchange, job, passes=passes_of(request), in_text=spelled)
    write = partial(write_reply, finished.outputs, finished.run, form, request.encoding)
    body = await encode(exchange, write, finished.outputs.values() if form is Format.JSON else ())
    return Reply(body.parts, body.format, headers=run_header(finished.run))


async def _batch(exchange: Exchange) -> Reply:
    node = exchange.node
    batch, form = await read_request(exchange, BatchRequest)
    if len(batch.steps) + len(batch.inputs) <= _PLANNED_IN_PLACE:
        job = node.engine.prepare_batch(batch, node.resolve)
    else:
        job = await exchange.offload(node.helpers, node.engine.prepare_batch, batch, node.resolve)
    passes = passes_of(*(step.request for step in batch.steps))
    finished = await run_job(
        exchange, job, passes=passes, in_text=in_text(job, form, batch.encoding)
    )
    write = partial(write_reply, finished.outputs, finished.runs, form, batch.encoding)
    body = await encode(exchange, write, finished.outputs.values() if form is Format.JSON else ())
    return Reply(body.parts, body.format)


ROUTES = (
    *(
        Route(
            "POST",
            operation.request.path,
            partial(_operate, operation.request),
            operation.summary,
            reply={JSON: OperationReply, **BINARY_BODIES},
            body={JSON: operation.request, **BINARY_BODIES},
            parameters=query_parameters(operation.request),
        )
        for operation in OPERATIONS.values()
    ),
    Route(
        "POST",
        BatchRequest.path,
        _batch,
        "Run several operations, which may read each other's outputs on the device.",
        reply={JSON: BatchReply, **BINARY_BODIES},
        body={JSON: BatchRequest, Format.SAFETENSORS.value: BINARY},
    ),
)
