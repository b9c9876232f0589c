"""Reuses the memory of large replies, because a fresh block's page faults are slow."""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from kernelserve_api.formats.shared import LEAST_BYTES

ALIGNMENT = 64
POOLED_FROM = LEAST_BYTES
"""The allocator itself recycles what is smaller, and it is never shared."""

MAX_IDLE_BYTES = 256 << 20

_Block = NDArray[np.uint8]


class ReplyMemory:
    """A pool of blocks. One returns when the last array or torch tensor that views it is freed.

    That can happen on any thread, even inside an allocation, where taking a lock could deadlock.
    So there is no lock: a block is claimed by one atomic pop.
    """

    def __init__(self, allocate: Callable[[int], _Block] | None = None) -> None:
        self._allocate = allocate or _allocate
        self._idle: deque[_Block] = deque()

    def take(self, size: int) -> memoryview:
        if size < POOLED_FROM:
            return memoryview(bytearray(size))
        block = self._find(size)
        if block is None:
            block = self._allocate(size)
        # Views must keep the lease alive. Without the memoryview, they would refer to the block.
        lease = np.frombuffer(block.data, np.uint8, size)
        if block.size <= MAX_IDLE_BYTES:
            weakref.finalize(lease, _give_back, weakref.ref(self), block).atexit = False
        return lease.data

    def clear(self) -> None:
        self._idle.clear()

    def _find(self, size: int) -> _Block | None:
        for _ in range(len(self._idle)):
            try:
                block = self._idle.pop()
            except IndexError:
                break
            if size <= block.size <= size + size // 4:
                return block
            self._idle.appendleft(block)
        return None

    def _keep(self, block: _Block) -> None:
        self._idle.append(block)
        with suppress(IndexError):
            while sum(idle.size for idle in self._idle.copy()) > MAX_IDLE_BYTES:
                self._idle.popleft()


def _allocate(size: int) -> _Block:
    # Replies to one call differ a little in the length of their headers.
    capacity = size + 4096
    raw = np.empty(capacity + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + capacity]


def _give_back(owner: "weakref.ref[ReplyMemory]", block: _Block) -> None:
    if (memory := owner()) is not None:
        memory._keep(block)
