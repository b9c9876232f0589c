"""A GPU in software, which is stricter than a real driver about how it is called.

Work waits in its stream until someone synchronizes, copies need pinned memory and valid ranges,
and each thread must choose its device. A module must be a real binary for the right architecture.
The interpreter runs it, if it knows that architecture, and otherwise the simulator runs its source.

An AMD GPU fails as it does under ROCm 7: every later call gives the same error, or the process
aborts if it may dump core. Its streams share `GPU_MAX_HW_QUEUES` hardware queues.

`STAND_IN_FAULT` may name a file. While it holds `no_memory`, `failed_launch`, `failed_capture`,
`poisoned` or `hang`, that is what happens. With `lost`, the hardware fails between two calls.

`STAND_IN_TRACE` may name a file, which gets a line for each launch: its kernel's source file.
"""

import ctypes
import itertools
import os
import resource
import struct
import sys
import threading
import traceback
from collections import ChainMap, deque
from ctypes import c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from kernelserve_api.errors import DeviceError, OutOfMemory
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.jit.compilers import code_object
from tests.system.hip import interpreter
from tests.system.hip.executors import SHARED_PAGE, Interpreted, Simulated

INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE, INVALID_CONTEXT = 1, 2, 101, 201
NO_BINARY, INVALID_HANDLE, NOT_FOUND, NOT_READY = 209, 400, 500, 600
ILLEGAL_ADDRESS, OUT_OF_RESOURCES, UNKNOWN = 700, 701, 999
DISABLE_TIMING, DISABLE_SYSTEM_FENCE = 0x2, 0x20000000
RELAXED = 2

STUCK = "stand-in: this kernel will never end"

_ELF_HEADER_BYTES = 64
_PINNED_ALIGNMENT = 256
_SHM_REMAP, _IPC_RMID = 0o40000, 0

_libc = ctypes.CDLL(None)
_libc.shmat.restype = c_void_p


class Failure(Exception):
    def __init__(self, status, why=""):
        super().__init__(why)
        self.status = status


class Module(NamedTuple):
    binary: bytes
    kernel: Kernel | None


class Function(NamedTuple):
    module: int
    kernel: Kernel | None
    program: object
    parameters: list[tuple[int, int]]
    max_threads: int


class Stream:
    """A hardware queue. Its work is done by whichever thread needs it to be."""

    def __init__(self):
        self._queue, self._running = deque(), threading.Lock()
        self.add = self._queue.append

    def run(self, until=lambda: False):
        # Whoever runs the stream now may pass `until`, and then wait for the caller's stream.
        while not until():
            if self._running.acquire(timeout=0.001):
                try:
                    if until() or not self._queue:
                        return
                    self._queue.popleft()()
                finally:
                    self._running.release()


class Record:
    """One recording of an event. A later one does not change what a stream waits for."""

    def __init__(self, stream):
        self.stream, self.time_ms = stream, None


class Event:
    def __init__(self, flags):
        self.record = Record(None)
        self.is_timed, self.has_fence = not flags & DISABLE_TIMING, not flags & DISABLE_SYSTEM_FENCE


def injected():
    path = Path(os.environ.get("STAND_IN_FAULT", os.devnull))
    return path.read_text().strip() if path.exists() else ""


class PretendGpu:
    name = "stand-in GPU"
    compute_units = 4
    cache_bytes = 1 << 20

    def __init__(self, architecture, wave_size):
        self.architecture, self.wave_size = architecture, wave_size
        self.memory_bytes = int(os.environ.get("STAND_IN_MEMORY", 8 << 30))
        cache_dir = os.environ.get("KERNELSERVE_TEST_CACHE")
        self._target = architecture.partition(":")[0]
        if self._target in interpreter.ARCHITECTURES:
            self._executor = Interpreted(self._target, cache_dir)
        else:
            self._executor = Simulated(wave_size, cache_dir)
        self._thread = threading.local()
        self._device, self._pinned = {}, {}  # address -> (addresses, memory)
        self._registered, self._segments, self._captures = {}, {}, {}
        self._copyable = ChainMap(self._pinned, self._registered)
        self._objects, self._handles = {}, itertools.count(0x1000, 0x10)
        self._is_amd = architecture.startswith("gfx")
        queues = int(os.environ.get("GPU_MAX_HW_QUEUES", 4)) if self._is_amd else 8
        self.streams_by_queue = {Stream(): 0 for _ in range(queues)}
        self.create_stream(0)  # The runtime's own.
        self._sticky_status = 0
        self._clock_ms = 0.0
        self.waits = self.cache_flushes = 0

    def fail(self, status, why=""):
        """From now on, the GPU is of no use."""
        if self._is_amd and resource.getrlimit(resource.RLIMIT_CORE)[0]:
            print(f"stand-in: aborting for a core dump: {why}", file=sys.stderr, flush=True)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
        self._sticky_status = status
        raise Failure(status, why)

    def activate(self, number):
        if number != 0:
            raise Failure(INVALID_DEVICE)
        if self._is_amd:
            self._require_health()
        self._thread.is_active = True

    def require_context(self):
        if not getattr(self._thread, "is_active", False):
            raise Failure(INVALID_CONTEXT, "this thread has no current device")
        self._require_health()

    def allocate(self, nbytes):
        used = sum(len(span) for span, _ in list(self._device.values()))
        if injected() == "no_memory" or used + nbytes > self.memory_bytes:
            raise Failure(OUT_OF_MEMORY)
        memory = self._allocate(nbytes)
        self._device[memory.address] = (range(memory.address, memory.address + nbytes), memory)
        return memory.address

    def allocate_pinned(self, nbytes):
        memory = self._allocate(nbytes + _PINNED_ALIGNMENT)
        address = memory.address + -memory.address % _PINNED_ALIGNMENT
        self._pinned[address] = (range(address, address + nbytes), memory)
        return address

    def free(self, address):
        self._segments.pop(address, None)
        if not self._device.pop(address, None):
            raise Failure(INVALID_VALUE, "not device memory")

    def free_pinned(self, address):
        if not self._pinned.pop(address, None):
            raise Failure(INVALID_VALUE, "not pinned memory")

    def register(self, address, nbytes):
        """Kernels cannot reach it, as on an AMD GPU they may not at this address."""
        if address in self._registered:
            raise Failure(INVALID_VALUE, "memory was unmapped while it was registered")
        self._registered[address] = (range(address, address + nbytes), None)

    def unregister(self, address):
        if not self._registered.pop(address, None):
            raise Failure(INVALID_VALUE, "not registered memory")

    def copy_to_device(self, to, source, nbytes, stream):
        self._copy(to, self._device, source, self._copyable, nbytes, stream)

    def copy_to_host(self, to, source, nbytes, stream):
        self._copy(to, self._copyable, source, self._device, nbytes, stream)

    def create_stream(self, flags):
        queue = min(self.streams_by_queue, key=self.streams_by_queue.get)
        self.streams_by_queue[queue] += 1
        return self._add(queue)

    def create_event(self, flags):
        if flags & ~(DISABLE_TIMING | (DISABLE_SYSTEM_FENCE if self._is_amd else 0)):
            raise Failure(INVALID_VALUE, f"event flags {flags:#x}")
        return self._add(Event(flags))

    def destroy(self, handle):
        if isinstance(thing := self._get(handle, object), Stream):
            self.streams_by_queue[thing] -= 1
        del self._objects[handle]
        for other, function in list(self._objects.items()) if isinstance(thing, Module) else ():
            if isinstance(function, Function) and function.module == handle:
                del self._objects[other]

    def synchronize(self, stream):
        self.waits += 1
        self._get(stream, Stream).run()

    def record(self, event, stream):
        event = self._get(event, Event)
        self.cache_flushes += self._is_amd and event.has_fence
        record = event.record = Record(self._get(stream, Stream))
        record.stream.add(lambda: setattr(record, "time_ms", self._clock_ms))

    def wait_for(self, stream, event):
        event = self._get(event, Event)
        if not event.has_fence:
            raise Failure(INVALID_VALUE, "waiting for an event that publishes no writes")
        if (record := event.record).stream is None:
            raise Failure(INVALID_VALUE, "waiting for an event that was never recorded")
        self._get(stream, Stream).add(lambda: record.stream.run(lambda: record.time_ms is not None))

    def elapsed_ms(self, start, end):
        events = [self._get(event, Event) for event in (start, end)]
        if not all(event.is_timed for event in events):
            raise Failure(INVALID_HANDLE, "an event that takes no time stamp")
        start, end = (event.record.time_ms for event in events)
        if None in (start, end):
            raise Failure(NOT_READY)
        return end - start

    def export(self, address):
        """The pages are swapped for a System V segment, which a confined worker can attach."""
        span, _ = self._device.get(address) or (None, None)
        if span is None or len(span) % SHARED_PAGE:
            raise Failure(INVALID_VALUE, "a handle would open more than this allocation")
        if address not in self._segments:
            contents = ctypes.string_at(address, len(span))
            segment = self._segments[address] = _libc.shmget(0, c_size_t(len(span)), 0o600)
            assert _libc.shmat(segment, c_void_p(address), _SHM_REMAP) == address
            _libc.shmctl(segment, _IPC_RMID, None)
            ctypes.memmove(address, contents, len(span))
        return self._segments[address], len(span)

    def attach(self, segment, nbytes):
        address = _libc.shmat(segment, None, 0)
        self._device[address] = (range(address, address + nbytes), None)
        return address

    def detach(self, address):
        self.free(address)
        _libc.shmdt(c_void_p(address))

    def load(self, image):
        binary = _elf_at(image)
        for facts in code_object.read_all(binary).values() if self._is_amd else ():
            built_for = (facts.architecture, facts.wave_size)
            if built_for != (self._target, self.wave_size):
                raise Failure(NO_BINARY, f"built for {built_for}")
        return self._add(Module(binary, _kernel_being_loaded()))

    def function(self, module, name):
        binary, kernel = self._get(module, Module)
        name, argument_bytes, max_threads = name.decode(), None, 1024
        kernels = code_object.read_all(binary) if self._is_amd else {"kernel": None}
        if name not in kernels:
            raise Failure(NOT_FOUND)
        if facts := kernels[name]:
            argument_bytes, max_threads = facts.argument_bytes, facts.max_threads
        try:
            loaded = self._executor.load(binary, kernel, argument_bytes, name)
        except DeviceError as error:
            raise Failure(NO_BINARY, str(error)) from None
        return self._add(Function(module, kernel, *loaded, max_threads))

    def launch(self, handle, *details):
        blocks, y, z, threads, *other_dimensions, shared, stream, parameters, extra = details
        function = self._get(handle, Function)
        if injected() == "failed_launch" or threads > function.max_threads:
            raise Failure(OUT_OF_RESOURCES)
        if not blocks or {y, z, *other_dimensions} != {1} or shared or extra:
            raise Failure(INVALID_VALUE, "not a launch that the stand-in can run")
        arguments = b""
        for at, (offset, nbytes) in enumerate(function.parameters):
            address = c_void_p.from_address(parameters + 8 * at).value
            arguments = arguments.ljust(offset, b"\0") + ctypes.string_at(address, nbytes)
        add = self._captures[stream].append if stream in self._captures else None
        (add or self._get(stream, Stream).add)(
            lambda: self._run(handle, blocks, threads, arguments)
        )

    def begin_capture(self, stream, mode):
        if injected() == "failed_capture":
            raise Failure(INVALID_VALUE)
        if mode != RELAXED:
            raise Failure(INVALID_VALUE, "another thread's allocation would spoil this capture")
        self._captures[stream] = []

    def end_capture(self, stream, graph):
        c_void_p.from_address(graph).value = self._add(self._captures.pop(stream))

    def instantiate(self, graph, flags):
        return self._add(tuple(self._get(graph, list)))

    def launch_graph(self, graph, stream):
        self._get(stream, Stream).add(lambda: [run() for run in self._get(graph, tuple)])

    def _run(self, handle, *launch):
        function = self._get(handle, Function)
        if function.kernel and (trace := os.environ.get("STAND_IN_TRACE")):
            with open(trace, "a") as file:
                print(function.kernel.path, file=file)
        if injected() == "hang":
            sys.stderr.write(f"{STUCK}\n")
            threading.Event().wait()
        try:
            if injected() == "poisoned":
                raise DeviceError("an injected fault")
            allocations = [span for span, _ in (self._device | self._pinned).values()]
            self._clock_ms += self._executor.run(function.program, *launch, allocations)
        except DeviceError as error:
            self.fail(ILLEGAL_ADDRESS, str(error))

    def _require_health(self):
        if self._sticky_status:
            raise Failure(self._sticky_status)
        if injected() == "lost":
            self.fail(UNKNOWN)

    def _allocate(self, nbytes):
        try:
            return self._executor.allocate(nbytes)
        except OutOfMemory:
            raise Failure(OUT_OF_MEMORY) from None

    def _copy(self, to, to_blocks, source, source_blocks, nbytes, stream):
        def check():
            for address, blocks in ((to, to_blocks), (source, source_blocks)):
                spans = [span for span, _ in list(blocks.values())]
                if not any(span.start <= address <= span.stop - nbytes for span in spans):
                    raise Failure(INVALID_VALUE, "a copy's range is not memory of the right kind")

        check()
        self._get(stream, Stream).add(lambda: (check(), ctypes.memmove(to, source, nbytes)))

    def _add(self, thing):
        self._objects[handle := next(self._handles)] = thing
        return handle

    def _get(self, handle, kind):
        if handle not in self._objects or not isinstance(self._objects[handle], kind):
            raise Failure(INVALID_HANDLE)
        return self._objects[handle]


def _kernel_being_loaded():
    """A binary holds neither its source nor its name. A cache further up this stack knows them."""
    for frame, _ in traceback.walk_stack(None):
        if isinstance(kernel := frame.f_locals.get("kernel"), Kernel):
            return kernel
    return None


def _elf_at(address):
    """An ELF image has no stated length. These end with one of their two tables."""
    header = ctypes.string_at(address, _ELF_HEADER_BYTES)
    if not header.startswith(b"\x7fELF"):
        raise Failure(NO_BINARY, "not an ELF image")
    segments, sections, *sizes = struct.unpack_from("<QQ6x4H", header, 32)
    end = max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
    return ctypes.string_at(address, end)
