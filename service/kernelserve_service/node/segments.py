"""Memory that callers on this host share with the node."""

import asyncio
import fcntl
import mmap
import os
import resource
import weakref
from contextlib import suppress
from functools import cache

import numpy as np

from kernelserve_api.errors import InvalidRequest, LimitExceeded
from kernelserve_api.formats.shared import NotShared
from kernelserve_kernels.devices.base import Bytes, Device
from kernelserve_service.node.admission import Admission

_MOST_SEGMENTS = 1024


class Segments:
    """Only the event loop calls it. A job has its own references, so a segment can always go."""

    def __init__(self, device: Device, admission: Admission) -> None:
        self._device, self._admission = device, admission
        self._segments: dict[str, Bytes] = {}
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each segment holds one.
        self._most = min(_MOST_SEGMENTS, files // 16)

    def get(self, segment_id: str) -> Bytes:
        if (segment := self._segments.get(segment_id)) is None:
            raise NotShared("the request names memory that is not shared with this service")
        return segment

    async def add(self, segment_id: str, descriptor: int) -> None:
        """It raises `OSError` or one of our errors. The descriptor stays its caller's."""
        nbytes = _checked_size(descriptor)
        if len(self._segments) >= self._most:
            raise LimitExceeded(f"{self._most} segments are shared already")
        self._admission.lend(nbytes)
        loan = _Loan()
        loop = asyncio.get_running_loop()
        weakref.finalize(loan, _give_back, loop, self._admission, nbytes).atexit = False
        self._segments[segment_id] = await asyncio.to_thread(self._map, descriptor, nbytes, loan)

    async def remove(self, segment_id: str) -> None:
        # Unmapping takes a while, so the last reference goes on another thread.
        await asyncio.to_thread([self._segments.pop(segment_id, None)].clear)

    def _map(self, descriptor: int, nbytes: int, loan: "_Loan") -> Bytes:
        pages = _Pages(descriptor, nbytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        pages.loan = loan
        return self._device.register(np.frombuffer(pages, np.uint8))


class _Loan:
    """Of the node's memory budget, which gets it back with the last reference to this."""


class _Pages(mmap.mmap):
    loan: _Loan


def _give_back(loop: asyncio.AbstractEventLoop, admission: Admission, nbytes: int) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(admission.lend, -nbytes)


def _checked_size(descriptor: int) -> int:
    """To touch a page that a caller has cut off, or a huge one that is not there, is fatal."""
    is_sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    if is_sealed and (status := os.fstat(descriptor)).st_dev == _plain_memory() and status.st_size:
        return status.st_size
    raise InvalidRequest(
        "expected a plain memfd that is not empty, and is sealed against shrinking"
    )


@cache
def _plain_memory() -> int:
    with open(os.memfd_create("probe"), "rb") as file:
        return os.fstat(file.fileno()).st_dev
