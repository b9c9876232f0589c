"""Replies, written to the socket from the buffers that already hold their bytes."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from itertools import groupby, islice

from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kernelserve_api.errors import STATUS_OF_CODE, KernelServeError, Unavailable
from kernelserve_api.replies import Run
from kernelserve_service.http.exchange import EXCHANGE, Exchange
from kernelserve_service.node.job import CallerGone

JSON = "application/json"
NDJSON = "application/x-ndjson"
RUN_HEADER = "kernelserve-run"

_JOIN_BELOW = 64 << 10
_SLICE = 4 << 20
_TLS_SLICE = 256 << 10  # TLS copies whatever it is given, and hides how much of it has left


class BufferResponse(Response):
    def __init__(
        self,
        buffers: Sequence[bytes | memoryview],
        media_type: str,
        *,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code = status
        self.background = None
        self._buffers = buffers
        self._nbytes = sum(map(len, buffers))
        self.raw_headers = [(k.encode(), v.encode()) for k, v in (headers or {}).items()]
        self.raw_headers.append((b"content-type", media_type.encode()))
        self.raw_headers.append((b"content-length", b"%d" % self._nbytes))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope[EXCHANGE]
        connection = exchange.connection
        if self._nbytes < _JOIN_BELOW and not (connection and connection.flow.write_paused):
            with connection.in_one_write() if connection else nullcontext():
                await _start(self, send)
                await send({"type": "http.response.body", "body": b"".join(self._buffers)})
        else:
            async with _sending(exchange):
                await self._send_in_pieces(exchange, send)
        if self.background:
            await self.background()

    async def _send_in_pieces(self, exchange: Exchange, send: Send) -> None:
        size = _SLICE if exchange.scope["scheme"] == "http" else _TLS_SLICE
        await _start(self, send)
        for piece in _pieces(self._buffers, size):
            await _send_part(exchange, send, piece)
        # This waits for the socket to drain, so the memory counts until it is free.
        await send({"type": "http.response.body"})


class LinesResponse(Response):
    """JSON values, one on a line, each sent as soon as it exists."""

    def __init__(self, lines: AsyncIterator[bytes]) -> None:
        self.status_code = 200
        self.background = None
        self.raw_headers = [(b"content-type", NDJSON.encode())]
        self._lines = lines

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope[EXCHANGE]
        async with _sending(exchange):
            await _start(self, send)
        async for line in self._lines:
            async with _sending(exchange):
                await _send_part(exchange, send, line + b"\n")
        async with _sending(exchange):
            await send({"type": "http.response.body"})


def to_json(value: object) -> bytes:
    if isinstance(value, BaseModel):
        return value.model_dump_json().encode()
    return json.dumps(value, allow_nan=False, default=str).encode()


def json_reply(
    value: object, *, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return BufferResponse([to_json(value)], JSON, status=status, headers=headers)


def run_header(run: Run) -> dict[str, str]:
    return {RUN_HEADER: run.model_dump_json()}


def error_reply(error: KernelServeError) -> Response:
    status = STATUS_OF_CODE.get(error.code, 500)
    headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(status)
    return json_reply(error.to_json(), status=status, headers=headers)


def _pieces(buffers: Sequence[bytes | memoryview], size: int) -> Iterator[bytes | memoryview]:
    """Large buffers in slices, and small ones joined: each write wakes the caller."""
    for is_small, run in groupby(buffers, lambda buffer: len(buffer) < _JOIN_BELOW):
        if is_small:
            while few := list(islice(run, size // _JOIN_BELOW)):
                yield b"".join(few)
        else:
            for buffer in run:
                for start in range(0, len(buffer), size):
                    yield memoryview(buffer)[start : start + size]


@asynccontextmanager
async def _sending(exchange: Exchange) -> AsyncIterator[None]:
    """A caller that does not take its reply cannot be told so either."""
    try:
        async with exchange.transferring(exchange.deadline()):
            yield
    except (TimeoutError, Unavailable):
        raise CallerGone from None


async def _start(reply: Response, send: Send) -> None:
    await send(
        {"type": "http.response.start", "status": reply.status_code, "headers": reply.raw_headers}
    )


async def _send_part(exchange: Exchange, send: Send, part: bytes | memoryview) -> None:
    await send({"type": "http.response.body", "body": part, "more_body": True})
    exchange.sent_bytes += len(part)
