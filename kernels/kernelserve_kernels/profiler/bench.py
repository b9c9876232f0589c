"""Running plans over tensors that stay in place, and timing them fairly."""

import time
from collections.abc import Mapping, Sequence
from statistics import median

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorOp
from kernelserve_api.tensors import Array
from kernelserve_kernels.devices.base import Call, Memory
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.engine.run import DeviceTensor
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Map, Noise, Reduction
from kernelserve_kernels.planners.registry import solve

MIN_REPEATS, MAX_REPEATS = 3, 25
REPEAT_FOR_S = 0.2


class Bench:
    def __init__(self, engine: Engine, traffic: int) -> None:
        """`traffic` is how many bytes the work to be timed reads and writes."""
        self._engine = engine
        self._memory: dict[str, Memory] = {}
        self._eviction: Sequence[Call] = ()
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

    def compile(self, routine: Routine) -> None:
        for kernel in routine.kernels:
            self._engine.cache.program(kernel)

    def bind(self, routine: Routine, memory: dict[str, Memory]) -> list[Call]:
        programs = [self._engine.cache.program(kernel)[0] for kernel in routine.kernels]
        return routine.bind(self._engine.device, programs, memory)

    def run(self, routine: Routine, memory: dict[str, Memory]) -> None:
        if calls := self.bind(routine, memory):
            self._engine.device.run(calls)

    def read(self, routine: Routine, inputs: Mapping[str, Memory]) -> dict[str, Array]:
        """Run a routine, and download its outputs."""
        memory = dict(inputs)
        self.run(routine, memory)
        return {
            name: self._engine.download(DeviceTensor(memory[out.buffer], out.dtype, out.shape))
            for name, out in routine.outputs.items()
        }

    def time(self, calls: Sequence[Call]) -> float:
        """The median time in milliseconds, after a warm-up, with the cache emptied each time."""
        device = self._engine.device
        device.run(calls)
        times: list[float] = []
        enough = time.monotonic() + REPEAT_FOR_S
        while len(times) < (MAX_REPEATS if time.monotonic() < enough else MIN_REPEATS):
            if self._eviction:
                device.run(self._eviction)
            times.append(device.run(calls))
        return max(median(times), 1e-6)  # a coarse clock must not give an infinite rate
