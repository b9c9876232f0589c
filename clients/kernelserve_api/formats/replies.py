"""Whole reply bodies: written in any format, and read as the SDK asks for them."""

from collections.abc import Iterator, Mapping
from typing import Any

import pydantic_core

from kernelserve_api.dtypes import DType
from kernelserve_api.elements import elements_of
from kernelserve_api.formats import npy, safetensors
from kernelserve_api.formats.json_text import dumps
from kernelserve_api.formats.media import Body, Format
from kernelserve_api.replies import Run
from kernelserve_api.tensors import Array, Buffer, Encoding, Part, Resident, tensor_to_json

_SLICE = 3 << 14
"""How many elements are written at a time, to save memory and let other threads run.
It is a multiple of 3, so that the slices' base64 needs no padding between them."""


def write_reply(
    outputs: Mapping[str, Array | Resident],
    run: Run | Mapping[str, Run | Mapping[str, Any]],
    format: Format,
    encoding: Encoding = "data",
) -> Body:
    """An operation's reply, or a batch's. What .npy cannot hold comes in another format.

    A step's run may be given as a dict of `Run`'s fields, which is quicker to make.
    """
    key = "run" if isinstance(run, Run) else "runs"
    arrays = {name: out for name, out in outputs.items() if not isinstance(out, Resident)}
    if format is Format.JSON or (format is Format.NPY and not arrays):
        parts: list[Part] = [b'{"outputs":{']
        for position, (name, output) in enumerate(outputs.items()):
            parts += (b"," * bool(position) + dumps(name) + b":", *_json(output, encoding))
        parts.append(b'},"%s":%s}' % (key.encode(), dumps(run)))
        return _json_body(parts)
    if format is Format.NPY and len(outputs) == 1 and npy.can_hold(*arrays.values()):
        return Body(format, npy.write(*arrays.values()))
    metadata = {key: dumps(run).decode()}
    if kept := {name: tensor_to_json(out) for name, out in outputs.items() if name not in arrays}:
        metadata["outputs"] = dumps(kept).decode()
    return Body(Format.SAFETENSORS, safetensors.write(arrays, metadata))


def write_tensor(array: Array, format: Format, encoding: Encoding = "data") -> Body:
    """One tensor alone. In safetensors it is named x, so the body can be sent back as it is."""
    if format is Format.JSON:
        return _json_body(list(_json(array, encoding)))
    if format is Format.NPY and npy.can_hold(array):
        return Body(format, npy.write(array))
    return Body(Format.SAFETENSORS, safetensors.write({"x": array}))


def _json_body(parts: list[Part]) -> Body:
    is_small = sum(map(len, parts)) < 1 << 20
    return Body(Format.JSON, [b"".join(parts)] if is_small else parts)


def _json(tensor: Array | Resident, encoding: Encoding) -> Iterator[bytes]:
    if isinstance(tensor, Resident) or tensor.size <= _SLICE:
        yield dumps(tensor_to_json(tensor, encoding))
        return
    yield dumps({"dtype": DType.of(tensor.dtype), "shape": tensor.shape})[:-1]
    if encoding == "base64":
        pieces = (tensor_to_json(part, encoding)["base64"].encode() for part in _slices(tensor))
        yield from (b',"base64":"', *pieces, b'"}')
    else:
        yield from (b',"data":[', *json_numbers(tensor), b"]}")


def json_numbers(array: Array) -> Iterator[bytes]:
    """The inside of a flat JSON list of the array's values, in pieces."""
    for position, part in enumerate(_slices(array)):
        yield b"," * bool(position) + dumps(elements_of(part))[1:-1]


def _slices(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + _SLICE] for start in range(0, flat.size, _SLICE))


def read_reply(body: Buffer) -> tuple[dict[str, Array | Resident], dict[str, str]]:
    """A safetensors reply's outputs, the kept ones too, and its metadata."""
    arrays, metadata = safetensors.read(body)
    outputs: dict[str, Array | Resident] = {**arrays}
    if "outputs" in metadata:
        for name, kept in pydantic_core.from_json(metadata["outputs"]).items():
            outputs[name] = resident_from_json(kept)
    return outputs, metadata


def resident_from_json(kept: Mapping[str, Any]) -> Resident:
    return Resident(kept["id"], DType(kept["dtype"]), tuple(kept["shape"]))
