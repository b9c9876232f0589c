"""gzip and deflate requests. Replies are never compressed: floats barely shrink."""

import zlib
from collections.abc import Iterator

from kernelserve_api.errors import InvalidRequest

_PACKED_STEP = 64 << 10
_PIECE = 256 << 10
_WITH_HEADER = zlib.MAX_WBITS | 32  # gzip's or zlib's, whichever is there
_BARE = -zlib.MAX_WBITS  # what some clients mean by "deflate"


def is_compressed(content_encoding: str) -> bool:
    name = content_encoding.strip().lower()
    if name not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise InvalidRequest(
            f"Content-Encoding {content_encoding[:64]!r} is not supported: use gzip or deflate",
            code="unsupported_format",
        )
    return name not in ("", "identity")


def inflate(packed: memoryview) -> Iterator[bytes]:
    """The decompressed bytes, in bounded pieces. gzip allows several members in a row."""
    window = _WITH_HEADER if _has_header(bytes(packed[:2])) else _BARE
    stream = zlib.decompressobj(window)
    try:
        for start in range(0, len(packed), _PACKED_STEP):
            pending = bytes(packed[start : start + _PACKED_STEP])
            while pending:
                if stream.eof:
                    stream = zlib.decompressobj(window)
                yield stream.decompress(pending, _PIECE)
                pending = stream.unused_data if stream.eof else stream.unconsumed_tail
        yield stream.flush()
    except zlib.error as error:
        raise _unreadable(str(error)) from None
    if not stream.eof:
        raise _unreadable("it is cut short")


def _has_header(first: bytes) -> bool:
    is_zlib = len(first) == 2 and first[0] & 0x0F == 8 and int.from_bytes(first) % 31 == 0
    return is_zlib or first == b"\x1f\x8b"


def _unreadable(why: str) -> InvalidRequest:
    return InvalidRequest(f"the body cannot be decompressed: {why}", code="unreadable_body")
