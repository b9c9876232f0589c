"""Running plans over tensors that stay in place, and timing them fairly."""

import math
import time
from collections.abc import Generator, Iterable, Sequence
from statistics import median
from typing import Literal, TypeAlias, TypeVar

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorOp
from kernelserve_api.operands import Array
from kernelserve_kernels.devices.base import Completion, Dispatch, Memory, Submission
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.programs import Programs
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.engine.run import GraphRun, Outcome
from kernelserve_kernels.engine.slices import Slicer
from kernelserve_kernels.ir.formulas import Noise
from kernelserve_kernels.ir.plan import Kernel, Plan
from kernelserve_kernels.ir.problems import Map, Reduction
from kernelserve_kernels.planners.registry import solve

MIN_REPEATS, MAX_REPEATS = 3, 25
REPEAT_FOR_S = 0.2

T = TypeVar("T")

Need: TypeAlias = Literal["device", "alone", "host", "wait"] | list[Kernel]
"""What the work does next: take a turn on the device, or one with the device to itself, compute on
the host, wait briefly for another process, or use cold kernels."""

Steps: TypeAlias = Generator[Need, None, T]
"""Work that says what it needs before each step, so that a scheduler can place it, or end it."""


class Bench:
    def __init__(self, engine: Engine, traffic: float = math.inf) -> None:
        """`traffic` is how many bytes the work to be timed, if any, reads and writes."""
        self._device, self._slicer = engine.device, Slicer(engine.device)
        self.programs = Programs(engine.cache)
        self._memory: dict[str, Memory] = {}
        self._eviction: Sequence[Dispatch] = ()
        facts = engine.device.facts

        # Reading other data empties the cache, and leaves the next kernel nothing to write back.
        # Work that is several times the cache's size empties it by itself.
        filling, reading = Plan(facts), Plan(facts)
        if traffic < 4 * facts.cache_bytes:
            ballast = filling.allocate("ballast", DType.FLOAT32, (facts.cache_bytes // 2,))
            solve(filling, Map(Noise(0, -1, 1), ballast))
            total = reading.allocate("total", DType.FLOAT32, ())
            problem = Reduction(ReduceTensorOp.ADD, ballast, total, (0,), DType.FLOAT32)
            solve(reading, problem)
        self._filling, self._reading = Routine(filling), Routine(reading)
        self.routines = (self._filling, self._reading)
        self.ballast_bytes = self._filling.allocated_bytes

    def set_up(self) -> Steps[None]:
        yield from self.run(self._filling, self._memory)
        self._eviction = self._bind(self._reading, self._memory)

    def release(self) -> None:
        self._eviction = ()
        self._memory.clear()

    def cold(self, routines: Iterable[Routine]) -> list[Kernel]:
        return self.programs.hold(dict.fromkeys(k for each in routines for k in each.kernels))

    def run(self, routine: Routine, memory: dict[str, Memory]) -> Steps[dict[str, Array]]:
        """Run a routine, and download its outputs. Its buffers join its inputs in `memory`."""
        yield "device"
        step, outputs = self._bind(routine, memory), routine.outputs
        downloads = [memory[output.buffer] for output in outputs.values()]
        done = yield from self._submit(Submission([], [step], downloads), [routine])
        return {
            name: data.view(output.dtype.numpy).reshape(output.shape)
            for (name, output), data in zip(outputs.items(), done.downloads, strict=True)
        }

    def apply(self, routine: Routine, memory: dict[str, Memory]) -> Steps[None]:
        """As `run`, for a routine that may be cold."""
        if cold := self.cold([routine]):
            yield cold
        yield from self.run(routine, memory)

    def finish(self, run: GraphRun) -> Steps[Outcome]:
        if cold := self.programs.hold(run.graph.kernels):
            yield cold
        while True:
            yield "device"
            if outcome := run.advance():
                return outcome

    def time(
        self, routine: Routine, memory: dict[str, Memory], first: Routine | None = None
    ) -> Steps[float]:
        """The median time in milliseconds, after a warm-up, with the cache emptied each time.

        The routine's buffers join its inputs in `memory`, where `first` may write to them.
        """
        yield "device"
        work = Submission(steps=[self._eviction, self._bind(routine, memory)])
        if first:
            yield from self.run(first, memory)
        times: list[float] = []
        enough = math.inf
        while len(times) <= (MAX_REPEATS if time.monotonic() < enough else MIN_REPEATS):
            yield "alone"
            done = yield from self._submit(work, [self._reading, routine])
            times.append(done.step_ms[1])
            enough = min(enough, time.monotonic() + REPEAT_FOR_S)
        return max(median(times[1:]), 1e-6)  # a coarse clock must not give an infinite rate

    def _bind(self, routine: Routine, memory: dict[str, Memory]) -> list[Dispatch]:
        for buffer, nbytes in routine.buffers.items():
            memory[buffer] = self._device.allocate(nbytes)
        programs, _ = self.programs.get(routine.kernels)
        return routine.bind(programs, memory)

    def _submit(self, work: Submission, routines: Sequence[Routine]) -> Steps[Completion]:
        slices = self._slicer.submit(work, routines)
        while (done := next(slices)) is None:
            yield "device"
        return done
