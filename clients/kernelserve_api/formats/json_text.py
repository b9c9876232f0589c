"""JSON text. Reading accepts the encodings that editors and shells use. Writing is strict."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pydantic_core

from kernelserve_api.errors import InvalidRequest, LimitExceeded, brief, unreadable
from kernelserve_api.formulas import MAX_FUNCTIONS
from kernelserve_api.operands import Array
from kernelserve_api.tensors import Buffer

DEFAULT_DEPTH = 64
MAX_CONTAINERS = 1 << 22
"""Each list or object takes some 30 times the bytes in memory that it takes in text."""

LONGEST_INTEGER = 400
"""In digits. The largest float64 has 309, and converting takes quadratic time."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGE = np.array([(chr(c) in "[{") - (chr(c) in "]}") for c in range(256)], np.int8)
_UNCHECKED_CHARACTERS = 1 << 20
_SLICE = 1 << 16  # Scanning takes some 30 bytes for each byte of a slice.


def dumps(value: Any) -> bytes:
    try:
        return pydantic_core.to_json(value, inf_nan_mode="strings")
    except pydantic_core.PydanticSerializationError:  # an expression, deeper than pydantic goes
        return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def loads(
    source: Buffer | str, max_depth: int = DEFAULT_DEPTH, *, holds_data: bool = True, flag: str = ""
) -> Any:
    """Accepts NaN and Infinity, and refuses what would be misread: repeated keys, and 1e999.

    The slow checks, of the nesting and of each number, are skipped in short text with no data.
    `flag` is the setting that `max_depth` comes from. Expressions may nest beyond it.
    """
    text = source if isinstance(source, str) else decode(source)
    is_checked = holds_data or len(text) > _UNCHECKED_CHARACTERS
    if is_checked and text.count("[") + text.count("{") > max_depth:
        text = _within_limits(text, max_depth, flag)
    try:
        return (_DECODER if is_checked else _QUICK_DECODER).decode(text)
    except json.JSONDecodeError as error:
        found = brief(text[error.pos : error.pos + 24]) if error.pos < len(text) else "the end"
        raise unreadable(
            f"invalid JSON at line {error.lineno}, column {error.colno}: "
            f"{error.msg.removesuffix(' at')}, found {found}"
        ) from None
    except InvalidRequest:
        raise
    except ValueError:
        raise InvalidRequest("an integer has too many digits for every type") from None
    except RecursionError:
        raise LimitExceeded("the JSON's nesting is over the limit of the parser") from None


def decode(buffer: Buffer, errors: str = "strict") -> str:
    """Text in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    encoding = json.detect_encoding(bytes(buffer[:4]))
    try:
        return str(buffer, encoding, errors).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise unreadable(
            f"the JSON is not valid {error.encoding.upper()}: {error.reason} at byte {error.start}"
        ) from None


def _within_limits(text: str, max_depth: int, flag: str) -> str:
    """Measure the nesting from the brackets outside strings, before anything is built."""
    # Each function takes two levels. One more than the limit shows where an expression passes it.
    functions = min(text.count('"args"'), MAX_FUNCTIONS + 1)
    allowed, deepest, containers = max_depth + 2 * functions, 0, 0
    for changes, depths in _nesting(_unescaped(text).translate(None, _NOT_STRUCTURE)):
        deepest = max(deepest, depths.max())
        if deepest > allowed and functions <= MAX_FUNCTIONS:
            message = f"the JSON's nesting is over the limit of {max_depth} levels"
            raise LimitExceeded(f"{message} ({flag})" if flag else message)
        containers += int(np.count_nonzero(changes > 0))
        if containers > MAX_CONTAINERS:
            raise LimitExceeded(
                f"the JSON is over the limit of {MAX_CONTAINERS} lists and objects: "
                "send flat data with a shape, or a binary format"
            )
    return text if deepest <= allowed else _emptied_below(allowed, text)


def _emptied_below(depth: int, text: str) -> str:
    """Blank what the parser could not reach. The rest is too deep for any field, which says why."""
    result = np.frombuffer(bytearray(text, "utf-8", "surrogatepass"), np.uint8)
    for at, (changes, depths) in enumerate(_nesting(_unescaped(text))):
        result[at * _SLICE :][: len(depths)][depths - (changes > 0) > depth] = ord(" ")
    return str(result.data, "utf-8", "surrogatepass")


def _unescaped(text: str) -> bytes:
    return text.encode(errors="surrogatepass").replace(b"\\\\", b"  ").replace(b'\\"', b"  ")


def _nesting(text: bytes) -> Iterator[tuple[Array, Array]]:
    """For each byte, a slice at a time: the change that it makes to the depth, and the result."""
    depth, in_string = 0, False
    for start in range(0, len(text), _SLICE):
        part = np.frombuffer(text, np.uint8)[start : start + _SLICE]
        quoted = np.logical_xor.accumulate(part == ord('"')) ^ in_string
        changes = _DEPTH_CHANGE[part] * ~quoted
        depths = depth + changes.cumsum(dtype=np.int64)
        yield changes, depths
        depth, in_string = depths[-1], quoted[-1]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise unreadable(f"the JSON key {brief(repeated)} is repeated")
    return result


def _float(text: str) -> float:
    value = float(text)
    if math.isinf(value):
        raise InvalidRequest(f"the number {brief(text)} is out of range for float64")
    return value


def _integer(text: str) -> int | float:
    if len(text) > LONGEST_INTEGER:
        raise InvalidRequest(f"an integer of {len(text)} digits is out of range for every type")
    return -0.0 if text == "-0" else int(text)


_QUICK_DECODER = json.JSONDecoder(object_pairs_hook=_object)
# Calling back into Python also lets other threads run during a long parse.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float, parse_int=_integer)
