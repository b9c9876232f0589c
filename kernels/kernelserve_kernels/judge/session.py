"""One build of a program, loaded in a worker, with its arena."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.requests.program_parts import Launch, Value
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.run import DeviceTensor
from kernelserve_kernels.jit.compilers import Recipe
from kernelserve_kernels.jit.custom.builds import Build, Builds, Ticket
from kernelserve_kernels.jit.custom.dialect import Adapted
from kernelserve_kernels.judge.arena import Arena
from kernelserve_kernels.judge.calls import calls_of, kernel_names
from kernelserve_kernels.judge.tensors import Tensors
from kernelserve_kernels.profiler.bench import Bench, Steps
from kernelserve_kernels.sandbox.orders import Close, Open, Order, Run
from kernelserve_kernels.sandbox.workers import Worker, Workers

_LOAD_S = 10  # On the simulator, loading runs the source's initializers.
_THREADS_PER_UNIT, _USUAL_STACK_BYTES = 2048, 1024


class Facilities(NamedTuple):
    """What a node has for callers' kernels."""

    engine: Engine
    builds: Builds
    recipe: Recipe
    workers: Workers
    most_bytes: int
    """For a program's own variables and stacks."""

    def build(
        self, source: Adapted, defines: Mapping[str, Value], launches: Sequence[Launch]
    ) -> Ticket:
        return self.builds.request(self.recipe, source, defines, kernel_names(launches))


def passed(tensors: Tensors, launches: Sequence[Launch]) -> dict[str, DeviceTensor]:
    """What a worker gets: the inputs that its launches name, and the outputs."""
    named = {name for launch in launches for name in launch.tensors}
    return {name: x for name, x in tensors.inputs.items() if name in named} | tensors.outputs


class Session:
    """Leaving it without `close` ends the worker. Kernels' failures are `InvalidRequest`."""

    def __init__(
        self,
        facilities: Facilities,
        tensors: Tensors,
        launches: Sequence[Launch],
        defines: Mapping[str, Value],
        build: Build,
        timeout_s: float,
    ) -> None:
        self._workers, self._tensors, self._timeout_s = facilities.workers, tensors, timeout_s
        device, outlines = facilities.engine.device, passed(tensors, launches)
        calls = calls_of(launches, defines, build, outlines)
        stack_bytes = max((each.scratch_bytes or 0 for each in build.kernels.values()), default=0)
        own_bytes = (
            build.variable_bytes + stack_bytes * device.facts.compute_units * _THREADS_PER_UNIT
        )
        if own_bytes > facilities.most_bytes:
            raise InvalidRequest(
                f"the kernels' variables and stacks would take {own_bytes:,} bytes; "
                f"the limit is {facilities.most_bytes:,} (--max-program-bytes)",
                code="kernel_launch_error",
            )
        # CUDA never gives back the memory that it has found for large stacks.
        self._spares_worker = self._workers.on_gpu and stack_bytes <= _USUAL_STACK_BYTES
        self.arena = arena = Arena(device, outlines)
        self._opening = Open(arena.handle, arena.memory.nbytes, arena.places, build.code, calls)
        self._worker: Worker | None = None
        self.printed = ""
        """In the last run."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._worker:
            self._workers.retire(self._worker, self.arena)

    @property
    def inputs(self) -> dict[str, DeviceTensor]:
        """The originals of the arena's inputs."""
        names = self.arena.tensors.keys() - self._tensors.outputs.keys()
        return {name: x for name, x in self._tensors.inputs.items() if name in names}

    def run(self, bench: Bench, poison: int, order: Run) -> Steps[float]:
        """Run the launches on the current data. Gives their milliseconds."""
        yield from self.arena.stage(bench, self.inputs | self._tensors.fills, poison)
        if self._worker is None:  # The arena may have held another caller's tensors until now.
            yield "wait"
            self._worker = self._workers.take()
            yield from self._worker.ready()
            yield from self._ask(self._opening, max(_LOAD_S, self._timeout_s))
        yield "alone" if order.evicts else "wait"
        return (yield from self._ask(order, self._timeout_s))

    def close(self) -> Steps[None]:
        """Let the worker serve another program, if it is of a kind that can."""
        if (worker := self._worker) and self._spares_worker:
            yield "wait"
            yield from worker.ask(Close(), _LOAD_S)
            self._worker = None
            self._workers.give_back(worker)

    def _ask(self, order: Order, timeout_s: float) -> Steps[float]:
        assert self._worker
        try:
            return (yield from self._worker.ask(order, timeout_s))
        finally:
            self.printed = self._worker.printed()
