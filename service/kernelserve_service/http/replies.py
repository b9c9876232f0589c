"""Replies, written to the socket from the buffers that already hold their bytes."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import groupby, islice

from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kernelserve_api.errors import STATUS_OF_CODE, KernelServeError
from kernelserve_api.replies import Run
from kernelserve_service.http.exchange import EXCHANGE
from kernelserve_service.node.job import CallerGone

JSON = "application/json"
NDJSON = "application/x-ndjson"

_JOIN_BELOW = 64 << 10
_SLICE = 4 << 20  # TLS copies whatever it is given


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
        if self._nbytes < _JOIN_BELOW:
            with exchange.connection.in_one_write() if exchange.connection else nullcontext():
                await _start(self, send)
                await send({"type": "http.response.body", "body": b"".join(self._buffers)})
        else:
            await self._send_in_pieces(send, exchange.settings.body_timeout_s)
        if self.background:
            await self.background()

    async def _send_in_pieces(self, send: Send, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                await _start(self, send)
                for piece in _pieces(self._buffers):
                    await _send_part(send, piece)
                # This waits for the socket to drain, so the memory counts until it is free.
                await send({"type": "http.response.body"})
        except TimeoutError:
            raise CallerGone from None


class LinesResponse(Response):
    """JSON values, one on a line, each sent as soon as it exists."""

    def __init__(self, lines: AsyncIterator[bytes]) -> None:
        self.status_code = 200
        self.background = None
        self.raw_headers = [(b"content-type", NDJSON.encode())]
        self._lines = lines

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _start(self, send)
        async for line in self._lines:
            await _send_part(send, line + b"\n")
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
    return {"kernelserve-run": run.model_dump_json()}


def error_reply(error: KernelServeError) -> Response:
    status = STATUS_OF_CODE.get(error.code, 500)
    headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(status)
    return json_reply(error.to_json(), status=status, headers=headers)


def _pieces(buffers: Sequence[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Large buffers in slices, and small ones joined: each write wakes the caller."""
    for is_small, run in groupby(buffers, lambda buffer: len(buffer) < _JOIN_BELOW):
        if is_small:
            while few := list(islice(run, _SLICE // _JOIN_BELOW)):
                yield b"".join(few)
        else:
            for buffer in run:
                for start in range(0, len(buffer), _SLICE):
                    yield memoryview(buffer)[start : start + _SLICE]


async def _start(reply: Response, send: Send) -> None:
    await send(
        {"type": "http.response.start", "status": reply.status_code, "headers": reply.raw_headers}
    )


async def _send_part(send: Send, part: bytes | memoryview) -> None:
    await send({"type": "http.response.body", "body": part, "more_body": True})
