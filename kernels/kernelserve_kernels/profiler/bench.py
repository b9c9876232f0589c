"""Running plans over tensors that stay in place, and timing them fairly."""

import time
from collections.abc import Sequence
from statistics import median

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorOp
from kernelserve_api.tensors import Array
from kernelserve_kernels.devices.base import Dispatch, Memory, Submission
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Map, Noise, Reduction
from kernelserve_kernels.jit.cache import Program
from kernelserve_kernels.planners.registry import solve

MIN_REPEATS, MAX_REPEATS = 3, 25
REPEAT_FOR_S = 0.2


class Bench:
    def __init__(self, engine: Engine, traffic: int) -> None:
        """`traffic` is how many bytes the work to be timed reads and writes."""
        self._device, self._cache = engine.device, engine.cache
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

    def set_up(self) -> None:
        self.run(self._filling, self._memory)
        self._eviction = self.bind(self._reading, self._memory)

    def release(self) -> None:
        self._eviction = ()
        self._memory.clear()

    def compile(self, routine: Routine) -> list[Program]:
        return [self._cache.program(kernel)[0] for kernel in routine.kernels]

    def bind(self, routine: Routine, memory: dict[str, Memory]) -> list[Dispatch]:
        """Add the routine's buffers to `memory`, which holds its inputs and must outlive it."""
        for buffer, nbytes in routine.buffers.items():
            memory[buffer] = self._device.allocate(nbytes)
        return routine.bind(self.compile(routine), memory)

    def run(self, routine: Routine, memory: dict[str, Memory]) -> dict[str, Array]:
        """Run a routine, and download its outputs."""
        step, outputs = self.bind(routine, memory), routine.outputs
        downloads = [memory[output.buffer] for output in outputs.values()]
        done = self._device.submit(Submission([], [step], downloads)).wait()
        return {
            name: data.view(output.dtype.numpy).reshape(output.shape)
            for (name, output), data in zip(outputs.items(), done.downloads, strict=True)
        }

    def time(self, step: Sequence[Dispatch]) -> float:
        """The median time in milliseconds, after a warm-up, with the cache emptied each time."""
        submission = Submission(steps=[self._eviction, step])
        self._device.submit(submission).wait()
        times: list[float] = []
        enough = time.monotonic() + REPEAT_FOR_S
        while len(times) < (MAX_REPEATS if time.monotonic() < enough else MIN_REPEATS):
            times.append(self._device.submit(submission).wait().step_ms[1])
        return max(median(times), 1e-6)  # a coarse clock must not give an infinite rate
