"""The limit on open connections. It counts them from before their TLS handshakes."""

import asyncio
import socket
import ssl
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from kernelserve_api.errors import Unavailable


class Member(Protocol):
    @property
    def is_working(self) -> bool:
        """Whether it has a request that admission counts."""

    def drop(self, why: Unavailable) -> None: ...


class Connections:
    """At the limit, the one that has been of no use for longest makes way for a new one.

    Refusing the new one would let idle connections lock callers and probes out.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._members: OrderedDict[Member, None] = OrderedDict()  # least recently used first
        self.latest: Member | None = None
        """The last that was used, unless that has closed."""

    def add(self, member: Member) -> None:
        self._members[member] = None
        if len(self._members) <= self._limit:
            return
        while (oldest := next(iter(self._members))).is_working:  # at worst, this ends at `member`
            self._members.move_to_end(oldest)
        self.remove(oldest)
        oldest.drop(
            Unavailable(f"{self._limit:,} connections are open, all that --max-connections allows")
        )

    def note_use(self, member: Member) -> None:
        if member in self._members:
            self._members.move_to_end(member)
            self.latest = member

    def remove(self, member: Member) -> None:
        self._members.pop(member, None)
        if self.latest is member:
            self.latest = None


class Newcomer(asyncio.Protocol, ABC):
    """A connection that is not HTTP yet. A coroutine has its socket, in place of a transport."""

    is_working = False

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._socket: socket.socket = transport.get_extra_info("socket").dup()
        transport.abort()
        self._task = asyncio.create_task(self._stay())
        self._connections.add(self)

    def drop(self, why: Unavailable) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which ends the coroutine

    @abstractmethod
    async def _welcome(self) -> None:
        """It closes the socket, or gives it to a transport."""

    async def _stay(self) -> None:
        try:
            with suppress(OSError):
                await self._welcome()
        finally:
            self._connections.remove(self)


class Handshake(Newcomer):
    """The event loop's own TLS would hide a connection until its handshake is over.

    Under `start_tls`, the first transport could read the caller's first bytes before TLS began.
    """

    def __init__(
        self,
        connections: Connections,
        context: ssl.SSLContext,
        successor: Callable[..., asyncio.Protocol],
        **options: object,
    ) -> None:
        super().__init__(connections)
        self._context, self._successor = context, partial(successor, **options)

    async def _welcome(self) -> None:
        connect = asyncio.get_running_loop().connect_accepted_socket
        await connect(self._successor, self._socket, ssl=self._context)
