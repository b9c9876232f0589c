"""The two transports. They differ only in how they wait."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from typing import Any

import httpx

from kernelserve._transport.pool import IdleConnections, Origin, connect
from kernelserve._transport.round_trip import RoundTrip
from kernelserve._transport.waiting import run, run_async

_CHUNK_BYTES = 64 << 10


class DirectStream(httpx.SyncByteStream):
    """A response's body, which `read_into` delivers with no copy on the way."""

    def __init__(self, trip: RoundTrip) -> None:
        self._trip = trip
        self.fields = trip.fields

    def read_into(self, target: memoryview) -> int:
        return self._trip.read_buffered(target) or run(self._trip.read_into(target))

    def __iter__(self) -> Iterator[bytes]:
        chunk = memoryview(bytearray(_CHUNK_BYTES))
        while count := self.read_into(chunk):
            yield bytes(chunk[:count])

    def close(self) -> None:
        self._trip.close()


class AsyncDirectStream(httpx.AsyncByteStream):
    def __init__(self, trip: RoundTrip) -> None:
        self._trip = trip
        self.fields = trip.fields

    async def read_into(self, target: memoryview) -> int:
        trip = self._trip
        return trip.read_buffered(target) or await run_async(trip.read_into(target))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunk = memoryview(bytearray(_CHUNK_BYTES))
        while count := await self.read_into(chunk):
            yield bytes(chunk[:count])

    async def aclose(self) -> None:
        self._trip.close()


class DirectTransport(httpx.BaseTransport):
    def __init__(self, socket_path: str | None = None) -> None:
        self._idle, self._socket_path = IdleConnections(), socket_path

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        origin, body = _origin(request), _body(request)
        if (sock := self._idle.take(origin)) is None:
            sock = run(connect(_resolve(origin, self._socket_path), _connect_timeout(request)))
        trip = RoundTrip(sock, request, partial(self._idle.put, origin))
        status, headers = run(trip.start(body))
        return httpx.Response(status, headers=headers, stream=DirectStream(trip))

    def close(self) -> None:
        self._idle.close()


class AsyncDirectTransport(httpx.AsyncBaseTransport):
    """For asyncio. Its idle connections belong to no event loop, so any may use them."""

    def __init__(self, socket_path: str | None = None) -> None:
        self._idle, self._socket_path = IdleConnections(), socket_path

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        origin, body = _origin(request), _body(request)
        if (sock := self._idle.take(origin)) is None:
            addresses = await asyncio.to_thread(_resolve, origin, self._socket_path)
            sock = await run_async(connect(addresses, _connect_timeout(request)))
        trip = RoundTrip(sock, request, partial(self._idle.put, origin))
        status, headers = await run_async(trip.start(body))
        return httpx.Response(status, headers=headers, stream=AsyncDirectStream(trip))

    async def aclose(self) -> None:
        self._idle.close()


def _origin(request: httpx.Request) -> Origin:
    url = request.url
    if url.scheme != "http":
        raise httpx.UnsupportedProtocol(f"this transport serves http://, not {url.scheme}://")
    return url.raw_host.decode(), url.port or 80


def _body(request: httpx.Request) -> Iterable[bytes]:
    if not isinstance(request.stream, httpx.SyncByteStream):
        raise httpx.LocalProtocolError("this transport sends only bodies that are in memory")
    return request.stream


def _connect_timeout(request: httpx.Request) -> float | None:
    timeout: float | None = request.extensions.get("timeout", {}).get("connect")
    return timeout


def _resolve(origin: Origin, socket_path: str | None) -> list[tuple[Any, ...]]:
    if socket_path:
        return [(socket.AF_UNIX, socket.SOCK_STREAM, 0, "", socket_path)]
    try:
        return socket.getaddrinfo(*origin, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise httpx.ConnectError(f"cannot resolve {origin[0]!r}: {error}") from error
