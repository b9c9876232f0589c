"""The Open Inference Protocol. A model is an operation."""

from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from typing import cast

from fastapi import APIRouter, Response

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import NotFound, brief, unreadable
from kernelserve_api.formats.media import request_format
from kernelserve_api.operands import Array
from kernelserve_api.quantization import SCALES
from kernelserve_api.replies import Run
from kernelserve_api.tensors import bytes_of
from kernelserve_kernels.operations import OPERATIONS
from kernelserve_kernels.operations.registry import Operation
from kernelserve_service.http.body import check_json_size, read_body
from kernelserve_service.http.exchange import Current, Exchange
from kernelserve_service.http.inference import (
    DATATYPE_OF,
    HEADER_LENGTH,
    MODEL_VERSION,
    InferReply,
    InferRequest,
    read_inference,
    write_inference,
)
from kernelserve_service.http.messages import decode, encode, text_bytes
from kernelserve_service.http.openapi import ANY_OBJECT, BINARY, described, parameter
from kernelserve_service.http.replies import JSON, BufferResponse, json_reply, run_header

router = APIRouter(prefix="/v2")

_OCTETS = "application/octet-stream"
_SERVER = {
    "name": "kernelserve",
    "version": version("kernelserve"),
    "extensions": ["binary_tensor_data", "model_configuration", "parameters"],
}
_MODEL = parameter("path", "model", "An operation.", enum=[*OPERATIONS]) | {"example": "layernorm"}
_VERSION = parameter("path", "version", "There is only one.", enum=[MODEL_VERSION])
_VERSION["example"] = MODEL_VERSION
_JSON_SIZE = parameter(
    "header",
    "Inference-Header-Content-Length",
    "The size of the JSON, where raw tensors follow it.",
    type="integer",
    minimum=0,
)


@router.get("", **described("The server's name and extensions.", ANY_OBJECT))
async def _server() -> Response:
    return json_reply(_SERVER)


async def _metadata(exchange: Current) -> Response:
    # The protocol cannot say "any type, any rank", so this shows one that works.
    model = _model(exchange)

    def describe(types: Mapping[str, str]) -> list[dict[str, object]]:
        return [{"name": name, "datatype": type, "shape": [-1]} for name, type in types.items()]

    return json_reply(
        {
            "name": model.name,
            "versions": [MODEL_VERSION],
            "platform": "kernelserve",
            "inputs": describe(_input_types(model)),
            "outputs": describe(_output_types(model)),
        }
    )


async def _config(exchange: Current) -> Response:
    model = _model(exchange)
    fields = model.request.model_fields

    def describe(name: str, type: str) -> dict[str, object]:
        return {"name": name, "data_type": f"TYPE_{type}", "dims": [-1]}

    return json_reply(
        {
            "name": model.name,
            "platform": "kernelserve",
            "max_batch_size": 0,
            "input": [
                describe(name, type) | {"optional": not fields[name].is_required()}
                for name, type in _input_types(model).items()
            ],
            "output": [describe(name, type) for name, type in _output_types(model).items()],
        }
    )


async def _ready(exchange: Current) -> Response:
    exchange.scheduler.check_ready()
    return json_reply({"name": _model(exchange).name, "ready": True})


async def _infer(exchange: Current) -> Response:
    model = _model(exchange)
    stated = _header_length(exchange)
    check_json_size(exchange, (exchange.declared_bytes or 0) if stated is None else stated)
    body = await read_body(exchange, lambda first, size: size if stated is None else stated)
    request_format(JSON, body.data)  # for its advice on a pickle
    header_bytes = len(body) if stated is None else stated
    if header_bytes > len(body):
        raise unreadable(f"{HEADER_LENGTH} is {header_bytes}, but the body has {len(body)} bytes")
    limits, listed = exchange.settings.limits, _listed(model, model.outputs)
    read = partial(read_inference, model.request, listed, header_bytes, limits)
    inference = await decode(exchange, read, body, header_bytes)

    graph_run = await exchange.scheduler.prepare(exchange.job, inference.request)
    spelled = [graph_run.fetched[name] for name, raw in inference.is_binary.items() if not raw]
    outputs, runs = await exchange.scheduler.run(exchange.job, graph_run, text_bytes(spelled))
    run = Run(**runs[model.name])
    arrays = cast(dict[str, Array], outputs)
    header = (await encode(exchange, partial(write_inference, inference, arrays, run))).parts
    raw = [bytes_of(arrays[name]) for name, is_binary in inference.is_binary.items() if is_binary]
    if not raw:
        return BufferResponse(header, JSON, headers=run_header(run))
    length = {HEADER_LENGTH: str(sum(map(len, header)))}
    return BufferResponse([*header, *raw], _OCTETS, headers=run_header(run) | length)


def _model(exchange: Exchange) -> Operation:
    name = exchange.scope["path_params"]["model"]
    if name not in OPERATIONS:
        raise NotFound(f"there is no model {brief(name)}: the models are {', '.join(OPERATIONS)}")
    if (wanted := exchange.scope["path_params"].get("version", MODEL_VERSION)) != MODEL_VERSION:
        raise NotFound(f"{name} has no version {brief(wanted)}, only {MODEL_VERSION}")
    return OPERATIONS[name]


def _input_types(model: Operation) -> dict[str, str]:
    return dict.fromkeys(_listed(model, model.request.tensor_fields), DATATYPE_OF[DType.FLOAT32])


def _output_types(model: Operation) -> dict[str, str]:
    """Those that the operation's example would give for such inputs."""
    example = model.request.parse(model.request.example)
    names = _listed(model, model.outputs)
    return {name: DATATYPE_OF[example.output_dtype(name, DType.FLOAT32)] for name in names}


def _listed(model: Operation, names: tuple[str, ...]) -> list[str]:
    """A norm's scales need `quantize`, and some tools send every listed input and no parameter."""
    unlisted = SCALES if "quantize" in model.request.model_fields else ()
    return [name for name in names if name not in unlisted]


def _header_length(exchange: Exchange) -> int | None:
    text = exchange.header(HEADER_LENGTH.encode())
    if text and not (text.isascii() and text.isdigit() and len(text) < 20):
        raise unreadable(f"{HEADER_LENGTH} must be a number of bytes, got {brief(text)}")
    return int(text or 0) or None


for _prefix, _parameters in (
    ("/models/{model}", [_MODEL]),
    ("/models/{model}/versions/{version}", [_MODEL, _VERSION]),
):
    for _suffix, _endpoint, _summary in (
        ("", _metadata, "A model's inputs and outputs."),
        ("/config", _config, "The same, as Triton's configuration."),
        ("/ready", _ready, "Succeeds if the model exists."),
    ):
        router.get(_prefix + _suffix, **described(_summary, ANY_OBJECT, None, _parameters))(
            _endpoint
        )
    _description = described(
        "Run an operation.",
        reply={JSON: InferReply, _OCTETS: BINARY},
        body={JSON: InferRequest, _OCTETS: BINARY},
        parameters=[*_parameters, _JSON_SIZE],
    )
    router.post(f"{_prefix}/infer", **_description)(_infer)
