"""Whole reply bodies: written in any format, and read as the SDK asks for them."""

import binascii
from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pydantic_core

from kernelserve_api.dtypes import DType
from kernelserve_api.elements import elements_of
from kernelserve_api.formats import npy, safetensors
from kernelserve_api.formats.json_text import dumps
from kernelserve_api.formats.media import Format
from kernelserve_api.operands import Array, Resident
from kernelserve_api.replies import Run
from kernelserve_api.tensors import Buffer, Encoding, Part, bytes_of, dense, tensor_to_json

# How much is spelled at a time, which takes about a millisecond.
_SLICE_NUMBERS = 4 << 10
_SLICE_BYTES = 3 << 16  # a multiple of 3, so that base64 needs no padding between slices


class ReplyBody(NamedTuple):
    format: Format
    parts: Iterable[Part]
    """Those of JSON are written as they are asked for, and only once."""


def write_reply(
    outputs: Mapping[str, Array | Resident],
    run: Run | str | Mapping[str, Run | Mapping[str, Any]],
    format: Format,
    encoding: Encoding = "data",
) -> ReplyBody:
    """An operation's reply, or a batch's. What .npy cannot hold comes in another format.

    To save time, an operation's run may be given as its JSON, and a step's as a dict.
    """
    key = "run" if isinstance(run, (str, Run)) else "runs"
    text = run if isinstance(run, str) else dumps(run).decode()
    arrays = {name: out for name, out in outputs.items() if not isinstance(out, Resident)}
    if format is Format.JSON or (format is Format.NPY and not arrays):
        return ReplyBody(Format.JSON, _json_reply(outputs, key, text, encoding))
    if format is Format.NPY and len(outputs) == 1 and npy.can_hold(*arrays.values()):
        return ReplyBody(format, npy.write(*arrays.values()))
    metadata = {key: text}
    if len(arrays) < len(outputs):
        kept = {name: tensor_to_json(out) for name, out in outputs.items() if name not in arrays}
        metadata["outputs"] = dumps(kept).decode()
    return ReplyBody(Format.SAFETENSORS, safetensors.write(arrays, metadata))


def write_tensor(array: Array, format: Format, encoding: Encoding = "data") -> ReplyBody:
    """One tensor alone. In safetensors it is named x, so the body can be sent back as it is."""
    if format is Format.JSON:
        return ReplyBody(format, _json(array, encoding))
    if format is Format.NPY and npy.can_hold(array):
        return ReplyBody(format, npy.write(array))
    return ReplyBody(Format.SAFETENSORS, safetensors.write({"x": array}))


def _json_reply(
    outputs: Mapping[str, Array | Resident], key: str, run: str, encoding: Encoding
) -> Iterator[Part]:
    yield b'{"outputs":{'
    for position, (name, output) in enumerate(outputs.items()):
        yield b"," * bool(position) + dumps(name) + b":"
        yield from _json(output, encoding)
    yield f'}},"{key}":{run}}}'.encode()


def _json(tensor: Array | Resident, encoding: Encoding) -> Iterator[Part]:
    if isinstance(tensor, Resident) or tensor.size <= _SLICE_NUMBERS:
        yield dumps(tensor_to_json(tensor, encoding))
        return
    yield dumps({"dtype": DType.of(tensor.dtype), "shape": tensor.shape})[:-1]
    if encoding == "base64":
        yield b',"base64":"'
        raw = bytes_of(dense(tensor))
        for start in range(0, len(raw), _SLICE_BYTES):
            yield binascii.b2a_base64(raw[start : start + _SLICE_BYTES], newline=False)
        yield b'"}'
    else:
        yield b',"data":['
        yield from json_numbers(tensor)
        yield b"]}"


def json_numbers(array: Array) -> Iterator[bytes]:
    """The inside of a flat JSON list of the array's values, in pieces."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, _SLICE_NUMBERS):
        yield b"," * bool(start) + dumps(elements_of(flat[start : start + _SLICE_NUMBERS]))[1:-1]


def read_reply(body: Buffer) -> tuple[dict[str, Array | Resident], dict[str, str]]:
    """A safetensors reply's outputs, the kept ones too, and its metadata.

    The service wrote it, so this skips the checks of `safetensors.read`, which only explain damage.
    """
    start = 8 + int.from_bytes(body[:8], "little")
    header = pydantic_core.from_json(bytes(body[8:start]))
    metadata = header.pop(safetensors.METADATA)
    outputs: dict[str, Array | Resident] = {}
    for name, fields in header.items():
        dtype, shape = safetensors.DTYPES[fields["dtype"]].numpy, fields["shape"]
        at, _ = fields["data_offsets"]
        outputs[name] = np.frombuffer(body, dtype, prod(shape), start + at).reshape(shape)
    if "outputs" in metadata:
        for name, kept in pydantic_core.from_json(metadata["outputs"]).items():
            outputs[name] = resident_from_json(kept)
    return outputs, metadata


def resident_from_json(kept: Mapping[str, Any]) -> Resident:
    return Resident(kept["id"], DType(kept["dtype"]), tuple(kept["shape"]))
