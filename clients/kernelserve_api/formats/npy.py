"""NumPy's .npy: one array, in any header version, byte order and memory order. Never a pickle."""

import io
import re
from math import prod
from typing import Any

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, brief, unreadable
from kernelserve_api.fields import shape as checked_shape
from kernelserve_api.formats.buffers import Buffer, Part
from kernelserve_api.tensors import Array, bytes_of, dense

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 65_535

_LENGTH_BYTES = {1: 2, 2: 4, 3: 4}
"""The width of the header's length, by major version."""

# The header is a Python literal. Matching it keeps a caller's text away from Python's parser.
_ITEM = re.compile(
    r"""\s*+ (?: ['"]descr['"] \s*+:\s*+ ['"] (?P<descr>[^'"]{1,32}) ['"]
               | ['"]fortran_order['"] \s*+:\s*+ (?P<fortran_order>True|False)
               | ['"]shape['"] \s*+:\s*+ \( (?P<shape>(?:\s*+\d{1,20}+L?\s*+(?:,|(?=\))))*+) \s*+\)
             ) \s*+ (?:,|$)""",
    re.VERBOSE | re.ASCII,
)
_DESCR = re.compile(r"[<>|=]?[biufc]\d{1,2}", re.ASCII)


def read(buffer: Buffer) -> Array:
    """A view of the buffer, or a copy if it is big-endian or in column-major order."""
    view = memoryview(buffer)
    if view[:6] != MAGIC or len(view) < 10:
        raise _damaged(f"it starts with {bytes(view[:10])!r}")
    if view[6] not in _LENGTH_BYTES:
        raise _damaged(f"version {view[6]}.{view[7]} is unknown")
    start = 8 + _LENGTH_BYTES[view[6]]
    length = int.from_bytes(view[8:start], "little")
    if length > min(MAX_HEADER_BYTES, len(view) - start):
        raise _damaged(f"a header of {length} bytes is too long, in {len(view)} bytes in all")
    header = _parse_header(str(view[start : start + length], "latin-1"))
    dtype = _dtype(header["descr"])
    shape = checked_shape([int(digits) for digits in re.findall(r"\d+", header["shape"])])
    data = view[start + length :]
    if len(data) != (needed := prod(shape) * dtype.itemsize):
        raise _damaged(f"{dtype.name} {list(shape)} takes {needed} bytes, but {len(data)} follow")
    flat = np.frombuffer(data, dtype)
    return dense(flat.reshape(shape, order="F" if header["fortran_order"] == "True" else "C"))


def _parse_header(text: str) -> dict[str, str]:
    text = text.strip()
    inside = text[1:-1].rstrip() if text.startswith("{") and text.endswith("}") else ""
    header: dict[str, str] = {}
    position = 0
    while (item := _ITEM.match(inside, position)) and item.lastgroup not in header:
        key = str(item.lastgroup)
        header[key], position = item[key], item.end()
    if len(header) == 3 and position == len(inside):
        return header
    if re.search(r"""descr['"]\s*+:\s*+\[""", text):
        raise InvalidRequest("the .npy holds a structured array: save one of its fields")
    raise _damaged(f"the header needs descr, fortran_order and shape, got {brief(text)}")


def _dtype(descr: str) -> np.dtype[Any]:
    if "O" in descr:
        raise InvalidRequest("the .npy holds pickled Python objects, which are never loaded")
    if descr.endswith("V2"):
        raise InvalidRequest("the .npy holds untyped pairs of bytes: use safetensors for bfloat16")
    try:
        dtype = np.dtype(descr) if _DESCR.fullmatch(descr) else None
    except TypeError:
        dtype = None
    if dtype is None:
        raise InvalidRequest(f"the .npy's dtype {brief(descr)} is not one of {', '.join(DType)}")
    DType.of(dtype)
    return dtype


def _damaged(problem: str) -> InvalidRequest:
    return unreadable(f"invalid .npy: {problem}")


def can_hold(array: Array) -> bool:
    return DType.of(array.dtype) is not DType.BFLOAT16


def write(array: Array) -> list[Part]:
    if not can_hold(array):
        raise InvalidRequest(".npy cannot hold bfloat16: use safetensors")
    array = dense(array)
    header = io.BytesIO()
    fields = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return [header.getvalue(), bytes_of(array)] if array.size else [header.getvalue()]
