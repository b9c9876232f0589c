"""One HTTP request in progress. To the scheduler, it is the job's caller."""

import asyncio
import random
import re
from contextlib import AbstractAsyncContextManager
from time import perf_counter
from typing import Annotated, Any

from fastapi import Depends, Request
from starlette.types import Message, Receive, Scope

from kernelserve_api.formats.shared import HEADER, Sharing, read_header
from kernelserve_service.http.protocol import CONNECTION, Connection
from kernelserve_service.node import Node
from kernelserve_service.node.job import Job

EXCHANGE = "kernelserve.exchange"
"""The key of the `Exchange` in a request's scope."""

_SHARED_HEADER = HEADER.encode()
_REQUEST_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)


class Exchange:
    def __init__(self, node: Node, replica: str, scope: Scope, receive: Receive) -> None:
        self.node, self.scheduler, self.settings = node, node.scheduler, node.settings
        self.replica = replica
        self.scope = scope
        self.job = Job(self)
        self.started = perf_counter()
        self.log_fields: dict[str, Any] = {}
        self.connection: Connection | None = scope.get(CONNECTION)
        """None under uvicorn's stock protocol."""
        if self.connection:
            self.connection.job, self.job.is_alone = self.job, self.connection.is_alone
        self.sent_bytes = 0
        self._receive = receive
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        given_id = self.header(b"x-request-id")
        self.id = given_id if _REQUEST_ID.fullmatch(given_id) else f"{random.getrandbits(64):016x}"
        is_chunked = b"transfer-encoding" in self._headers
        digits = self.header(b"content-length").lstrip("0")  # the parser allows any number of zeros
        self.declared_bytes = None if is_chunked else int(digits or 0)
        self.has_unread_body = self.declared_bytes != 0

    def header(self, name: bytes) -> str:
        return self._headers.get(name, b"").decode("latin-1")

    @property
    def sharing(self) -> Sharing | None:
        """What the caller says of shared memory, if it has any."""
        return read_header(text) if (text := self._headers.get(_SHARED_HEADER)) else None

    async def receive(self) -> Message:
        message = await self._receive()
        self.has_unread_body = message.get("more_body", False)
        return message

    def take_body(self) -> bytearray | None:
        """A body of the declared size, if it can be had with no wait."""
        if not (self.connection and self.declared_bytes):
            return None
        if body := self.connection.take_body(self._receive):
            self.has_unread_body = False
        return body

    def deadline(self) -> float:
        """For a body or a reply that starts now."""
        return asyncio.get_running_loop().time() + self.settings.body_timeout_s

    def transferring(self, deadline: float) -> AbstractAsyncContextManager[None]:
        """As `Admission.transferring`. Only a `Connection` can tell how far the bytes have got."""
        connection = self.connection
        moved = (lambda: connection.moved_bytes(self.sent_bytes)) if connection else None
        return self.scheduler.admission.transferring(self.job, moved, deadline)

    @property
    def can_receive_directly(self) -> bool:
        return bool(self.connection and self.connection.can_receive_directly(self._receive))

    @property
    def has_left(self) -> bool:
        return bool(self.connection and self.connection.is_lost)

    async def departure(self) -> None:
        """This discards what is left of the body, so read that before the job waits."""
        while (await self.receive())["type"] != "http.disconnect":
            pass


def exchange_of(request: Request) -> Exchange:
    """For the routes of small calls, to whose time a dependency would add a tenth."""
    exchange: Exchange = request.scope[EXCHANGE]
    return exchange


async def _current(request: Request) -> Exchange:
    return exchange_of(request)


Current = Annotated[Exchange, Depends(_current)]
"""The type of a route's parameter that receives its request's `Exchange`."""
