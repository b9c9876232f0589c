"""Blocks of memory that a service on this host can map too, and the link that tells it of them."""

import mmap
import os
import secrets
import socket
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kernelserve_api.formats.shared import ACCEPTED, LINK_MARK
from kernelserve_api.operands import Array

MOST_SEGMENTS = 128  # in a process, since each holds two of its usual 1,024 open files


@dataclass(slots=True, eq=False)
class Segment:
    start: int
    size: int
    descriptor: int
    id: str | None = None
    """By which the service knows it, for as long as the link lasts."""


_in_process: set[Segment] = set()


class Segments:
    """Safe to share between threads. Its methods raise `OSError` where memory cannot be shared."""

    def __init__(self, path: str, timeout_s: float | None) -> None:
        self._path, self._timeout_s = path, timeout_s
        self._live: set[Segment] = set()
        self.link: socket.socket | None = None
        self._lock = threading.Lock()

    def allocate(self, size: int) -> NDArray[np.uint8]:
        import fcntl  # Windows has none, and can import the SDK.

        if len(_in_process) >= MOST_SEGMENTS or not hasattr(os, "memfd_create"):
            raise OSError("no more memory can be shared")
        descriptor = os.memfd_create("kernelserve-shared", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(descriptor, size)
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            block = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        except BaseException:
            os.close(descriptor)
            raise
        self._live.add(segment := Segment(block.ctypes.data, size, descriptor))
        _in_process.add(segment)
        weakref.finalize(block, self._forget, segment).atexit = False
        return block

    def find(self, array: Array) -> tuple[Segment, int] | None:
        """The segment that a row-major array lies in, and its offset there."""
        address = array.ctypes.data
        for segment in self._live.copy():
            if 0 <= (offset := address - segment.start) <= segment.size - array.nbytes:
                return segment, offset
        return None

    def share(self, segment: Segment) -> str:
        if (known := segment.id) is not None:
            return known
        with self._lock:
            segment_id = segment.id or secrets.token_hex(16)
            if segment_id != segment.id and self._offer(segment_id, segment.descriptor) != ACCEPTED:
                raise OSError("the service did not take the memory")
            segment.id = segment_id
            return segment_id

    def disconnect(self) -> None:
        """The service lets go of every segment. They stay valid here, and can be shared again."""
        link, self.link = self.link, None
        for segment in self._live.copy():
            segment.id = None
        if link:
            link.close()

    __del__ = disconnect

    def leave_to_parent(self) -> None:
        self._lock = threading.Lock()
        self.disconnect()

    def _offer(self, segment_id: str, descriptor: int) -> bytes:
        try:
            if not (link := self.link):
                link = self.link = socket.socket(socket.AF_UNIX)
                link.settimeout(self._timeout_s)
                link.connect(self._path)
            socket.send_fds(link, [LINK_MARK + segment_id.encode()], [descriptor])
            if answer := link.recv(1):
                return answer
            raise ConnectionResetError
        except BaseException:  # An answer that came late would be taken for the next one.
            self.disconnect()
            raise

    def _forget(self, segment: Segment) -> None:
        """This can run on any thread, even one that has the lock. One short write needs none."""
        self._live.remove(segment)
        _in_process.remove(segment)
        os.close(segment.descriptor)
        if (link := self.link) and (segment_id := segment.id):
            with suppress(OSError):
                link.send(LINK_MARK + segment_id.encode())
