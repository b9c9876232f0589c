"""One HTTP/1.1 request and its response, on one connection."""

import socket
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, Self

import httptools
import httpx

from kernelserve._transport.pool import IdleConnections, Origin
from kernelserve._transport.waiting import Wait, Waits, is_ready

_READ_BYTES = 16 << 10
"""How much the parser gets at a time: all of a small reply, but little of a large one's body."""

_JOINED_BYTES = 64 << 10
"""Parts up to this size are joined: a copy that small costs less than a system call."""

_BURST_BYTES = 512 << 10

_MAX_HEAD_BYTES = 256 << 10


class Head(NamedTuple):
    """All of a request but its body, ready to send any number of times."""

    origin: Origin
    lines: bytes
    """Without the blank one that ends them."""
    timeout: httpx.Timeout

    @classmethod
    def of(
        cls,
        method: str,
        url: httpx.URL,
        headers: Iterable[tuple[bytes, bytes]],
        timeout: httpx.Timeout,
    ) -> Self:
        lines = b"%s %s HTTP/1.1\r\nHost: %s\r\n" % (method.encode(), url.raw_path, url.netloc)
        lines += b"".join(b"%s: %s\r\n" % header for header in headers)
        return cls((url.raw_host.decode(), url.port or 80), lines, timeout)

    def with_header(self, name: str, value: str) -> Self:
        return self._replace(lines=self.lines + f"{name}: {value}\r\n".encode())


class _Response:
    """What httptools has parsed so far."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.body: deque[bytes] = deque()
        self.on_body = self.body.append
        self.keeps_alive = self.is_complete = False
        self._head_bytes = 0
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            # Ctrl-C may strike in a callback. As a broken reply, it would be lost in a retry.
            raise error.__context__ or error from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise httpx.RemoteProtocolError(f"the reply is not valid HTTP: {error}") from None
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                raise httpx.RemoteProtocolError("the reply's headers do not end")

    def release_parser(self) -> None:
        """Break the cycle between the parser and this object, to spare the collector."""
        del self._parser

    def on_message_begin(self) -> None:
        if self.status:
            raise httpx.RemoteProtocolError("a second reply came to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            self.headers.clear()
            return
        self.status, self.keeps_alive = status, self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_complete = self.status != 0


class RoundTrip:
    """Sends a request and reads its response. A body of known length bypasses the parser."""

    def __init__(self, sock: socket.socket, head: Head, idle: IdleConnections) -> None:
        self._socket, self._head, self._idle = sock, head, idle
        self._response = _Response()
        self.headers = self._response.headers
        """The response's, by lower-case name."""
        self._unread: int | None = None
        self._sent_all = self._closed = False

    def start(self, body: Iterable[bytes | memoryview]) -> Waits[int]:
        """Send the request, and read as far as the response's headers. Gives its status."""
        response = self._response
        try:
            self._sent_all = yield from self._send_request(body)
            while not response.status:
                yield from self._wait_to_read()
                self._parse_more()
        except BaseException:
            self.close()
            raise
        if not response.is_complete and b"content-length" in self.headers:
            self._unread = int(self.headers[b"content-length"]) - sum(map(len, response.body))
        return response.status

    def read_buffered(self, target: memoryview) -> int:
        """As `read_into`, but only from what has been parsed already."""
        body = self._response.body
        if not body:
            return 0
        data = body.popleft()
        if len(data) > len(target):
            body.appendleft(data[len(target) :])
            data = data[: len(target)]
        target[: len(data)] = data
        return len(data)

    def read_into(self, target: memoryview) -> Waits[int]:
        """Put the body's next bytes at the start of `target`, and count them: 0 at its end."""
        response = self._response
        while not response.body and not response.is_complete:
            yield from self._wait_to_read()
            if self._unread is None:
                self._parse_more()
            elif count := self._receive_into(target[: self._unread]):
                self._unread -= count
                response.is_complete = not self._unread
                return count
        return self.read_buffered(target)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        response = self._response
        response.release_parser()
        if self._sent_all and response.is_complete and response.keeps_alive:
            self._idle.put(self._head.origin, self._socket)
        else:
            self._socket.close()

    def _send_request(self, body: Iterable[bytes | memoryview]) -> Waits[bool]:
        """False if the server answered or hung up first, as it does to refuse a large body."""
        joined = bytearray(self._head.lines + b"\r\n")
        for part in body:
            is_small = len(part) <= _JOINED_BYTES
            if is_small:
                joined += part
                if len(joined) < _BURST_BYTES:
                    continue
            if not (yield from self._send(joined)):
                return False
            if not is_small and not (yield from self._send(part, wait=True)):
                return False
            joined = bytearray()
        return (yield from self._send(joined))

    def _send(self, data: bytes | bytearray | memoryview, *, wait: bool = False) -> Waits[bool]:
        """`wait` yields before the first write, to let other tasks run and see an early reply."""
        unsent = memoryview(data)
        while unsent:
            if wait:
                timeout = self._head.timeout.write
                if not (yield Wait(self._socket, timeout, writable=True)):
                    raise httpx.WriteTimeout(f"the server took no data for {timeout} s")
                if is_ready(Wait(self._socket, 0)):
                    self._parse_more()
                    if self._response.status:
                        return False
            try:
                unsent = unsent[self._socket.send(unsent) :]
            except BlockingIOError:
                pass
            except OSError:
                return False  # its reply may still be there to read
            wait = True
        return True

    def _wait_to_read(self) -> Waits[None]:
        timeout = self._head.timeout.read
        if not (yield Wait(self._socket, timeout)):
            raise httpx.ReadTimeout(f"the server sent nothing for {timeout} s")

    def _parse_more(self) -> None:
        response = self._response
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError as error:
            raise httpx.ReadError(error.strerror or str(error)) from error
        if data:
            response.feed(data)
        elif response.status and b"transfer-encoding" not in response.headers:
            response.is_complete, response.keeps_alive = True, False  # a body that ends by closing
        else:
            raise _closed_early()

    def _receive_into(self, target: memoryview) -> int:
        try:
            count = self._socket.recv_into(target)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise httpx.ReadError(error.strerror or str(error)) from error
        if not count:
            raise _closed_early()
        return count


def _closed_early() -> httpx.RemoteProtocolError:
    return httpx.RemoteProtocolError("the server closed the connection before its reply was whole")
