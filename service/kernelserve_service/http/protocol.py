"""uvicorn's HTTP/1.1 protocol, with a way to receive a body straight into the caller's buffer.

ASGI hands a body over in chunks, each copied three times. Here the kernel copies the rest of a
large body to its final place, once. That needs uvicorn's internals, so `choose_protocol` tries it
at start-up, and everything also works on the stock protocol.
"""

import asyncio
import json
import logging
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

import httptools
import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

CONNECTION = "kernelserve.connection"
"""The key of the `Connection` in a request's scope."""

MAX_HEAD_BYTES = 64 << 10
HEAD_TIMEOUT_S = 75
"""For an idle connection too. It is longer than a balancer's, so the balancer closes first."""

_SHORT_READ = 32 << 10
_LONG_READ = 256 << 10

_log = logging.getLogger(__name__)


class Connection(HttpToolsProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_lost = False
        self._cycles: deque[Any] = deque()  # the requests that have no whole reply yet
        self._head_bytes: int | None = 0  # None while a body is being parsed
        self._parsed_body_bytes = 0
        self._reader = _SocketReader(self)

    @property
    def read_size(self) -> int:
        """Short reads, until a body shows that it goes through the parser anyway."""
        return _LONG_READ if self._parsed_body_bytes > _SHORT_READ else _SHORT_READ

    def has_whole_body(self) -> bool:
        """Whether the body of the request being served has all arrived."""
        return not self._cycles[0].more_body

    def in_one_write(self) -> "_OneWrite":
        """For a short reply. uvicorn writes the head and the body apart, at twice the cost."""
        return _OneWrite(self._cycles[0])

    def can_receive_directly(self, receive: Receive) -> bool:
        """Whether the next bytes on the socket are, as they stand, what `receive` would give."""
        return (
            self.scheme == "http"
            and receive == self.cycle.receive  # It is this request, and no middleware is listening.
            and self.cycle.more_body
            and not self.cycle.body
            and not self.transport.is_closing()
        )

    async def receive_into(self, rest: memoryview) -> bool:
        """Fill `rest` with all that is left of the body. False if the caller went away."""
        filled: asyncio.Future[bool] = self.loop.create_future()

        def finish(complete: bool) -> None:
            if complete:
                self._restart_parser()
            if not filled.done():
                filled.set_result(complete)

        self._reader.divert(rest, finish)
        self.flow.resume_reading()
        try:
            return await filled
        finally:
            self._reader.drop_target()

    def abort(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # uvicorn runs this timer only after a reply, and stops it at the next byte. Here it runs
        # from the start too, and only a whole head stops it.
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )
        if self.scheme == "http":
            transport.set_protocol(self._reader)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.is_lost = True
        self._unset_keepalive_if_required()
        for cycle in self._cycles:  # uvicorn tells only the last of several pipelined requests
            cycle.disconnected = True
            cycle.message_event.set()

    def data_received(self, data: bytes | memoryview) -> None:
        cycle, head_bytes = self.cycle, self._head_bytes
        self._parse(data)
        if self.transport.is_closing():
            return
        if self._head_bytes is None and self.cycle.body and not self.cycle.response_complete:
            self.flow.pause_reading()  # until the route has said where the rest should go
        if head_bytes is not None and self.cycle is cycle:  # all of it was an unfinished head
            self._head_bytes = head_bytes + len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse_long_head()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._head_bytes = None
        self._unset_keepalive_if_required()
        self.scope[CONNECTION] = self  # type: ignore[literal-required]
        super().on_headers_complete()
        self._cycles.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._parsed_body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._head_bytes = self._parsed_body_bytes = 0
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._cycles.popleft()
        super().on_response_complete()

    def _parse(self, data: bytes | memoryview) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                # Java's client and `curl --http2` offer an upgrade, and the parser stops before
                # the body. Declining means parsing the request again without the offer.
                data = self._head_without_upgrade() + data[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError as error:
                message = f"the request is not valid HTTP/1.1: {error}"
                self._refuse("400 Bad Request", "unreadable_body", message)
                return

    def _head_without_upgrade(self) -> bytes:
        method = self.parser.get_method().replace(b"CONNECT", b"?")  # nothing but an upgrade
        lines = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        return b"%s %s HTTP/1.1\r\n%s\r\n" % (method, self.url, b"".join(lines))

    def _refuse_long_head(self) -> None:
        message = f"the URL and headers are longer than the limit of {MAX_HEAD_BYTES:,} bytes"
        self._refuse("413 Content Too Large", "limit_exceeded", message)

    def _refuse(self, status: str, code: str, message: str) -> None:
        if self.transport.is_closing():
            return
        body = json.dumps({"error": message, "code": code})
        self.transport.write(
            f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode()
        )
        self.transport.close()

    def _restart_parser(self) -> None:
        """The parser saw only the start of the body, and would wait for the rest."""
        self.on_message_complete()
        self.parser = httptools.HttpRequestParser(self)


class _OneWrite:
    """Stands in for a request's transport during a `with` block, and joins what is written."""

    def __init__(self, cycle: Any) -> None:
        self._cycle = cycle
        self._transport: asyncio.Transport = cycle.transport
        self._parts: list[bytes] = []
        self.write = self._parts.append
        self.is_closing = self._transport.is_closing

    def __enter__(self) -> None:
        self._cycle.transport = self

    def __exit__(self, *_: object) -> None:
        self._cycle.transport = self._transport
        self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._parts and not self.is_closing():
            self._transport.write(b"".join(self._parts))


class _SocketReader(asyncio.BufferedProtocol):
    """Stands between a socket and its `Connection`, and says where each read lands."""

    _scratch = memoryview(bytearray(_LONG_READ))  # shared: a read is parsed before the next starts

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._target = self._scratch
        self._left = 0
        self._finish: Callable[[bool], None] | None = None

    def divert(self, target: memoryview, finish: Callable[[bool], None]) -> None:
        """Let the next bytes fill `target`, unseen by the parser."""
        self._target, self._left, self._finish = target, len(target), finish

    def drop_target(self) -> None:
        """Whatever is left of the diverted bytes is discarded."""
        self._target = self._scratch

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._finish:
            return self._target[-self._left :]
        return self._scratch[: self._connection.read_size]

    def buffer_updated(self, nbytes: int) -> None:
        if not self._finish:
            self._connection.data_received(self._scratch[:nbytes])
            return
        self._left -= nbytes
        if not self._left:
            self._end_diversion(complete=True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)
        self._end_diversion(complete=False)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()

    def _end_diversion(self, *, complete: bool) -> None:
        finish, self._finish = self._finish, None
        if finish:
            finish(complete)


async def choose_protocol() -> type[asyncio.Protocol]:
    """`Connection` if it works with the installed uvicorn and event loop, else the stock one."""
    try:
        async with asyncio.timeout(10):
            await _try_direct_receive()
    except Exception as error:
        _log.warning("large bodies will be slower: direct receive failed its check: %r", error)
        return HttpToolsProtocol
    return Connection


async def _try_direct_receive() -> None:
    """Send two requests through a socket pair: the second shows that the parser recovered."""
    body = bytes(range(256))
    head = b"POST / HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body)
    near, far = socket.socketpair()
    received: asyncio.Queue[bytes | Exception] = asyncio.Queue()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            first = (await receive())["body"]
            rest = bytearray(len(body) - len(first))
            if scope[CONNECTION].can_receive_directly(receive):
                far.sendall(body[1:])
                await scope[CONNECTION].receive_into(memoryview(rest))
            with scope[CONNECTION].in_one_write():
                await send({"type": "http.response.start", "status": 204})
                await send({"type": "http.response.body"})
            received.put_nowait(first + rest)
        except Exception as error:
            received.put_nowait(error)

    config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", lifespan="off")
    with far:
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
            lambda: Connection(config=config, server_state=ServerState(), app_state={}), near
        )
        try:
            for _attempt in range(2):
                far.sendall(head + body[:1])
                if (outcome := await received.get()) != body:
                    raise outcome if isinstance(outcome, Exception) else ValueError("wrong bytes")
        finally:
            transport.close()
