"""safetensors: an 8-byte length, a JSON header, and the tensors' bytes with no gaps."""

from collections.abc import Mapping
from functools import lru_cache
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, LimitExceeded, brief, unreadable
from kernelserve_api.fields import checked_shape, printable
from kernelserve_api.formats import json_text
from kernelserve_api.operands import Array
from kernelserve_api.tensors import Buffer, Part, bytes_of, dense

MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""

ALIGNMENT = 64
METADATA = "__metadata__"

_REMEMBERED_BYTES = 1 << 10  # A caller in a loop sends the same short header each time.

DTYPES = {
    "F16": DType.FLOAT16,
    "BF16": DType.BFLOAT16,
    "F32": DType.FLOAT32,
    "F64": DType.FLOAT64,
    "I8": DType.INT8,
    "U8": DType.UINT8,
    "I16": DType.INT16,
    "I32": DType.INT32,
    "I64": DType.INT64,
    "U16": DType.UINT16,
    "U32": DType.UINT32,
    "U64": DType.UINT64,
    "BOOL": DType.BOOL,
    "F8_E4M3": DType.FLOAT8_E4M3FN,
    "F8_E4M3FNUZ": DType.FLOAT8_E4M3FNUZ,
    "F8_E5M2": DType.FLOAT8_E5M2,
    "F8_E5M2FNUZ": DType.FLOAT8_E5M2FNUZ,
}
_NAMES = {dtype.numpy: name for name, dtype in DTYPES.items()}


class HeaderEntry(NamedTuple):
    """A tensor in a header. `start` and `stop` count from the start of the buffer."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int

    def array(self, buffer: Buffer, *, may_copy: bool = True) -> Array:
        """A view of the buffer, or a copy if the writer left the tensor misaligned."""
        try:
            dtype, size = _layout(self.dtype, self.shape)
        except InvalidRequest as error:
            name = printable(self.name)
            raise InvalidRequest(f"the tensor {name!r}: {error}", field=name) from None
        if size * dtype.itemsize != self.stop - self.start:
            raise _damaged(
                f"{brief(self.name)} has {self.stop - self.start} bytes, "
                f"but {dtype.name} {list(self.shape)} takes {size * dtype.itemsize}"
            )
        array = np.frombuffer(buffer, dtype, size, self.start).reshape(self.shape)
        return array if array.flags.aligned else dense(array, may_copy=may_copy)


Header: TypeAlias = tuple[Mapping[str, HeaderEntry], Mapping[str, str]]


@lru_cache(maxsize=256)
def _layout(dtype: str, shape: tuple[int, ...]) -> tuple[np.dtype[Any], int]:
    if dtype not in DTYPES:
        raise InvalidRequest(f"the dtype {brief(dtype)} is not one of {', '.join(DTYPES)}")
    return DTYPES[dtype].numpy, prod(checked_shape(shape))


def read(
    buffer: Buffer, max_header_bytes: int = MAX_HEADER_BYTES, *, may_copy: bool = True
) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors and the metadata."""
    entries, metadata = read_header(buffer, max_header_bytes)
    arrays = {name: entry.array(buffer, may_copy=may_copy) for name, entry in entries.items()}
    return arrays, {**metadata}


def read_header(buffer: Buffer, max_bytes: int = MAX_HEADER_BYTES) -> Header:
    """The entries, whatever their dtypes, and the metadata."""
    view = memoryview(buffer)
    if len(view) < 8:
        raise _damaged(f"{len(view)} bytes are too few for a header")
    length = int.from_bytes(view[:8], "little")
    if length > len(view) - 8:
        raise _damaged(f"the header is said to take {length} bytes, but {len(view) - 8} follow")
    if length > max_bytes:
        raise LimitExceeded(
            f"the safetensors header takes {length} bytes, over the limit of {max_bytes} for JSON"
        )
    text = view[8 : 8 + length]
    if length > _REMEMBERED_BYTES:
        return _parse_header(text, len(view))
    return _remembered_header(bytes(text), len(view))


def _parse_header(text: Buffer, size: int) -> Header:
    try:
        header = json_text.loads(str(text, "utf-8"), holds_data=False)
    except (UnicodeDecodeError, InvalidRequest) as error:
        raise _damaged(f"the header cannot be read: {error}") from None
    if not isinstance(header, dict):
        raise _damaged(f"the header is {brief(header)}, not an object")
    metadata = header.pop(METADATA, None)
    if metadata is None:
        metadata = {}
    if not isinstance(metadata, dict) or {*map(type, metadata.values())} - {str}:
        raise _damaged(f"{METADATA} must map names to strings, got {brief(metadata)}")
    entries = {name: _entry(name, fields, 8 + len(text)) for name, fields in header.items()}
    _check_layout(entries, 8 + len(text), size)
    return entries, metadata


_remembered_header = lru_cache(maxsize=256)(_parse_header)


def _entry(name: str, fields: Any, data_start: int) -> HeaderEntry:
    try:
        dtype, shape, (start, stop) = fields["dtype"], fields["shape"], fields["data_offsets"]
        numbers = [start, stop] + shape  # noqa: RUF005 (only a list may be added)
        if type(dtype) is str and {*map(type, numbers)} == {int} and 0 <= start <= stop:
            return HeaderEntry(name, dtype, tuple(shape), data_start + start, data_start + stop)
    except (KeyError, TypeError, ValueError):
        pass
    raise _damaged(f"{brief(name)} needs a dtype, a shape and data_offsets, got {brief(fields)}")


def _check_layout(entries: dict[str, HeaderEntry], data_start: int, size: int) -> None:
    position = data_start
    for entry in sorted(entries.values(), key=attrgetter("start", "stop")):
        if entry.start != position:
            fault = "overlaps another tensor" if entry.start < position else "follows a gap"
            raise _damaged(f"{brief(entry.name)} {fault}")
        position = entry.stop
    if position != size:
        raise _damaged(
            f"the header describes {brief(position - data_start)} bytes of data, "
            f"but {size - data_start} follow"
        )


def _damaged(problem: str) -> InvalidRequest:
    return unreadable(f"invalid safetensors: {problem}")


def write(tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> list[Part]:
    header: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
    data: list[Part] = []
    position = 0
    # The format allows no padding. To keep tensors aligned, those of the roundest sizes go first.
    for name, tensor in sorted(tensors.items(), key=_alignment_lost):
        array = tensor if tensor.dtype in _NAMES and tensor.flags.c_contiguous else dense(tensor)
        header[name] = {
            "dtype": _NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": (position, position + array.nbytes),
        }
        position += array.nbytes
        if array.size:
            data.append(bytes_of(array))
    text = json_text.dumps(header)
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return [len(text).to_bytes(8, "little") + text, *data]


def _alignment_lost(item: tuple[str, Array]) -> int:
    size = item[1].nbytes | ALIGNMENT
    return -(size & -size)
