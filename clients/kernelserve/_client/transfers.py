"""Bodies on their way up and down, with their progress."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import httpx

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.tensors import Part

_DIRECT_SLICE = 4 << 20
_COPIED_SLICE = 256 << 10


class Transfer(NamedTuple):
    """How many bytes of a body have moved. A retry starts again from 0."""

    direction: Literal["upload", "download"]
    done: int
    total: int


Progress = Callable[[Transfer], object]


def check_progress(progress: object) -> None:
    if progress is not None and not callable(progress):
        message = f"progress: expected a function of one argument, got {brief(progress)}"
        raise InvalidRequest(message, field="progress")


class Upload:
    """A request's body. The direct transports take views of it; stock httpx needs bytes."""

    def __init__(self, parts: Sequence[Part], progress: Progress | None) -> None:
        self._parts, self._progress = parts, progress
        self.size = sum(map(len, parts))

    def __iter__(self) -> Iterator[Part]:
        return iter(self._parts) if self._progress is None else self._slices(_DIRECT_SLICE)

    def copies(self) -> Iterator[bytes]:
        return map(bytes, self._slices(_COPIED_SLICE))

    async def async_copies(self) -> AsyncIterator[bytes]:
        for part in self.copies():
            yield part

    def _slices(self, limit: int) -> Iterator[Part]:
        done = 0
        for part in self._parts:
            for start in range(0, len(part), limit):
                yield (piece := memoryview(part)[start : start + limit])
                done += len(piece)
                if self._progress is not None:
                    self._progress(Transfer("upload", done, self.size))


class Download:
    """A response's body of known size, in one writable buffer that results can view."""

    def __init__(self, buffer: memoryview, progress: Progress | None) -> None:
        self._buffer, self._progress = buffer, progress
        self.space = buffer
        """What is still to be filled."""

    def advance(self, count: int) -> None:
        if not count:
            raise _wrong_length()
        self.space = self.space[count:]
        if self._progress is not None:
            total = len(self._buffer)
            self._progress(Transfer("download", total - len(self.space), total))

    def add(self, chunk: bytes) -> None:
        if len(chunk) > len(self.space):
            raise _wrong_length()
        self.space[: len(chunk)] = chunk
        self.advance(len(chunk))

    def body(self) -> memoryview:
        if self.space:
            raise _wrong_length()
        return self._buffer


def _wrong_length() -> httpx.RemoteProtocolError:
    return httpx.RemoteProtocolError("the reply does not have the length that it declared")


class Chunks:
    """A response's body of unknown size, as a proxy that compresses or re-frames may send."""

    def __init__(self) -> None:
        self._body = bytearray()

    def add(self, chunk: bytes) -> None:
        self._body += chunk

    def body(self) -> memoryview:
        return memoryview(self._body)


class Lines:
    """A response's body of JSON lines, each passed on as it ends. The last is the result."""

    def __init__(self, on_line: Callable[[bytes], None]) -> None:
        self._on_line = on_line
        self._last = self._partial = b""

    def add(self, chunk: bytes) -> None:
        *lines, self._partial = (self._partial + chunk).split(b"\n")
        for line in filter(bytes.strip, lines):
            self._last = line
            self._on_line(line)

    def body(self) -> memoryview:
        self.add(b"\n")
        return memoryview(self._last)
