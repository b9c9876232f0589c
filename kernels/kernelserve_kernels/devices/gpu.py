"""A GPU of either vendor, over its thin driver."""

import logging
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from kernelserve_api.errors import DeviceError, OutOfMemory
from kernelserve_kernels.devices import machine
from kernelserve_kernels.devices.base import (
    Bytes,
    Completion,
    Device,
    Dispatch,
    Memory,
    Recording,
    Shared,
    Submission,
    Ticket,
)
from kernelserve_kernels.devices.deferred import DeferredFrees
from kernelserve_kernels.devices.driver import Driver, DriverError, Handle
from kernelserve_kernels.devices.lane import GATE, GpuProgram, Lane, Registered
from kernelserve_kernels.devices.pool import Block, Pool, block_size, view
from kernelserve_kernels.ir.descriptor import ceil_div
from kernelserve_kernels.jit.cache import KernelCache, Program

# Drivers pack smaller allocations together, and a handle to one would open its neighbours too.
_PAGE_BYTES = 2 << 20

log = logging.getLogger(__name__)


class _IdleLanes(list[Lane]):
    """The latest is taken first, since it need not wait for itself. A `LifoQueue` is far slower."""

    def __init__(self) -> None:
        self._tokens: SimpleQueue[None] = SimpleQueue()

    def put(self, lane: Lane) -> None:
        self.append(lane)
        self._tokens.put(None)

    def get(self) -> Lane:
        self._tokens.get()
        return self.pop()


class GpuDevice:
    """Each submission has a lane to itself, so its copies move while another's kernels run.

    Kernels run in the order of submission. A lane is drained after an error too, so no memory goes
    back to a pool while the GPU can still touch it. After a fatal one, no memory is used again.
    """

    # One uploads, one computes and one downloads. With HIP's own stream they fill its four hardware
    # queues. A further lane would share a queue, where a copy can wait behind a kernel.
    lanes = 3

    def __init__(self, driver: Driver, cache_dir: Path | None) -> None:
        self._driver = driver
        self.facts = driver.facts
        self.compiler = driver.compiler
        self.slice_effort = self.facts.compute_units * (256 << 20)
        self.fault: str | None = None
        self._frees = DeferredFrees()
        pool = partial(
            Pool,
            "device memory",
            partial(self._acquire, driver.allocate),
            lambda block: self._release_later(driver.free, block.address),
            capacity=self.facts.memory_bytes,
        )
        self._memory = pool(idle_limit=self.facts.memory_bytes // 8)
        # What another process has mapped never holds anything else.
        self._shareable = pool(idle_limit=self.facts.memory_bytes // 128)
        self._pinned = Pool(
            "pinned host memory",
            partial(self._acquire, driver.allocate_pinned),
            lambda block: self._release_later(driver.free_pinned, block.address),
            capacity=machine.memory_bytes(),
            idle_limit=machine.idle_host_bytes(),
        )
        gate, _ = KernelCache(cache_dir, self.compiler, self.load).program(GATE)

        self._is_closed = False
        self._launching = threading.Lock()
        self._last_launcher: Lane | None = None
        self._idle_lanes = _IdleLanes()
        with self._current():
            for _ in range(self.lanes):
                self._idle_lanes.put(Lane(driver, self._pinned, gate))

    def load(self, binary: bytes) -> Program:
        try:
            return self._load(binary)
        except OutOfMemory:
            self._memory.empty()
            self._frees.wait()
            return self._load(binary)

    def allocate(self, nbytes: int) -> Memory:
        return self._memory.take(nbytes)

    def share(self, nbytes: int) -> Shared:
        nbytes = block_size(ceil_div(nbytes, _PAGE_BYTES) * _PAGE_BYTES)
        try:
            memory = self._shareable.take(nbytes)
        except OutOfMemory:
            self._memory.empty()
            memory = self._shareable.take(nbytes)
        with self._current():
            return Shared(memory, self._driver.export(memory.address))

    def host_buffer(self, nbytes: int) -> Bytes:
        return view(self._pinned.take(nbytes))

    def register(self, pages: Bytes) -> Bytes:
        memory = Registered(pages.ctypes.data, pages.nbytes, pages)
        with self._current():
            self._driver.register(memory.address, memory.nbytes)
        self._release_with(memory, self._driver.unregister, memory.address, pages)
        return view(memory)

    def record(self, step: Sequence[Dispatch]) -> Sequence[Dispatch]:
        recording, lane = Recording(step), self._idle_lanes.get()
        try:
            with self._current():
                recording.handle = lane.capture(step)
        except (DeviceError, OutOfMemory) as error:
            log.warning("a prepared batch will run without a graph: %s", error)
            return step
        finally:
            self._idle_lanes.put(lane)
        self._release_with(recording, self._driver.destroy_graph, recording.handle, step)
        return recording

    def limit_idle_host_memory(self, nbytes: int) -> None:
        self._pinned.limit_idle(nbytes)

    def borrow(self, data: Bytes) -> None:
        return None

    def submit(self, submission: Submission) -> Ticket:
        submission.check()
        if self._is_closed:
            raise DeviceError(f"{self.facts.name} is closed")
        # Pinning new memory can wait for running kernels, so it is done before any is queued.
        uploads, steps, downloads, given = submission
        landings = [
            given[at] if at in given else self._pinned.take(memory.nbytes)
            for at, memory in enumerate(downloads)
        ]
        self._activate()
        lane = self._idle_lanes.get()
        try:
            for memory, data in uploads:
                if data.nbytes:
                    lane.upload(memory, data)
            if any(steps):
                with self._launching:
                    lane.launch(steps, self._last_launcher)
                    self._last_launcher = lane
            arrays = list(map(lane.download, downloads, landings))
        except BaseException as error:
            self._complete(lane, Submission(), [])
            if isinstance(error, DriverError):
                raise self._explained(error) from None
            raise
        return Ticket(partial(self._complete, lane, submission, arrays))

    def describe(self) -> Mapping[str, Any]:
        return {
            **self._driver.details,
            "memory_used_bytes": self._memory.used_bytes + self._shareable.used_bytes,
            "memory_pooled_bytes": self._memory.idle_bytes + self._shareable.idle_bytes,
            "pinned_used_bytes": self._pinned.used_bytes,
            "pinned_pooled_bytes": self._pinned.idle_bytes,
        }

    def close(self) -> None:
        # If a kernel hangs, so would every call that frees something.
        if self._is_closed or len(self._idle_lanes) < self.lanes:
            return
        self._is_closed = True
        for lane in self._idle_lanes:
            self._release(Lane.close, lane)
        self._memory.close()
        self._shareable.close()
        self._pinned.close()
        self._frees.close()

    def _complete(self, lane: Lane, submission: Submission, landings: list[Bytes]) -> Completion:
        try:
            self._activate()
            lane.drain()
            step_ms = lane.step_ms() if any(submission.steps) else [0.0] * len(submission.steps)
            return Completion(step_ms, landings)
        except DriverError as error:
            raise self._explained(error) from None
        finally:
            self._idle_lanes.put(lane)

    def _load(self, binary: bytes) -> Program:
        with self._current():
            module = self._driver.load(binary)
            try:
                program = GpuProgram(self._driver.function(module, b"kernel"))
            except DriverError:
                self._release(self._driver.unload, module)
                raise
        # HIP may read the binary for as long as it is loaded.
        self._release_with(program, self._driver.unload, module, binary)
        return program

    def _release_with(
        self, owner: object, release: Callable[[Any], None], resource: Handle, needs: object
    ) -> None:
        """Release a resource once its owner has gone. What it `needs` lives until after that."""
        free = partial(lambda _: self._release(release, resource), needs)
        weakref.finalize(owner, self._frees.submit, free).atexit = False

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._activate()
        try:
            yield
        except DriverError as error:
            raise self._explained(error) from None

    def _activate(self) -> None:
        """Make this the thread's GPU."""
        if self.fault:
            raise DeviceError(f"{self.facts.name} needs a restart: {self.fault}")
        try:
            self._driver.activate()
        except DriverError as error:
            error.is_fatal = True
            raise self._explained(error) from None

    def _explained(self, error: DriverError) -> DeviceError | OutOfMemory:
        """Our error for the driver's. A fatal one is noted."""
        if error.is_fatal or self._is_stuck():
            self.fault = self.fault or str(error)
            log.error("%s can no longer be used: %s", self.facts.name, error)
        elif error.is_out_of_memory:
            return OutOfMemory(f"{self.facts.name} is out of memory: {error}")
        return DeviceError(f"{self.facts.name}: {error}")

    def _is_stuck(self) -> bool:
        """After a fault, ROCm 7 fails every call, at times with a status that looks harmless."""
        try:
            self._driver.activate()
        except DriverError:
            return True
        return False

    def _acquire(self, allocate: Callable[[int], int], size: int) -> Block:
        self._frees.wait()  # It may be about to free the room for this.
        with self._current():
            return Block(allocate(size), size)

    def _release_later(self, release: Callable[[Any], None], resource: Any) -> None:
        self._frees.submit(partial(self._release, release, resource))

    def _release(self, release: Callable[[Any], None], resource: Any) -> None:
        """This has no caller to tell of a failure."""
        if self.fault or sys.is_finalizing():
            return
        try:
            with self._current():
                release(resource)
        except (DeviceError, OutOfMemory) as error:
            log.warning("%s", error)


def open_gpu(open_driver: Callable[[int], Driver], number: int, cache_dir: Path | None) -> Device:
    try:
        driver = open_driver(number)
    except DriverError as error:
        raise DeviceError(str(error)) from error
    return GpuDevice(driver, cache_dir)
