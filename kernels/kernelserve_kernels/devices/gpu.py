"""A GPU of either vendor, over its thin driver."""

import ctypes
import logging
import struct
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from kernelserve_api.errors import DeviceError, OutOfMemory
from kernelserve_kernels.devices import machine
from kernelserve_kernels.devices.base import Bytes, Call, Device, Memory, check_range
from kernelserve_kernels.devices.driver import Driver, DriverError, Handle
from kernelserve_kernels.devices.janitor import Janitor
from kernelserve_kernels.devices.pool import Block, Lease, Pool, memory_of, view
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.jit.cache import KernelCache, Program

GATE = Kernel.of("timing/gate.hip")

_GATE_ARGUMENTS = struct.Struct("Pqq")
# A poll crosses the bus, which takes about a microsecond; a launch from Python takes a few.
_GATE_POLLS, _GATE_POLLS_PER_CALL = 200, 20
# A stream's queue is finite, so a long batch cannot all wait behind the gate.
_MOST_GATED_CALLS = 100
_MAX_ARGUMENT_BYTES = 4096
_STAGE_BYTES = 4 << 20

log = logging.getLogger(__name__)


class _Program:
    def __init__(self, function: Handle) -> None:
        self.function = function


class GpuDevice:
    """Kernels take turns on one stream. Each copy has its own, so that it holds nothing else up.

    Every method waits for its stream, even when it fails. So no memory goes back to a pool while
    the GPU can still touch it, and streams need no ordering between them.
    """

    def __init__(self, driver: Driver, cache_dir: Path | None) -> None:
        self._driver = driver
        self.facts = driver.facts
        self.compiler = driver.compiler
        self.fault: str | None = None
        self._janitor = Janitor()
        self._memory = Pool(
            "device memory",
            partial(self._acquire, driver.allocate),
            lambda block: self._release_later(driver.free, block.address),
            capacity=self.facts.memory_bytes,
            idle_limit=self.facts.memory_bytes // 8,
        )
        self._pinned = Pool(
            "pinned host memory",
            partial(self._acquire, driver.allocate_pinned),
            lambda block: self._release_later(driver.free_pinned, block.address),
            capacity=machine.memory_bytes(),
            idle_limit=machine.idle_host_bytes(),
        )
        self._copy_streams: deque[Handle] = deque()

        self._turn = threading.Lock()  # guards all that follows
        self._is_closed = False
        self._arguments = (ctypes.c_char * _MAX_ARGUMENT_BYTES)()
        self._parameters = ctypes.c_void_p(ctypes.addressof(self._arguments))
        with self._current():
            self._stream = driver.create_stream()
            self._start, self._end = driver.create_event(), driver.create_event()
        self._gate, _ = KernelCache(cache_dir, self.compiler, self.load).program(GATE)
        self._latch = self._pinned.take(8)
        self._opened = ctypes.c_int64.from_address(self._latch.address)

    def load(self, binary: bytes) -> Program:
        try:
            return self._load(binary)
        except OutOfMemory:
            self._memory.empty()
            self._janitor.wait()
            return self._load(binary)

    def allocate(self, nbytes: int) -> Memory:
        return self._memory.take(nbytes)

    def host_buffer(self, nbytes: int) -> Bytes:
        return view(self._pinned.take(nbytes))

    def upload(self, data: Bytes, *, borrow: bool = False) -> Memory:
        memory = self.allocate(data.nbytes)
        if not data.nbytes:
            return memory
        owner = memory_of(data)
        if isinstance(owner, Lease) and owner.pool is self._pinned and data.flags.c_contiguous:
            with self._copy_stream() as stream:
                self._driver.copy_to_device(memory.address, data.ctypes.data, data.nbytes, stream)
        else:
            self._upload_in_stages(memory, data)
        return memory

    def download(self, memory: Memory, offset: int, nbytes: int) -> Bytes:
        check_range(memory, offset, nbytes)
        landing = self._pinned.take(nbytes)
        if nbytes:
            with self._copy_stream() as stream:
                self._driver.copy_to_host(landing.address, memory.address + offset, nbytes, stream)
        return view(landing)

    def run(self, calls: Sequence[Call]) -> float:
        if not (calls := [call for call in calls if call.blocks]):
            return 0.0
        driver = self._driver
        with self._turn, self._current():
            if self._is_closed:
                raise DeviceError(f"{self.facts.name} is closed")
            ticket = self._opened.value ^ 1
            polls = _GATE_POLLS + _GATE_POLLS_PER_CALL * min(len(calls), _MOST_GATED_CALLS)
            gate = _GATE_ARGUMENTS.pack(self._latch.address, ticket, polls)
            try:
                self._launch(Call(self._gate, 1, 1, gate))
                driver.record(self._start, self._stream)
                for call in calls:
                    self._launch(call)
                driver.record(self._end, self._stream)
            finally:
                self._opened.value = ticket
                self._finish(self._stream)
            return driver.elapsed_ms(self._start, self._end)

    def describe(self) -> Mapping[str, Any]:
        return {
            **self._driver.details,
            "memory_used_bytes": self._memory.used_bytes,
            "memory_pooled_bytes": self._memory.idle_bytes,
            "pinned_used_bytes": self._pinned.used_bytes,
            "pinned_pooled_bytes": self._pinned.idle_bytes,
        }

    def close(self) -> None:
        # If a kernel hangs, so would every call that frees something.
        if not self._turn.acquire(timeout=1):
            return
        was_closed, self._is_closed = self._is_closed, True
        self._turn.release()
        if was_closed:
            return
        self._memory.close()
        self._pinned.close()
        self._janitor.close()
        self._release(self._driver.destroy_event, self._start)
        self._release(self._driver.destroy_event, self._end)
        self._release(self._driver.destroy_stream, self._stream)
        with suppress(IndexError):
            while True:
                self._release(self._driver.destroy_stream, self._copy_streams.pop())

    def _load(self, binary: bytes) -> Program:
        with self._current():
            module = self._driver.load(binary)
            try:
                program = _Program(self._driver.function(module, b"kernel"))
            except DriverError:
                self._release(self._driver.unload, module)
                raise
        unload = partial(self._unload, module, binary)
        weakref.finalize(program, self._janitor.submit, unload).atexit = False
        return program

    def _unload(self, module: Handle, binary: bytes) -> None:
        """`binary` is here to be kept alive: HIP may read it for as long as it is loaded."""
        self._release(self._driver.unload, module)

    def _launch(self, call: Call) -> None:
        self._arguments.raw = call.arguments
        function, parameters = cast(_Program, call.program).function, self._parameters
        self._driver.launch(
            function, call.blocks, call.threads, self._stream, ctypes.addressof(parameters)
        )

    def _upload_in_stages(self, memory: Memory, data: Bytes) -> None:
        """Through two pinned buffers: the host fills one while the GPU drains the other."""
        starts = range(0, data.nbytes, _STAGE_BYTES)
        stages = [self._pinned.take(min(data.nbytes, _STAGE_BYTES)) for _ in starts[:2]]
        with self._copy_stream() as stream:
            for number, start in enumerate(starts):
                stage, part = stages[number % 2], data[start : start + _STAGE_BYTES]
                view(stage)[: part.size] = part
                if number:
                    self._finish(stream)
                self._driver.copy_to_device(
                    memory.address + start, stage.address, part.size, stream
                )

    @contextmanager
    def _copy_stream(self) -> Iterator[Handle]:
        with self._current():
            try:
                stream = self._copy_streams.pop()
            except IndexError:
                stream = self._driver.create_stream()
            try:
                yield stream
            finally:
                self._finish(stream)
                self._copy_streams.append(stream)

    def _finish(self, stream: Handle) -> None:
        try:
            self._driver.synchronize(stream)
        except DriverError as error:
            error.is_fatal = True  # There is no telling what has run, or what still will.
            raise

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Makes this the thread's GPU, and turns the driver's errors into ours."""
        if self.fault:
            raise DeviceError(f"{self.facts.name} needs a restart: {self.fault}")
        try:
            self._driver.activate()
            yield
        except DriverError as error:
            if error.is_fatal:
                self.fault = self.fault or str(error)
                log.error("%s can no longer be used: %s", self.facts.name, error)
            elif error.is_out_of_memory:
                raise OutOfMemory(f"{self.facts.name} is out of memory: {error}") from None
            raise DeviceError(f"{self.facts.name}: {error}") from None

    def _acquire(self, allocate: Callable[[int], int], size: int) -> Block:
        self._janitor.wait()  # It may be about to free the room for this.
        with self._current():
            return Block(allocate(size), size)

    def _release_later(self, release: Callable[[Any], None], resource: Any) -> None:
        self._janitor.submit(partial(self._release, release, resource))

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
