"""Pools of memory blocks. Fresh memory is slow: page faults on the host, a stall on a GPU."""

import mmap
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from typing import NamedTuple

import numpy as np

from kernelserve_api.errors import OutOfMemory
from kernelserve_kernels.devices.base import Bytes, Memory

_SMALLEST_BLOCK = 256
_MOST_IDLE_BLOCKS = 4096
_MOST_IDLE_S = 60  # or a pool would keep, for each size, all that its busiest moment needed
_CACHE_LINE = 64
_MAPPED_FROM = 128 << 10
_HUGE_PAGE = 2 << 20


class Block(NamedTuple):
    address: int
    size: int
    owner: object = None
    """What keeps the memory alive, where the garbage collector frees it."""


class Lease:
    """A block on loan, which returns to its pool with the last reference to this."""

    __slots__ = ("__weakref__", "_block", "address", "nbytes", "pool")

    def __init__(self, pool: "Pool", block: Block, nbytes: int) -> None:
        self.pool = pool
        self.address = block.address
        self.nbytes = nbytes
        self._block = block

    def __del__(self) -> None:
        self.pool.give_back(self._block)


class _ArrayBase:
    """What an array over host memory has as its base."""

    __slots__ = ("__array_interface__", "memory")

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (memory.nbytes,),
            "data": (memory.address, False),
        }


def view(memory: Memory) -> Bytes:
    """Host memory's bytes. The array, and every array or memoryview made of it, holds `memory`."""
    return np.asarray(_ArrayBase(memory))


def memory_of(data: object) -> Memory | None:
    """The memory that `data` is a part of, if it comes from `view`."""
    while isinstance(data, np.ndarray | memoryview):
        data = data.base if isinstance(data, np.ndarray) else data.obj
    return data.memory if isinstance(data, _ArrayBase) else None


class Pool:
    """Keeps up to `idle_limit` bytes of returned blocks, and drops the longest idle first.

    It has no timer: blocks that have been idle for too long go when the next one comes back.
    `acquire` gives a block of a size, or raises `OutOfMemory`. `release` must not raise.
    """

    def __init__(
        self,
        name: str,
        acquire: Callable[[int], Block],
        release: Callable[[Block], None] = lambda block: None,
        *,
        capacity: int,
        idle_limit: int,
    ) -> None:
        self._name = name
        self._acquire, self._release = acquire, release
        self._capacity, self._idle_limit = capacity, idle_limit
        self._lock = threading.Lock()
        self._returned: deque[Block] = deque()
        self._idle: OrderedDict[int, tuple[int, float]] = OrderedDict()
        """By address, the oldest first: each block's size, and when it came back."""
        self._idle_by_size: dict[int, deque[Block]] = defaultdict(deque)
        self.used_bytes = 0
        self.idle_bytes = 0

    def take(self, nbytes: int) -> Lease:
        size = block_size(nbytes)
        with self._lock:
            if blocks := self._idle_by_size.get(size):
                # The newest is the likeliest to be in a cache still.
                block: Block | None = self._forget(blocks.pop())
                self.used_bytes += size
            else:
                block = None
        if self._returned:
            self._settle()
        return Lease(self, block or self._fresh(size, nbytes), nbytes)

    def give_back(self, block: Block) -> None:
        self._returned.append(block)
        self._settle()

    def empty(self) -> None:
        with self._lock:
            surplus = self._sort_returned(idle_limit=0)
        self._drop(surplus)
        self._settle()

    def limit_idle(self, nbytes: int) -> None:
        self._idle_limit = min(self._idle_limit, nbytes)
        self.empty()

    def close(self) -> None:
        """Blocks that are on loan stay valid, and are released when they come back."""
        self.limit_idle(0)

    def _fresh(self, size: int, nbytes: int) -> Block:
        if size <= self._capacity:
            if block := self._try_acquire(size):
                return block
            self.empty()
            if block := self._try_acquire(size):
                return block
        raise OutOfMemory(
            f"out of {self._name}: cannot allocate {nbytes:,} bytes, "
            f"with {self.used_bytes:,} of {self._capacity:,} in use"
        )

    def _try_acquire(self, size: int) -> Block | None:
        # The host promises memory that it does not have, and kills the process that touches it.
        # So the room is claimed first: acquiring can be slow, and other threads want room too.
        with self._lock:
            if fits := self.used_bytes + self.idle_bytes + size <= self._capacity:
                self.used_bytes += size
        block = None
        try:
            with suppress(OutOfMemory):
                block = self._acquire(size) if fits else None
        finally:
            if fits and block is None:
                with self._lock:
                    self.used_bytes -= size
            self._settle()
        return block

    def _settle(self) -> None:
        # The garbage collector can return a block on a thread that holds the lock, so this never
        # waits for it. Whoever holds the lock comes here afterwards.
        while self._returned and self._lock.acquire(blocking=False):
            try:
                surplus = self._sort_returned(self._idle_limit)
            finally:
                self._lock.release()
            if surplus:
                self._drop(surplus)

    def _sort_returned(self, idle_limit: int) -> list[Block]:
        surplus, now = [], monotonic()
        while self._returned:
            address, size, _ = block = self._returned.popleft()
            self.used_bytes -= size
            if size > idle_limit:
                surplus.append(block)
                continue
            self.idle_bytes += size
            self._idle[address] = size, now
            self._idle_by_size[size].append(block)
        while self._idle:
            size, since = next(iter(self._idle.values()))
            has_room = self.idle_bytes <= idle_limit and len(self._idle) <= _MOST_IDLE_BLOCKS
            if has_room and now - since <= _MOST_IDLE_S:
                break
            surplus.append(self._forget(self._idle_by_size[size].popleft()))
        return surplus

    def _forget(self, block: Block) -> Block:
        del self._idle[block.address]
        self.idle_bytes -= block.size
        return block

    def _drop(self, blocks: list[Block]) -> None:
        while blocks:
            self._release(blocks.pop())


@lru_cache(maxsize=1024)
def block_size(nbytes: int) -> int:
    """Sixteen sizes to a doubling: near sizes share blocks, and at most a sixteenth is wasted."""
    step = max(_SMALLEST_BLOCK, 1 << nbytes.bit_length() >> 5)
    return max(step, -(-nbytes // step) * step)


def host_block(size: int) -> Block:
    """Ordinary memory, on huge pages where it fills one and the system allows them."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else _CACHE_LINE
    try:
        if size < _MAPPED_FROM:
            owner = np.empty(size + alignment, np.uint8)
        else:
            # Unlike malloc's, a mapping's pages go back to the system when it is dropped.
            mapping = mmap.mmap(-1, size + alignment, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            owner = np.frombuffer(mapping, np.uint8)
            if alignment == _HUGE_PAGE:
                with suppress(OSError):
                    mapping.madvise(mmap.MADV_HUGEPAGE)
    except (MemoryError, OSError) as error:
        raise OutOfMemory(f"the host has no {size:,} bytes to spare") from error
    start = owner.ctypes.data
    return Block(start + -start % alignment, size, owner)
