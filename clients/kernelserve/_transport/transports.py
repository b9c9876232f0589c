"""The two transports. They differ only in how they wait.

Making httpx's request and response would be a third of a small call's time in the client. So
`send` takes a head that was made before, and gives the response's stream alone.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterable, Iterator
from time import perf_counter
from typing import Any

import httpx

from kernelserve._transport.pool import IdleConnections, Origin, connect
from kernelserve._transport.round_trip import Head, RoundTrip
from kernelserve._transport.waiting import run, run_async

_CHUNK_BYTES = 64 << 10
_QUICK_S, _QUICK_OVER_SOCKET_S, _QUICK_REPLIES = 0.003, 0.008, 8


class DirectStream(httpx.SyncByteStream):
    """A response's body, which `read_into` delivers with no copy on the way."""

    def __init__(self, trip: RoundTrip, status: int) -> None:
        self._trip, self.status, self.headers = trip, status, trip.headers

    def read_into(self, target: memoryview) -> int:
        return self._trip.read_buffered(target) or run(self._trip.read_into(target))

    def __iter__(self) -> Iterator[bytes]:
        chunk = memoryview(bytearray(_CHUNK_BYTES))
        while count := self.read_into(chunk):
            yield bytes(chunk[:count])

    def close(self) -> None:
        self._trip.close()


class AsyncDirectStream(httpx.AsyncByteStream):
    def __init__(self, trip: RoundTrip, status: int) -> None:
        self._trip, self.status, self.headers = trip, status, trip.headers

    async def read_into(self, target: memoryview) -> int:
        trip = self._trip
        return trip.read_buffered(target) or await run_async(trip.read_into(target))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunk = memoryview(bytearray(_CHUNK_BYTES))
        while count := await self.read_into(chunk):
            yield bytes(chunk[:count])

    async def aclose(self) -> None:
        self._trip.close()


class DirectTransport:
    """While replies come quickly, one caller at a time stays awake for the next one.

    A core that sleeps is slow to wake, and has lost its caches by then.
    """

    def __init__(self, socket_path: str | None = None) -> None:
        self._idle, self._socket_path = IdleConnections(), socket_path
        self._quick_s = _QUICK_OVER_SOCKET_S if socket_path else _QUICK_S
        self._quick_replies = 0

    def send(self, head: Head, body: Iterable[bytes | memoryview]) -> DirectStream:
        if (sock := self._idle.take(head.origin)) is None:
            addresses = _resolve(head.origin, self._socket_path)
            sock = run(connect(addresses, head.timeout.connect))
        trip = RoundTrip(sock, head, self._idle)
        # Until this reply comes, any other caller finds a count of 0, and sleeps.
        quick_replies, self._quick_replies = self._quick_replies, 0
        until = perf_counter() + self._quick_s
        status = run(trip.start(body), until if quick_replies >= _QUICK_REPLIES else 0)
        if perf_counter() < until:
            self._quick_replies = quick_replies + 1
        return DirectStream(trip, status)

    def close(self) -> None:
        self._idle.close()


class AsyncDirectTransport:
    """For asyncio. Its idle connections belong to no event loop, so any may use them."""

    def __init__(self, socket_path: str | None = None) -> None:
        self._idle, self._socket_path = IdleConnections(), socket_path

    async def send(self, head: Head, body: Iterable[bytes | memoryview]) -> AsyncDirectStream:
        if (sock := self._idle.take(head.origin)) is None:
            addresses = await asyncio.to_thread(_resolve, head.origin, self._socket_path)
            sock = await run_async(connect(addresses, head.timeout.connect))
        trip = RoundTrip(sock, head, self._idle)
        return AsyncDirectStream(trip, await run_async(trip.start(body)))

    async def aclose(self) -> None:
        self._idle.close()


def as_response(stream: DirectStream | AsyncDirectStream) -> httpx.Response:
    """For a body that may be compressed."""
    return httpx.Response(stream.status, headers=stream.headers, stream=stream)


def _resolve(origin: Origin, socket_path: str | None) -> list[tuple[Any, ...]]:
    if socket_path:
        return [(socket.AF_UNIX, socket.SOCK_STREAM, 0, "", socket_path)]
    try:
        return socket.getaddrinfo(*origin, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise httpx.ConnectError(f"cannot resolve {origin[0]!r}: {error}") from error
