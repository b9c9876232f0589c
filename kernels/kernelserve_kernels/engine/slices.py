"""Long work goes to the device in slices, so that others can have the device in between.

A slice is some whole launches, or some of a launch's blocks. Blocks do not know when they run, so
slicing changes no bit. The first slice of a launch is sized by a guess, and the rest by the clock.
"""

import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from kernelserve_kernels.devices.base import Completion, Device, Dispatch, Span, Submission
from kernelserve_kernels.engine.routines import Routine

SLICE_MS = 100
UPLOAD_BYTES = 128 << 20
"""The most that a slice copies to the device."""

_MOST_GROWTH = 8  # from one slice to the next, since the first blocks may be the easy ones
_SUBMISSION_MS = 0.2  # of Python's work
_FIRST_BLOCK = struct.Struct("q")

_LaunchId: TypeAlias = tuple[Routine, int]


class _Piece(NamedTuple):
    """A launch, or some of its blocks."""

    step: int
    launch: _LaunchId
    dispatch: Dispatch

    def blocks(self, start: int, stop: int) -> "_Piece":
        program, _, threads, arguments = self.dispatch
        (first,) = _FIRST_BLOCK.unpack_from(arguments)
        arguments = _FIRST_BLOCK.pack(first + start) + arguments[_FIRST_BLOCK.size :]
        return self._replace(dispatch=Dispatch(program, stop - start, threads, arguments))


class Slicer:
    """For one job: the time of a block depends on the data, so no other job's is trusted."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._block_ms: dict[_LaunchId, float] = {}

    def submit(self, work: Submission, routines: Sequence[Routine]) -> Iterator[Completion | None]:
        """Each `next` runs a slice. Only the last one gives a result."""
        uploads = work.uploads
        if sum(data.nbytes for _, data in uploads) > UPLOAD_BYTES:
            for memory, data in uploads:
                for start in range(0, data.nbytes, UPLOAD_BYTES):
                    rest = Span(memory.address + start, memory.nbytes - start, memory)
                    part = rest, data[start : start + UPLOAD_BYTES]
                    self._device.submit(Submission([part])).wait()
                    yield None
            uploads = ()
        if sum(routine.effort for routine in routines) <= self._device.slice_effort:
            yield self._device.submit(work._replace(uploads=uploads)).wait()
        else:
            yield from self._launch(work._replace(uploads=uploads), routines)

    def _launch(self, work: Submission, routines: Sequence[Routine]) -> Iterator[Completion | None]:
        uploads = work.uploads
        waiting = deque(
            _Piece(step, (routine, at), dispatch)
            for step, routine in enumerate(routines)
            for at, dispatch in enumerate(work.steps[step])
            if dispatch.blocks
        )
        step_ms, room_ms = [0.0] * len(routines), float(SLICE_MS)
        while True:
            pieces = self._take(waiting, room_ms)
            launches = [[piece.dispatch] for piece in pieces]
            rest = Submission() if waiting else work
            done = self._device.submit(rest._replace(uploads=uploads, steps=launches)).wait()
            for (step, launch, dispatch), ms in zip(pieces, done.step_ms, strict=True):
                step_ms[step] += ms
                fastest = self._block_ms[launch] / _MOST_GROWTH
                self._block_ms[launch] = max(ms / dispatch.blocks, fastest, 1e-12)
            if not waiting:
                break
            # A guess that proves too cautious does not cost the job its turn.
            uploads, room_ms = (), room_ms - sum(done.step_ms) - _SUBMISSION_MS
            if room_ms < SLICE_MS * 2 / 3:
                room_ms = SLICE_MS
                yield None
        yield Completion(step_ms, done.downloads)

    def _take(self, waiting: deque[_Piece], room_ms: float) -> list[_Piece]:
        pieces: list[_Piece] = []
        units = self._device.facts.compute_units
        while waiting:
            piece = waiting[0]
            (routine, at), blocks = piece.launch, piece.dispatch.blocks
            guess_ms = SLICE_MS * max(routine.effort, 1) / self._device.slice_effort
            block_ms = self._block_ms.setdefault(piece.launch, guess_ms / blocks)
            if blocks * block_ms > room_ms:
                if pieces:
                    break
                # Every compute unit gets as many blocks, so that none stands idle.
                taken = max(int(room_ms / block_ms / units), 1) * units
                if routine.divisible[at] and taken < blocks:
                    waiting[0] = piece.blocks(taken, blocks)
                    return [piece.blocks(0, taken)]
            pieces.append(waiting.popleft())
            room_ms -= blocks * block_ms
        return pieces
