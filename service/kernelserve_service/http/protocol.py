"""uvicorn's HTTP/1.1 protocol, with a way to receive a body straight into the caller's buffer.

ASGI hands a body over in chunks, each copied three times. Here the kernel copies the rest of a
large body to its final place, once. That needs uvicorn's internals, so `choose_protocol` tries it
at start-up. Requests also work on the stock protocol, which has none of the limits that are here.
"""

import asyncio
import json
import logging
import select
import socket
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any

import httptools
import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from kernelserve_api.errors import STATUS_OF_CODE, KernelServeError, LimitExceeded, unreadable
from kernelserve_service.http.connections import Connections
from kernelserve_service.http.framing import Framing
from kernelserve_service.node.job import Job

CONNECTION = "kernelserve.connection"
"""The key of the `Connection` in a request's scope."""

HEAD_TIMEOUT_S = 75
"""For an idle connection too. It is longer than a balancer's, so the balancer closes first."""
LINGER_S = 5
"""How long a refused caller may go on sending, so that it gets its error and not a reset."""

_SHORT_READ = 32 << 10
_LONG_READ = 256 << 10
_PIECES_PER_TURN = 128  # or a body in tiny chunks would hold up the event loop
_LOOK_EVERY_S = 0.5

_log = logging.getLogger(__name__)


class Connection(HttpToolsProtocol):
    """It parses one request at a time. The next waits until the last reply has left."""

    flow: "_Flow"

    def __init__(self, connections: Connections, **options: Any) -> None:
        super().__init__(**options)
        self.is_lost = False
        self.is_alone = False
        """Whether this request follows one of its own, with no other connection used between."""
        self.job: Job | None = None
        self.received_bytes = 0
        self._all = connections
        self._framing = Framing()
        self._is_in_body = self._is_refused = False
        self._parsed_body_bytes = 0
        self._next_parse: asyncio.Handle | None = None
        self._next_look: asyncio.TimerHandle | None = None
        self._reader = _SocketReader(self)

    @property
    def is_working(self) -> bool:
        return bool(self.job and self.job.is_admitted)

    @property
    def read_size(self) -> int:
        """Short reads, until a body shows that it goes through the parser anyway."""
        return _LONG_READ if self._parsed_body_bytes > _LONG_READ else _SHORT_READ

    def moved_bytes(self, written: int) -> int:
        """What has come in, and what has left of the `written` bytes."""
        unsent = 0 if self.is_lost else self.transport.get_write_buffer_size()
        return self.received_bytes + written - unsent

    def take_body(self, receive: Receive) -> bytearray | None:
        """What `receive` would give, with no copy, if all has arrived and nobody is listening."""
        cycle = self.cycle
        if cycle.more_body or cycle.disconnected or receive != cycle.receive:
            return None
        body, cycle.body = cycle.body, bytearray()
        return body

    def in_one_write(self) -> "_OneWrite":
        """For a short reply. uvicorn writes the head and the body apart, at twice the cost."""
        return _OneWrite(self.cycle)

    def can_receive_directly(self, receive: Receive) -> bool:
        """Whether the next bytes on the socket are, as they stand, what `receive` would give."""
        return (
            self.scheme == "http"
            and receive == self.cycle.receive  # It is this request, and no middleware is listening.
            and self.cycle.more_body
            and not (self.cycle.body or self.flow.unparsed)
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
        if self.cycle:  # uvicorn would learn it too late, and log an unfinished reply
            self.cycle.disconnected = True

    def drop(self, why: KernelServeError) -> None:
        self._write_refusal(why)
        self.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        # uvicorn runs this timer only after a reply, and stops it at the next byte. Here it runs
        # from the start too, and only a whole head stops it.
        self._close_after(self.timeout_keep_alive)
        if self.scheme == "http":
            transport.set_protocol(self._reader)
            transport.set_write_buffer_limits(0)  # a reply's last unsent byte holds all its buffer
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.is_lost = True
        self._unset_keepalive_if_required()
        self._stop_looking()
        self._all.remove(self)

    def data_received(self, data: bytes | memoryview) -> None:
        self.received_bytes += len(data)
        if not self._is_refused:
            waiting = self.flow.unparsed
            self._parse(memoryview(b"".join((waiting, data)) if waiting else data))

    def resume_writing(self) -> None:
        super().resume_writing()
        self._parse_soon()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self.is_alone = self._all.latest is self
        self.scope[CONNECTION] = self  # type: ignore[literal-required]
        super().on_headers_complete()
        self._unset_keepalive_if_required()
        self._all.note_use(self)
        self._is_in_body = True
        self._framing.start_body(dict(self.headers))
        self.headers = []  # trailers land here, and must not pass for the request's headers

    def on_body(self, body: bytes) -> None:
        self._parsed_body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._is_in_body, self._parsed_body_bytes = False, 0
            self._framing.start_head()
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._stop_looking()
        self._all.note_use(self)
        self._parse_soon()

    @property
    def _owes_reply(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _may_parse(self) -> bool:
        is_turn = self._is_in_body or not (self._owes_reply or self.flow.write_paused)
        return is_turn and not self.transport.is_closing()

    def _parse_soon(self) -> None:
        if self.flow.unparsed and not self._next_parse:
            self._next_parse = self.loop.call_soon(self._parse_waiting)

    def _parse_waiting(self) -> None:
        self._next_parse = None
        if self.flow.unparsed:
            self._parse(self.flow.unparsed)

    def _parse(self, data: memoryview) -> None:
        self.flow.unparsed, pieces = _Flow.unparsed, 0
        try:
            while data and pieces < _PIECES_PER_TURN and self._may_parse:
                piece = self._framing.cut(data)
                data, pieces = data[len(piece) :], pieces + 1
                self._feed(piece)
        except LimitExceeded as error:
            return self._refuse(error)
        except httptools.HttpParserError as error:
            return self._refuse(unreadable(f"the request is not valid HTTP/1.1: {error}"))
        if self.transport.is_closing():
            return None
        if data:
            self.flow.unparsed = data if isinstance(data.obj, bytes) else memoryview(bytes(data))
            if self._may_parse:
                self._parse_soon()
        if self.flow.is_full and self._owes_reply and not self._next_look:
            self._next_look = self.loop.call_later(_LOOK_EVERY_S, self._look_for_hangup)
        # A body waits until the route has said where the rest should go. Otherwise reading goes
        # on, to see the caller leave.
        if self.flow.is_full or (self._is_in_body and self.cycle.body and self._owes_reply):
            return self.flow.pause_reading()
        return self.flow.resume_reading()

    def _look_for_hangup(self) -> None:
        """Behind requests that wait unread, the event loop does not see the caller leave."""
        if self.transport.is_closing():
            return
        poll = select.poll()
        poll.register(self.transport.get_extra_info("socket"), getattr(select, "POLLRDHUP", 0))
        if poll.poll(0):
            self.abort()
        else:
            self._next_look = self.loop.call_later(_LOOK_EVERY_S, self._look_for_hangup)

    def _stop_looking(self) -> None:
        if self._next_look:
            self._next_look.cancel()
            self._next_look = None

    def _feed(self, piece: memoryview) -> None:
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserUpgrade:
            # Java's client and `curl --http2` offer an upgrade, and the parser stops before the
            # body. Declining means parsing the head again without the offer.
            head = self._head_without_upgrade()
            self.parser = httptools.HttpRequestParser(self)
            self.parser.feed_data(head)

    def _head_without_upgrade(self) -> bytes:
        method = self.parser.get_method().replace(b"CONNECT", b"?")  # nothing but an upgrade
        lines = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        return b"%s %s HTTP/1.1\r\n%s\r\n" % (method, self.url, b"".join(lines))

    def _refuse(self, error: KernelServeError) -> None:
        self._write_refusal(error)
        self._is_refused = True
        if self._owes_reply or not self.transport.can_write_eof():
            self.transport.close()
        else:
            self.transport.write_eof()
            self.flow.resume_reading()
            self._close_after(LINGER_S)

    def _write_refusal(self, error: KernelServeError) -> None:
        is_answered = (self._is_in_body or self._owes_reply) and self.cycle.response_started
        if is_answered or self._is_refused or self.transport.is_closing():
            return
        status, body = HTTPStatus(STATUS_OF_CODE[error.code]), json.dumps(error.to_json())
        retry = "retry-after: 1\r\n" if status is HTTPStatus.SERVICE_UNAVAILABLE else ""
        self.transport.write(
            f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n{retry}"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode()
        )

    def _close_after(self, seconds: float) -> None:
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(
            seconds, self.timeout_keep_alive_handler
        )

    def _restart_parser(self) -> None:
        """The parser saw only the start of the body, and would wait for the rest."""
        self.on_message_complete()
        self.parser = httptools.HttpRequestParser(self)


class _Flow(FlowControl):
    """uvicorn reads on whenever a route listens. This reads only so far ahead of the parser."""

    unparsed = memoryview(b"")

    @property
    def is_full(self) -> bool:
        return len(self.unparsed) >= _SHORT_READ

    def resume_reading(self) -> None:
        if self.read_paused and not self.is_full:
            super().resume_reading()


class _OneWrite:
    """Stands in for a request's transport during a `with` block, and joins the first two writes."""

    def __init__(self, cycle: Any) -> None:
        self._cycle = cycle
        self._transport: asyncio.Transport = cycle.transport
        self._head = b""
        self.is_closing = self._transport.is_closing

    def __enter__(self) -> None:
        self._cycle.transport = self

    def __exit__(self, *_: object) -> None:
        self._flush(b"")

    def write(self, data: bytes) -> None:
        if self._head:
            self._flush(data)
        else:
            self._head = data

    def close(self) -> None:
        self._flush(b"")
        self._transport.close()

    def _flush(self, body: bytes) -> None:
        head, self._head, self._cycle.transport = self._head, b"", self._transport
        if head and not self.is_closing():
            self._transport.write(head + body)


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
        self._connection.received_bytes += nbytes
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


async def choose_protocol(connections: Connections) -> Callable[..., asyncio.Protocol]:
    """`Connection` if it works with the installed uvicorn and event loop, else the stock one."""
    try:
        async with asyncio.timeout(10):
            await _try_direct_receive()
    except Exception as error:
        _log.warning(
            "large bodies will be slower, and heads and connections have no limits: "
            "the installed uvicorn failed a check: %r",
            error,
        )
        return HttpToolsProtocol
    return partial(Connection, connections)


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
    state = ServerState()
    with far:
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
            lambda: Connection(Connections(1), config=config, server_state=state, app_state={}),
            near,
        )
        try:
            for _attempt in range(2):
                far.sendall(head + body[:1])
                if (outcome := await received.get()) != body:
                    raise outcome if isinstance(outcome, Exception) else ValueError("wrong bytes")
        finally:
            transport.close()
