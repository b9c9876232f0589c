"""Sends calls, with retries. This is where the blocking and the asyncio clients differ."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import (
    AbstractContextManager,
    aclosing,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from time import sleep
from typing import Any, Generic, NoReturn, Self, TypeVar

import httpx
import numpy as np

from kernelserve._client.calls import Answer, ApiCall, Headers
from kernelserve._client.endpoint import Endpoint
from kernelserve._client.failures import DEFAULT_RETRIES, Attempts
from kernelserve._client.janitor import Janitor, Send
from kernelserve._client.memory import ReplyMemory
from kernelserve._client.sharing import Passage, SharedMemory
from kernelserve._client.transfers import Chunks, Download, Lines, Progress, Upload, check_progress
from kernelserve._transport.transports import AsyncDirectTransport, DirectTransport, as_response
from kernelserve_api.errors import InvalidRequest, OutOfMemory, brief
from kernelserve_api.operands import Array

T = TypeVar("T")
HttpT = TypeVar("HttpT", httpx.Client, httpx.AsyncClient)
DirectT = TypeVar("DirectT", DirectTransport, AsyncDirectTransport)

MAX_IN_FLIGHT = 100
"""As in httpx. Without a limit, a large `gather` would run out of sockets."""

_JANITOR_TIMEOUT_S = 5.0


def _headers(response: httpx.Response) -> Headers:
    return {name.lower(): value for name, value in response.headers.raw}


class _BaseSender(Generic[HttpT, DirectT]):
    """Sends through the caller's httpx client, or else directly, or else through stock httpx."""

    stock_type: type[HttpT]
    stock_transport_type: Any
    direct_type: type[DirectT]

    def __init__(
        self, endpoint: Endpoint, retries: int, progress: Progress | None, http: HttpT | None
    ) -> None:
        if not isinstance(retries, int) or retries < 0:
            message = f"retries: expected 0 or more, got {brief(retries)}"
            raise InvalidRequest(message, field="retries")
        check_progress(progress)
        if (path := endpoint.socket_path) and http is not None:
            message = "http_client: a unix:// URL needs the SDK's own transport"
            raise InvalidRequest(message, field="http_client")
        self._shared = SharedMemory(path, endpoint.timeout.read) if path else None
        self.endpoint = endpoint
        self._retries, self._progress = retries, progress
        self._memory = ReplyMemory()
        self._janitor = Janitor()
        self._closed = False
        self._is_borrowed = http is not None
        self._http: HttpT | DirectT = http or (
            self.direct_type(endpoint.socket_path) if endpoint.is_direct else self._stock()
        )
        self._process = os.getpid()

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of a remote tensor share its client."""
        return self

    def __reduce__(self) -> NoReturn:
        raise InvalidRequest(
            "a client or a remote tensor cannot be pickled: "
            'make a client in the other process, and pass it {"id": tensor.id}'
        )

    def empty(self, nbytes: int) -> Array:
        if self._shared and not self._closed:
            with suppress(OSError, OverflowError):
                return self._shared.take(nbytes)
        return np.empty(nbytes, np.uint8)

    def _stock(self) -> HttpT:
        try:
            # Given a transport, httpx does not look for proxies itself.
            transport = self.stock_transport_type(proxy=self.endpoint.proxy)
            return self.stock_type(timeout=self.endpoint.timeout, transport=transport)
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            message = f"the environment's proxy or certificate settings cannot be used: {error}"
            raise InvalidRequest(message) from error

    def _attempts(self, call: ApiCall[T]) -> Attempts[T]:
        return Attempts(call, self.endpoint.url, self._retries, self._abandon)

    def _start(self, attempts: Attempts[T]) -> ApiCall[T]:
        if self._closed:
            raise InvalidRequest("the client is closed")
        return attempts.start()

    def _upload(self, call: ApiCall[Any]) -> Upload:
        return Upload(call.body.parts if call.body else (), call.progress or self._progress)

    def _abandon(self, call_id: str, replica: str | None) -> None:
        self._janitor.add(call_id, replica, self._connect_janitor)

    def _connect_janitor(self) -> AbstractContextManager[Send]:
        """The janitor has a sender of its own, since this one may be closed before it is done."""
        endpoint = self.endpoint.with_timeout(_JANITOR_TIMEOUT_S)
        http: Any = self._http if self._is_borrowed else None
        return Sender(endpoint, DEFAULT_RETRIES, None, http).sending()

    def _download(
        self, call: ApiCall[Any], status: int, headers: Headers
    ) -> Download | Chunks | Lines:
        if status >= 300:
            return Chunks()
        if call.on_line is not None:
            return Lines(call.on_line)
        length = headers.get(b"content-length", b"")
        if not length.isdigit() or b"content-encoding" in headers:
            return Chunks()
        try:
            return Download(self._memory.take(int(length)), self._progress)
        except (MemoryError, ValueError):
            message = f"this process has no memory for a reply of {int(length)} bytes"
            raise OutOfMemory(message) from None

    def _mark_closed(self) -> None:
        self._closed = True
        self._memory = ReplyMemory()  # blocks still in use are not kept for a closed client
        if self._shared:
            self._shared.close()


class Sender(_BaseSender[httpx.Client, DirectTransport]):
    stock_type, direct_type = httpx.Client, DirectTransport
    stock_transport_type = httpx.HTTPTransport

    def send(self, call: ApiCall[T]) -> T:
        with self._attempts(call) as attempts:
            while True:
                try:
                    answer = self._attempt(self._start(attempts))
                except httpx.HTTPError as error:
                    pause = attempts.after_error(error)
                else:
                    if answer.status < 300:
                        return attempts.parse(answer)
                    pause = attempts.after_refusal(answer)
                sleep(pause)

    def _attempt(self, call: ApiCall[Any]) -> Answer:
        if not self._shared:
            return self._round_trip(call)
        with Passage(self._shared, call) as passage:
            while not (answer := passage.unload(self._round_trip(passage.load()))):
                pass
            return answer

    def _round_trip(self, call: ApiCall[Any]) -> Answer:
        http, upload = self._http, self._upload(call)
        if not isinstance(http, DirectTransport):
            return self._stock_round_trip(http, call, upload)
        stream = http.send(self.endpoint.direct_head(call, upload), upload)
        try:
            download = self._download(call, stream.status, stream.headers)
            if isinstance(download, Download):
                while space := download.space:
                    download.advance(stream.read_into(space))
            else:
                for chunk in as_response(stream).iter_bytes():
                    download.add(chunk)
            return Answer(stream.status, stream.headers, download.body())
        finally:
            stream.close()

    def _stock_round_trip(self, http: httpx.Client, call: ApiCall[Any], upload: Upload) -> Answer:
        if self._process != os.getpid() and not self._is_borrowed:
            # A forked child that shared a connection would read its parent's replies.
            self._http = http = self._stock()
            self._process = os.getpid()
        request = self.endpoint.stock_request(http, call, upload, upload.copies())
        with closing(http.send(request, stream=True)) as response:
            download = self._download(call, response.status_code, headers := _headers(response))
            for chunk in response.iter_bytes():
                download.add(chunk)
            return Answer(response.status_code, headers, download.body())

    @contextmanager
    def sending(self) -> Iterator[Send]:
        with closing(self):
            yield self.send

    def close(self) -> None:
        self._mark_closed()
        if not self._is_borrowed:
            self._http.close()
        self._janitor.wait()


class AsyncSender(_BaseSender[httpx.AsyncClient, AsyncDirectTransport]):
    stock_type, direct_type = httpx.AsyncClient, AsyncDirectTransport
    stock_transport_type = httpx.AsyncHTTPTransport
    _slots: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    def _slot(self) -> asyncio.Semaphore:
        """A semaphore serves one event loop, and a client may outlive that."""
        loop, slots = asyncio.get_running_loop(), self._slots
        if slots is None or slots[0] is not loop:
            self._slots = slots = loop, asyncio.Semaphore(MAX_IN_FLIGHT)
        return slots[1]

    def _connect_janitor(self) -> AbstractContextManager[Send]:
        """The caller's httpx client works only in its event loop."""
        if not (self._is_borrowed and self._slots):
            return super()._connect_janitor()
        http: Any = self._http
        send, loop = AsyncSender(self.endpoint, DEFAULT_RETRIES, None, http).send, self._slots[0]
        submit = partial(asyncio.run_coroutine_threadsafe, loop=loop)
        return nullcontext(lambda call: submit(send(call)).result(_JANITOR_TIMEOUT_S))

    async def send(self, call: ApiCall[T]) -> T:
        with self._attempts(call) as attempts:
            while True:
                try:
                    async with self._slot():
                        answer = await self._attempt(self._start(attempts))
                except httpx.HTTPError as error:
                    pause = attempts.after_error(error)
                else:
                    if answer.status < 300:
                        result = attempts.parse(answer)
                        if call.creates_tensor:
                            # A task that was cancelled while it ran would drop its result.
                            await asyncio.sleep(0)
                        return result
                    pause = attempts.after_refusal(answer)
                await asyncio.sleep(pause)

    async def _attempt(self, call: ApiCall[Any]) -> Answer:
        if not self._shared:
            return await self._round_trip(call)
        with Passage(self._shared, call) as passage:
            while True:
                call = (
                    await asyncio.to_thread(passage.load) if passage.may_block else passage.load()
                )
                if answer := passage.unload(await self._round_trip(call)):
                    return answer

    async def _round_trip(self, call: ApiCall[Any]) -> Answer:
        http, upload = self._http, self._upload(call)
        if not isinstance(http, AsyncDirectTransport):
            return await self._stock_round_trip(http, call, upload)
        stream = await http.send(self.endpoint.direct_head(call, upload), upload)
        try:
            download = self._download(call, stream.status, stream.headers)
            if isinstance(download, Download):
                while space := download.space:
                    download.advance(await stream.read_into(space))
            else:
                async for chunk in as_response(stream).aiter_bytes():
                    download.add(chunk)
            return Answer(stream.status, stream.headers, download.body())
        finally:
            await stream.aclose()

    async def _stock_round_trip(
        self, http: httpx.AsyncClient, call: ApiCall[Any], upload: Upload
    ) -> Answer:
        request = self.endpoint.stock_request(http, call, upload, upload.async_copies())
        async with aclosing(await http.send(request, stream=True)) as response:
            download = self._download(call, response.status_code, headers := _headers(response))
            async for chunk in response.aiter_bytes():
                download.add(chunk)
            return Answer(response.status_code, headers, download.body())

    async def close(self) -> None:
        self._mark_closed()
        if not self._is_borrowed:
            await self._http.aclose()
        if self._janitor.is_busy:
            await asyncio.to_thread(self._janitor.wait)
