"""Which format a body has, and which its reply should have."""

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from kernelserve_api.errors import InvalidRequest, brief, unreadable
from kernelserve_api.formats import json_text, npy
from kernelserve_api.operands import Array
from kernelserve_api.tensors import Buffer, Part


class Format(StrEnum):
    JSON = "application/json"
    SAFETENSORS = "application/x-safetensors"
    NPY = "application/x-npy"


class Body(NamedTuple):
    format: Format
    parts: list[Part]
    tensors: Mapping[str, Array] = {}
    """With the metadata, what a request in safetensors was made of."""
    metadata: Mapping[str, str] = {}


_BY_MEDIA_TYPE = {kind.value: kind for kind in Format}
_UNTYPED = ("", "application/octet-stream", "application/x-www-form-urlencoded")
_SNIFFED_BYTES = 1 << 16
_LONGEST_ACCEPT = 2 << 10

# A safetensors header's length can start in any way, but its last four bytes are zeros.
_UNLOADED = re.compile(
    rb"(?!....\0{4}[{\s])(?:(?P<zip>PK\x03\x04)|\x80[\x02-\x05]|cnumpy|ctorch|\([dl]p|[]}]q\0)",
    re.S,
)
_ADVICE = (
    "Pickles and torch.save files are never loaded, since they can run code: write an array with "
    "numpy.save, or torch tensors with safetensors.torch.save, or use the SDK"
)


def check_content_type(content_type: str | None) -> Format | None:
    """The format that a Content-Type names, or None if only the body can tell."""
    media_type = (content_type or "").partition(";")[0].strip().lower()
    if media_type in _BY_MEDIA_TYPE or media_type in _UNTYPED:
        return _BY_MEDIA_TYPE.get(media_type)
    raise _unsupported(f"the content type is {brief(media_type)}")


def request_format(content_type: str | None, body: Buffer) -> Format:
    named = check_content_type(content_type)
    if not len(body):
        raise unreadable("the body is empty")
    start = bytes(body[:16])
    if unloaded := _UNLOADED.match(start):
        problem = f"the body is {'a zip archive' if unloaded['zip'] else 'a pickle'}"
        raise unreadable(f"{problem}, not {named}. {_ADVICE}") if named else _unsupported(problem)
    if (found := named or sniff(body)) is None:
        raise _unsupported(f"the body starts with {start!r}")
    return found


def sniff(buffer: Buffer) -> Format | None:
    """The format that the first bytes show."""
    start = bytes(buffer[:_SNIFFED_BYTES])
    if start.startswith(npy.MAGIC):
        return Format.NPY
    if start[4:9] == b"\0\0\0\0{":
        return Format.SAFETENSORS
    if json_text.decode(start, errors="replace").lstrip().startswith(("{", "[")):
        return Format.JSON
    return None


def reply_format(accept: str | None, default: Format) -> Format:
    """The format that an Accept header likes best, or the default if it names none."""
    if not accept or accept in _BY_MEDIA_TYPE:
        return _BY_MEDIA_TYPE.get(accept or "", default)
    weights: dict[str, float] = {}
    for choice in accept[:_LONGEST_ACCEPT].lower().split(","):
        media_type, *parameters = (part.strip() for part in choice.split(";"))
        weights[media_type] = _weight(parameters)
    wildcard = weights.get("application/*", weights.get("*/*", 0.0))
    return max(
        (default, *Format),
        key=lambda kind: (weights.get(kind, wildcard), weights.get(kind, 0.0) > 0),
    )


def _weight(parameters: list[str]) -> float:
    try:
        return next((float(text[2:]) for text in parameters if text.startswith("q=")), 1.0)
    except ValueError:
        return 1.0


def _unsupported(problem: str) -> InvalidRequest:
    """It always has the advice, since a body of an unknown content type is refused unread."""
    message = f"{problem}: send one of {', '.join(Format)}. {_ADVICE}"
    return InvalidRequest(message, code="unsupported_format")
