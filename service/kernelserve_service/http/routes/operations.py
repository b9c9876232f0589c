"""A route for each operation in the table, and one for a batch of them."""

from functools import partial

from kernelserve_api.formats import Format, write_reply
from kernelserve_api.replies import BatchReply, OperationReply
from kernelserve_api.requests import BatchRequest, OperationRequest
from kernelserve_kernels.engine.run import Job
from kernelserve_kernels.operations import OPERATIONS
from kernelserve_service.http.exchange import Exchange
from kernelserve_service.http.messages import (
    BINARY_BODIES,
    encode,
    in_json,
    query_parameters,
    read_request,
)
from kernelserve_service.http.replies import JSON, Reply, run_header
from kernelserve_service.http.route import BINARY, Route
from kernelserve_service.node.scheduler import QUICK_STEPS, passes_of, run_job


async def _operate(model: type[OperationRequest], exchange: Exchange) -> Reply:
    node = exchange.node
    request, form = await read_request(exchange, model)
    job = node.engine.prepare(request, node.resolve)
    return await _answer(exchange, job, form, request, passes_of(request))


async def _batch(exchange: Exchange) -> Reply:
    node = exchange.node
    batch, form = await read_request(exchange, BatchRequest)
    if len(batch.steps) + len(batch.inputs) <= QUICK_STEPS:
        job = node.engine.prepare_batch(batch, node.resolve)
    else:
        job = await exchange.offload(node.helpers, node.engine.prepare_batch, batch, node.resolve)
    passes = passes_of(*(step.request for step in batch.steps))
    return await _answer(exchange, job, form, batch, passes)


async def _answer(
    exchange: Exchange,
    job: Job,
    form: Format,
    request: OperationRequest | BatchRequest,
    passes: int,
) -> Reply:
    if form is Format.NPY and job.kept:  # it has no place for an id
        form = Format.JSON
    spelled = in_json(job, form, request.encoding)
    finished = await run_job(exchange, job, passes=passes, in_json=spelled)
    is_batch = isinstance(request, BatchRequest)
    runs = finished.runs if is_batch else finished.run
    write = partial(write_reply, finished.outputs, runs, form, request.encoding)
    body = await encode(exchange, write, [finished.outputs[name] for name in spelled])
    return Reply(body.parts, body.format, headers=None if is_batch else run_header(finished.run))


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
