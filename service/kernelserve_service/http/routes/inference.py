"""The Open Inference Protocol. A model is an operation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import cast

from kernelserve_api.errors import NotFound, brief, unreadable
from kernelserve_api.tensors import Array, Encoding
from kernelserve_kernels.operations import OPERATIONS, Operation
from kernelserve_service.http.body import check_json_size, read_body
from kernelserve_service.http.exchange import Exchange
from kernelserve_service.http.inference import (
    HEADER_LENGTH,
    MODEL_VERSION,
    InferReply,
    InferRequest,
    read_inference,
    write_inference,
)
from kernelserve_service.http.messages import decode, encode
from kernelserve_service.http.replies import JSON, Reply, json_reply, run_header
from kernelserve_service.http.route import ANY_OBJECT, BINARY, Route, parameter
from kernelserve_service.node.scheduler import passes_of, run_job

_OCTETS = "application/octet-stream"
_SERVER = {
    "name": "kernelserve",
    "version": version("kernelserve"),
    "extensions": ["binary_tensor_data", "model_configuration", "parameters"],
}


async def _server(exchange: Exchange) -> Reply:
    return json_reply(_SERVER)


async def _metadata(exchange: Exchange) -> Reply:
    """The protocol cannot say "any type, any rank", so this shows one that works."""
    model = _model(exchange)

    def describe(names: tuple[str, ...]) -> list[dict[str, object]]:
        return [{"name": name, "datatype": _usual_type(name), "shape": [-1]} for name in names]

    return json_reply(
        {
            "name": model.name,
            "versions": [MODEL_VERSION],
            "platform": "kernelserve",
            "inputs": describe(model.request.tensor_fields),
            "outputs": describe(model.outputs),
        }
    )


async def _config(exchange: Exchange) -> Reply:
    model = _model(exchange)

    def describe(name: str) -> dict[str, object]:
        return {"name": name, "data_type": f"TYPE_{_usual_type(name)}", "dims": [-1]}

    return json_reply(
        {
            "name": model.name,
            "platform": "kernelserve",
            "max_batch_size": 0,
            "input": [describe(n) | {"optional": n != "x"} for n in model.request.tensor_fields],
            "output": [describe(name) for name in model.outputs],
        }
    )


async def _ready(exchange: Exchange) -> Reply:
    exchange.node.check_ready()
    return json_reply({"name": _model(exchange).name, "ready": True})


async def _infer(exchange: Exchange) -> Reply:
    node, model = exchange.node, _model(exchange)
    stated = _header_length(exchange)
    check_json_size(exchange, (exchange.declared_bytes or 0) if stated is None else stated)
    body = await read_body(exchange, lambda first, size: size if stated is None else stated)
    header_bytes = len(body) if stated is None else stated
    if header_bytes > len(body):
        raise unreadable(f"{HEADER_LENGTH} is {header_bytes}, but the body has {len(body)} bytes")
    read = partial(read_inference, model.request, header_bytes, node.limits)
    inference = await decode(exchange, read, body, header_bytes)

    in_json: dict[str, Encoding] = {
        name: "data" for name, is_binary in inference.is_binary.items() if not is_binary
    }
    job = node.engine.prepare(inference.request)
    finished = await run_job(exchange, job, passes=passes_of(inference.request), in_json=in_json)
    outputs = cast(dict[str, Array], finished.outputs)  # nothing is kept
    write = partial(write_inference, inference, outputs, finished.run)
    header, raw = await encode(exchange, write, [outputs[name] for name in in_json])
    if not raw:
        return Reply(header, JSON, headers=run_header(finished.run))
    length = {HEADER_LENGTH: str(sum(map(len, header)))}
    return Reply([*header, *raw], _OCTETS, headers=run_header(finished.run) | length)


def _model(exchange: Exchange) -> Operation:
    name = exchange.path_parameter("model")
    if name not in OPERATIONS:
        raise NotFound(f"there is no model {brief(name)}: the models are {', '.join(OPERATIONS)}")
    if (wanted := exchange.scope["path_params"].get("version", MODEL_VERSION)) != MODEL_VERSION:
        raise NotFound(f"{name} has no version {brief(wanted)}, only {MODEL_VERSION}")
    return OPERATIONS[name]


def _usual_type(tensor: str) -> str:
    return "INT32" if tensor == "indices" else "FP32"


def _header_length(exchange: Exchange) -> int | None:
    text = exchange.header(HEADER_LENGTH.encode())
    if text and not (text.isascii() and text.isdigit() and len(text) < 20):
        raise unreadable(f"{HEADER_LENGTH} must be a number of bytes, got {brief(text)}")
    return int(text or 0) or None


def _under_each_model(*routes: Route) -> Iterator[Route]:
    model = parameter("path", "model", "An operation.", enum=list(OPERATIONS))
    numbered = parameter("path", "version", "There is only one.", enum=[MODEL_VERSION])
    for prefix, parameters in (
        ("/v2/models/{model}", [model | {"example": "layernorm"}]),
        (
            "/v2/models/{model}/versions/{version}",
            [model | {"example": "layernorm"}, numbered | {"example": MODEL_VERSION}],
        ),
    ):
        for route in routes:
            yield replace(
                route, path=prefix + route.path, parameters=[*parameters, *route.parameters]
            )


ROUTES = (
    Route("GET", "/v2", _server, "The server's name and extensions.", ANY_OBJECT),
    *_under_each_model(
        Route("GET", "", _metadata, "A model's inputs and outputs.", ANY_OBJECT),
        Route("GET", "/config", _config, "The same, as Triton's configuration.", ANY_OBJECT),
        Route("GET", "/ready", _ready, "Succeeds if the model exists.", ANY_OBJECT),
        Route(
            "POST",
            "/infer",
            _infer,
            "Run an operation.",
            reply={JSON: InferReply, _OCTETS: BINARY},
            body={JSON: InferRequest, _OCTETS: BINARY},
            parameters=[
                parameter(
                    "header",
                    "Inference-Header-Content-Length",
                    "The size of the JSON, where raw tensors follow it.",
                    type="integer",
                    minimum=0,
                )
            ],
        ),
    ),
)
