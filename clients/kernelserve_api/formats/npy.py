"""NumPy's .npy: one array, in any header version, byte order and memory order. Never a pickle."""

import io
import re
import threading
import warnings
from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, brief, unreadable
from kernelserve_api.fields import checked_shape
from kernelserve_api.operands import Array
from kernelserve_api.tensors import Buffer, Part, bytes_of, dense

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 65_535

_LENGTH_BYTES = {1: 2, 2: 4, 3: 4}
"""The width of the header's length, by major version."""

_MAX_PARSED_BYTES = 1024
"""Of a header without its padding. NumPy hands it to Python's parser, which must not get much."""

_DESCR = re.compile(r"""descr['"] ?: ?(?:\[|['"]([^'"]{1,32})['"] ?[,}])""")
_PARSING = threading.Lock()  # `catch_warnings` is not safe between threads


def read(buffer: Buffer, *, may_copy: bool = True) -> Array:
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
    # The versions' texts differ only in their encoding, and a numeric array's header is ASCII.
    text = b" ".join(bytes(view[start : start + length]).split())
    shape, is_fortran, dtype = _parse_header(text)
    data = view[start + length :]
    if len(data) != (needed := prod(checked_shape(shape)) * dtype.itemsize):
        raise _damaged(f"{dtype.name} {list(shape)} takes {needed} bytes, but {len(data)} follow")
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")
    return dense(array, may_copy=may_copy)


@lru_cache(maxsize=256)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    text = header.decode("latin-1")
    # The type is judged as written, since NumPy cannot read all that ml_dtypes writes.
    if found := _DESCR.search(text):
        dtype = _dtype(found[1])
        file = io.BytesIO(len(header).to_bytes(4, "little") + header)
        # Hostile text fails in many ways, among them TokenError, RecursionError and MemoryError.
        with _PARSING, warnings.catch_warnings(action="ignore"), suppress(Exception):
            shape, is_fortran, parsed = np.lib.format.read_array_header_2_0(file, _MAX_PARSED_BYTES)
            if parsed == dtype and all(type(length) is int and length >= 0 for length in shape):
                return shape, is_fortran, dtype
    raise _damaged(f"the header needs descr, fortran_order and shape, got {brief(text)}")


def _dtype(descr: str | None) -> np.dtype[Any]:
    """`descr` is None where the header has a list of fields."""
    if descr is None:
        raise InvalidRequest("the .npy holds a structured array: save one of its fields")
    if "O" in descr:
        raise InvalidRequest(
            "the .npy holds pickled Python objects, which are never loaded: "
            "save one array of numbers, or several in safetensors"
        )
    if descr.endswith("V2"):
        raise InvalidRequest("the .npy holds untyped pairs of bytes: use safetensors for bfloat16")
    if descr.endswith(("V1", "f1")):
        raise InvalidRequest("the .npy holds untyped bytes: use safetensors for 8-bit floats")
    with suppress(TypeError):
        if re.fullmatch(r"[<>|=]?[biufc][0-9]{1,2}", descr):
            DType.of(dtype := np.dtype(descr))
            return dtype
    held = ", ".join(dtype for dtype in DType if dtype.is_in_numpy)
    raise InvalidRequest(f"the .npy's dtype {brief(descr)} is not one of {held}")


def _damaged(problem: str) -> InvalidRequest:
    return unreadable(f"invalid .npy: {problem}")


def can_hold(array: Array) -> bool:
    return DType.of(array.dtype).is_in_numpy


def write(array: Array) -> list[Part]:
    if not can_hold(array):
        raise InvalidRequest(f".npy cannot hold {array.dtype.name}: use safetensors")
    array = dense(array)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    return [header.getvalue(), bytes_of(array)] if array.size else [header.getvalue()]
