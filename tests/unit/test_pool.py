import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kernelserve_api.errors import OutOfMemory
from kernelserve_kernels.devices.pool import Pool, host_block, memory_of, view

KIB = 1024


class Allocator:
    """Real memory, of which it has only so much."""

    def __init__(self, room=1 << 30):
        self.room, self.live, self.attempts = room, {}, 0

    def acquire(self, size):
        self.attempts += 1
        # Not `copy`, which can start the collector half-way, and so `release`.
        if sum(list(self.live.values())) + size > self.room:
            raise OutOfMemory("no room")
        block = host_block(size)
        self.live[block.address] = size
        return block

    def release(self, block):
        del self.live[block.address]

    def pool(self, capacity=1 << 30, idle_limit=1 << 20):
        return Pool("memory", self.acquire, self.release, capacity=capacity, idle_limit=idle_limit)


@pytest.mark.parametrize(
    "derive",
    [
        lambda array: array,
        lambda array: array[8:24].view(np.float32).reshape(2, 2).T,
        lambda array: memoryview(array)[5:],
        lambda array: np.frombuffer(memoryview(array).toreadonly()[8:], np.uint8)[::2],
    ],
)
def test_a_buffer_is_reused_only_when_no_view_of_it_is_left(derive):
    pool = Allocator().pool()
    array = view(pool.take(1000))
    address, derived = array.ctypes.data, derive(array)
    del array
    gc.collect()
    other = pool.take(1000)
    assert other.address != address
    assert memory_of(derived).address == address
    del derived
    assert pool.take(1000).address == address


@pytest.mark.parametrize("nbytes", [0, 1, 257, 100_000, 200_000, (2 << 20) + 1, 5_000_000])
def test_blocks_are_aligned_whole_and_not_much_too_large(nbytes):
    pool = Allocator().pool()
    array = view(lease := pool.take(nbytes))
    array[:] = 1
    assert array.sum() == nbytes
    assert lease.address % (2 << 20 if nbytes > 2 << 20 else 64) == 0
    assert nbytes <= pool.used_bytes <= nbytes + max(256, nbytes // 16)


def test_what_only_a_burst_needed_goes_after_a_minute(monkeypatch):
    clock = [0]
    monkeypatch.setattr("kernelserve_kernels.devices.pool.monotonic", lambda: clock[0])
    allocator = Allocator()
    pool = allocator.pool()
    burst = [pool.take(size) for size in (KIB, KIB, KIB, 8 * KIB)]
    del burst
    for clock[0], kept in ((30, 11 * KIB), (60, 11 * KIB), (61, KIB), (1000, KIB)):
        pool.take(KIB)
        assert pool.idle_bytes == sum(allocator.live.values()) == kept
    assert allocator.attempts == 4


def test_idle_memory_is_bounded_and_the_oldest_goes_first():
    allocator = Allocator()
    pool = allocator.pool(idle_limit=100 * KIB)
    for size in (32, 40, 48, 200):
        pool.take(size * KIB)
    assert sorted(allocator.live.values()) == [40 * KIB, 48 * KIB]
    assert (pool.used_bytes, pool.idle_bytes) == (0, 88 * KIB)


@pytest.mark.parametrize("limit", ["room", "capacity"])
def test_when_memory_runs_out_the_pool_is_emptied_and_it_tries_again(limit):
    allocator = Allocator(100 * KIB) if limit == "room" else Allocator()
    pool = allocator.pool(100 * KIB) if limit == "capacity" else allocator.pool()
    pool.take(64 * KIB)
    held = pool.take(80 * KIB)
    assert list(allocator.live) == [held.address]
    before = allocator.attempts
    with pytest.raises(OutOfMemory, match="cannot allocate 32,768 bytes, with 81,920 of"):
        pool.take(32 * KIB)
    assert allocator.attempts - before <= 2
    assert pool.take(16 * KIB).nbytes == 16 * KIB


def test_closing_releases_idle_blocks_now_and_loans_when_they_return():
    allocator = Allocator()
    pool = allocator.pool()
    held = pool.take(KIB)
    pool.take(KIB)
    pool.close()
    assert list(allocator.live) == [held.address]
    del held
    assert not allocator.live


def test_threads_and_the_collector_never_share_or_lose_a_block():
    allocator = Allocator()
    pool = allocator.pool(idle_limit=16 * KIB)

    def churn(mark):
        choose, held = random.Random(mark), []
        for _ in range(1500):
            cycle = [view(pool.take(choose.randrange(4 * KIB)))]
            cycle.append(cycle)  # Only the collector frees this, perhaps inside the pool's lock.
            cycle[0][:] = mark
            held.append(cycle)
            if len(held) > 5:
                assert (held.pop(choose.randrange(5))[0] == mark).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    gc.collect()
    assert pool.used_bytes == 0
    assert sum(allocator.live.values()) == pool.idle_bytes <= 16 * KIB


def test_memory_that_is_being_acquired_counts_against_the_capacity():
    others = [60 * KIB]

    def acquire(size):  # Pinning is slow, and another thread asks meanwhile.
        if others:
            with pytest.raises(OutOfMemory):
                pool.take(others.pop())
        return host_block(size)

    pool = Pool("memory", acquire, capacity=100 * KIB, idle_limit=0)
    held = pool.take(60 * KIB)
    assert pool.used_bytes == held.nbytes
