"""One request in progress: what it holds, where its time went, and whether its caller is there."""

import asyncio
import random
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any, Literal, TypeAlias, TypeVar

from starlette.types import Receive, Scope

from kernelserve_api.errors import NotFound
from kernelserve_service.http.protocol import CONNECTION, Connection
from kernelserve_service.node import Node
from kernelserve_service.node.admission import Ticket

T = TypeVar("T")

Phase: TypeAlias = Literal["receive", "decode", "queue", "compile", "transfer", "kernel", "encode"]

EXCHANGE = "kernelserve.exchange"
"""The key of the `Exchange` in a request's scope."""

_REQUEST_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)


class CallerGone(Exception):
    """Nobody is waiting for the reply any more."""


class Exchange:
    def __init__(self, node: Node, scope: Scope, receive: Receive) -> None:
        self.node = node
        self.settings = node.settings
        self.scope = scope
        self.receive = receive
        self.connection: Connection | None = scope.get(CONNECTION)
        """None under uvicorn's stock protocol."""
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        given_id = self.header(b"x-request-id")
        self.id = given_id if _REQUEST_ID.fullmatch(given_id) else f"{random.getrandbits(64):016x}"
        self.started = perf_counter()
        self.seconds: dict[Phase, float] = {}
        self.log_fields: dict[str, Any] = {}
        is_chunked = b"transfer-encoding" in self._headers
        digits = self.header(b"content-length").lstrip("0")  # the parser allows any number of zeros
        self.declared_bytes = None if is_chunked else int(digits or 0)
        self.has_unread_body = self.declared_bytes != 0
        self.body_bytes = 0
        self.route = "other"
        """The route's pattern. The path itself may hold a tensor's id, or anything at all."""
        self.kept_ids: list[str] = []
        self._ticket: Ticket | None = None
        self._departure: asyncio.Task[None] | None = None

    def header(self, name: bytes) -> str:
        return self._headers.get(name, b"").decode("latin-1")

    def path_parameter(self, name: str) -> str:
        return str(self.scope["path_params"][name])

    def spend(self, phase: Phase, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0) + seconds

    def reserve(self, nbytes: int) -> None:
        """Claim memory until the reply has gone. The first claim also takes a place in line."""
        if self._ticket is None:
            self.node.check_ready()
            self._ticket = self.node.admission.admit()
        self._ticket.reserve(nbytes)

    @contextmanager
    def reserving(self, nbytes: int) -> Iterator[None]:
        """Claim memory that only the block needs."""
        self.reserve(nbytes)
        try:
            yield
        finally:
            assert self._ticket
            self._ticket.give_back(nbytes)

    def check_caller(self) -> None:
        if self.connection and self.connection.is_lost:
            raise CallerGone

    async def offload(self, executor: Executor, work: Callable[..., T], *args: object) -> T:
        self.check_caller()
        return await self.result(executor.submit(work, *args))

    async def result(self, future: Future[T]) -> T:
        """Wait for another thread's work, and drop it if the caller leaves before it starts.

        Work that has started is waited for, because it still holds this request's memory.
        Call this only once the body has been read.
        """
        if future.done():
            return future.result()
        if self._departure is None:
            self._departure = asyncio.create_task(self._await_departure())
        done = asyncio.wrap_future(future)
        await asyncio.wait((done, self._departure), return_when=asyncio.FIRST_COMPLETED)
        if self._departure.done():
            if not future.cancel():
                await done
            raise CallerGone
        return done.result()

    def free_kept(self) -> None:
        """For a request that failed: nobody has learnt these ids, so nobody would free them."""
        for tensor_id in self.kept_ids:
            with suppress(NotFound):
                self.node.store.free(tensor_id)

    def release(self) -> None:
        if self._ticket:
            self._ticket.release()
            self._ticket = None
        if self._departure:
            self._departure.cancel()

    async def _await_departure(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
