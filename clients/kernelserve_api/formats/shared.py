"""How the SDK and a service on its host tell each other of tensors in shared memory.

A caller opens a *link*: a connection to the Unix socket that carries only messages of
`MESSAGE_BYTES`. One with a descriptor shares that `memfd` as a *segment*, under the id in the
message, and is answered with one byte. One without takes the segment back, and so does
closing the link.

A request's or a reply's `HEADER` then says which of its tensors lie in segments, and where.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import Annotated, NamedTuple

from pydantic import Field

from kernelserve_api.errors import InvalidRequest, KernelServeError
from kernelserve_api.fields import DTypeField, Model, Shape
from kernelserve_api.operands import Array
from kernelserve_api.tensors import Name

HEADER = "kernelserve-shared"
LEAST_BYTES = 128 << 10
"""A smaller tensor is quicker through the socket."""
MOST_TENSORS = 64
NO_LANDING = ""
"""Offered by a caller that wants all outputs in the reply's body."""

LINK_MARK, MESSAGE_BYTES = b"\0", 33
"""A message is the mark, with which no HTTP starts, and an id."""
ACCEPTED, REFUSED = b"+", b"-"


class Place(NamedTuple):
    segment: str
    offset: Annotated[int, Field(ge=0)]
    dtype: DTypeField
    shape: Shape

    def array(self, segment: Array) -> Array:
        nbytes = prod(self.shape) * self.dtype.itemsize
        if self.offset + nbytes > segment.nbytes or self.offset % self.dtype.itemsize:
            raise InvalidRequest("a shared tensor must be aligned, and lie within its segment")
        return (
            segment[self.offset : self.offset + nbytes].view(self.dtype.numpy).reshape(self.shape)
        )


class Sharing(Model):
    """The JSON of the header."""

    tensors: dict[Name, Place] = Field(default_factory=dict, max_length=MOST_TENSORS)
    landing: str | None = None
    """The segment that a request offers for its large outputs."""


def write_header(tensors: Mapping[str, Place], landing: str | None = None) -> str:
    return json.dumps({"tensors": tensors, "landing": landing})  # which is ASCII


@lru_cache(maxsize=32)
def read_header(text: bytes) -> Sharing:
    """A loop's tensors lie in the same few places."""
    try:
        return Sharing.model_validate_json(text)
    except InvalidRequest as error:
        raise InvalidRequest(f"the header {HEADER}: {error}") from None


class NotShared(KernelServeError):
    """The request names a segment that the service lacks, or needs a landing of some size."""

    default_code = "not_shared"
    landing_bytes = 0

    def to_json(self) -> dict[str, str]:
        return super().to_json() | {"landing_bytes": str(self.landing_bytes)}
