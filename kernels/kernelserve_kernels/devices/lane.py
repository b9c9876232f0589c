"""A GPU stream that carries one submission at a time: its copies, kernels and timing events."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from kernelserve_kernels.devices.base import Bytes, Dispatch, Memory, Recording, Span
from kernelserve_kernels.devices.driver import Driver, DriverError, Handle, Invocation
from kernelserve_kernels.devices.pool import Lease, Pool, memory_of, view
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.jit.cache import Program

GATE = Kernel.of("timing/gate.hip")
"""It holds kernels back until all are queued, so that their times leave out Python's pace."""

_GATE_ARGUMENTS = struct.Struct("Pqq")
_GATE_POLLS = 1000  # of about a microsecond each, which is ample for queueing a group
_GATED_LAUNCHES = 16  # the GPU runs one such group while the host queues the next
_MAX_ARGUMENT_BYTES = 4096
_STAGE_BYTES = 4 << 20
_TRAY_BYTES = 64 << 10


class GpuProgram:
    def __init__(self, function: Handle) -> None:
        self.function = function


class Registered(Span):
    """Host memory that is not the driver's own, but that it has pinned."""


class Lane:
    """For one thread at a time, on which the GPU must be current. Failures are `DriverError`."""

    def __init__(self, driver: Driver, pinned: Pool, gate: Program) -> None:
        self._driver, self._pinned, self._gate = driver, pinned, gate
        self._arguments = (ctypes.c_char * _MAX_ARGUMENT_BYTES)()
        self._pointer = ctypes.c_void_p(ctypes.addressof(self._arguments))
        self._parameters = ctypes.addressof(self._pointer)
        self._latch = pinned.take(8)
        self._opened_gates = ctypes.c_int64.from_address(self._latch.address)
        self._opened_gates.value = self._gates = 0
        # Small uploads pass through here, which is quicker than asking where they lie.
        self._tray = pinned.take(_TRAY_BYTES)
        self._tray_bytes, self._tray_used = view(self._tray), 0
        self._stages: list[Lease] = []
        self._staged_bytes = 0
        self._events: list[Handle] = []
        self._recorded = 0
        self._spans: list[tuple[Handle, Handle] | None] = []
        self._stream = driver.create_stream()
        self._kernels_done = driver.create_ordering_event()

    def upload(self, memory: Memory, data: Bytes) -> None:
        if (end := (start := self._tray_used) + data.nbytes) <= _TRAY_BYTES:
            self._tray_bytes[start:end], self._tray_used = data, end
            source = self._tray.address + start
            self._driver.copy_to_device(memory.address, source, data.nbytes, self._stream)
            return
        owner = memory_of(data)
        is_pooled = isinstance(owner, Lease) and owner.pool is self._pinned
        if (is_pooled or isinstance(owner, Registered)) and data.flags.c_contiguous:
            self._driver.copy_to_device(memory.address, data.ctypes.data, data.nbytes, self._stream)
            return
        # Other memory goes through pinned stages. The host fills one while the GPU drains another.
        for start in range(0, data.nbytes, _STAGE_BYTES):
            part = data[start : start + _STAGE_BYTES]
            stage = self._pinned.take(part.size)
            view(stage)[:] = part
            if self._staged_bytes >= _STAGE_BYTES:
                self.drain()
            self._stages.append(stage)
            self._staged_bytes += part.size
            self._driver.copy_to_device(
                memory.address + start, stage.address, part.size, self._stream
            )

    def launch(
        self, steps: Sequence[Sequence[Dispatch | Invocation]], after: "Lane | None"
    ) -> None:
        """Queue the steps, to start once the kernels queued on the lane `after` have run."""
        if after and after is not self:
            self._driver.wait_for(after._kernels_done, self._stream)
        self._recorded, self._spans = 0, []
        start, room = self._start_group(), _GATED_LAUNCHES
        try:
            for step in steps:
                if room <= 0:
                    start, room = self._start_group(), _GATED_LAUNCHES
                room -= (launches := self._launch_step(step, self._stream))
                self._spans.append((start, start := self._record()) if launches else None)
        finally:
            self._opened_gates.value = self._gates
        self._driver.record(self._kernels_done, self._stream)

    def capture(self, step: Sequence[Dispatch]) -> Handle:
        """The step as a graph. Nothing runs."""
        # Other lanes wait for this one's events, which HIP refuses while their stream captures.
        stream = self._driver.create_stream()
        try:
            self._driver.begin_capture(stream)
            self._launch_step(step, stream)
            return self._driver.end_capture(stream)
        finally:
            self._driver.destroy_stream(stream)

    def download(self, memory: Memory, landing: Bytes | Lease) -> Bytes:
        """Gives the array that the bytes will arrive in."""
        address = landing.address if isinstance(landing, Lease) else landing.ctypes.data
        if memory.nbytes:
            self._driver.copy_to_host(address, memory.address, memory.nbytes, self._stream)
        return view(landing) if isinstance(landing, Lease) else landing

    def drain(self) -> None:
        """Wait for all that has been queued."""
        try:
            self._driver.synchronize(self._stream)
        except DriverError as error:
            error.is_fatal = True  # There is no telling what has run, or what still will.
            raise
        self._stages, self._staged_bytes, self._tray_used = [], 0, 0

    def step_ms(self) -> list[float]:
        """The times of the steps that were launched last. Call `drain` first."""
        return [self._driver.elapsed_ms(*span) if span else 0.0 for span in self._spans]

    def close(self) -> None:
        for event in (*self._events, self._kernels_done):
            self._driver.destroy_event(event)
        self._driver.destroy_stream(self._stream)

    def _start_group(self) -> Handle:
        """Open the last gate and queue a new one. Gives the event behind it."""
        self._opened_gates.value = self._gates
        self._gates += 1
        arguments = _GATE_ARGUMENTS.pack(self._latch.address, self._gates, _GATE_POLLS)
        self._launch(self._gate, 1, 1, arguments, self._stream)
        return self._record()

    def _launch_step(self, step: Sequence[Dispatch | Invocation], stream: Handle) -> int:
        """Gives the number of launches."""
        if isinstance(step, Recording):
            self._driver.launch_graph(step.handle, stream)
            return 1
        launches = 0
        for each in step:
            if isinstance(each, Invocation):
                self._driver.launch(each, stream)
            elif each.blocks:
                self._launch(*each, stream)
            else:
                continue
            launches += 1
        return launches

    def _launch(
        self, program: Any, blocks: int, threads: int, words: bytes, stream: Handle
    ) -> None:
        self._arguments.raw = words
        sizes = (blocks, 1, 1), (threads, 1, 1)
        self._driver.launch(Invocation(program.function, *sizes, 0, self._parameters), stream)

    def _record(self) -> Handle:
        if self._recorded == len(self._events):
            self._events.append(self._driver.create_timing_event())
        event = self._events[self._recorded]
        self._recorded += 1
        self._driver.record(event, self._stream)
        return event
