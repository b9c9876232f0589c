"""The Unix socket. A connection's first byte says whether it is HTTP, or a link for memory."""

import asyncio
import logging
import os
import socket
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kernelserve_api.errors import InvalidRequest, KernelServeError
from kernelserve_api.formats.shared import ACCEPTED, LINK_MARK, MESSAGE_BYTES, REFUSED
from kernelserve_service.http.connections import Connections, Newcomer
from kernelserve_service.http.protocol import HEAD_TIMEOUT_S
from kernelserve_service.node.segments import Segments

_log = logging.getLogger(__name__)


def listen(path: Path) -> socket.socket:
    """For its owner alone. It replaces a socket that an ended process left, and nothing else."""
    bound = socket.socket(socket.AF_UNIX)
    try:
        with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                if stat.S_ISSOCK(path.lstat().st_mode):
                    path.unlink()
        bound.bind(str(path))
        path.chmod(0o600)  # Nobody can connect before it listens.
        bound.listen()
    except OSError as error:
        bound.close()
        why = error.strerror or error
        raise InvalidRequest(f"cannot listen on {path}: {why} (see --unix-socket)") from None
    return bound


class LocalCaller(Newcomer):
    def __init__(
        self, connections: Connections, segments: Segments, http: Callable[[], asyncio.Protocol]
    ) -> None:
        super().__init__(connections)
        self._segments, self._http = segments, http
        self._shared: set[str] = set()

    async def _welcome(self) -> None:
        with self._socket:
            async with asyncio.timeout(HEAD_TIMEOUT_S):
                await self._readable()
            if self._socket.recv(1, socket.MSG_PEEK) == LINK_MARK:
                await self._serve_link()
            else:
                self._connections.remove(self)
                connect = asyncio.get_running_loop().connect_accepted_socket
                await connect(self._http, self._socket.dup())

    async def _serve_link(self) -> None:
        try:
            while await self._take_message():
                self._connections.note_use(self)
        finally:
            for segment_id in self._shared:
                await self._segments.remove(segment_id)

    async def _take_message(self) -> bool:
        await self._readable()
        message, descriptors, _, _ = socket.recv_fds(self._socket, MESSAGE_BYTES, 1)
        try:
            if len(message) != MESSAGE_BYTES or not message.startswith(LINK_MARK):
                return False
            segment_id = message[1:].decode("latin-1")
            if descriptors:
                self._socket.send(await self._share(segment_id, descriptors[0]))
            elif segment_id in self._shared:
                self._shared.remove(segment_id)
                await self._segments.remove(segment_id)
            return True
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    async def _share(self, segment_id: str, descriptor: int) -> bytes:
        try:
            await self._segments.add(segment_id, descriptor)
        except (OSError, KernelServeError) as error:
            _log.info("a caller's memory is not shared: %s", error)
            return REFUSED
        self._shared.add(segment_id)
        return ACCEPTED

    async def _readable(self) -> None:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._socket, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(self._socket)
