"""A program's tensors in the service's own memory, which no caller's kernel can reach."""

import secrets
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from math import prod

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import KernelServeError
from kernelserve_api.operands import Operand, Ref
from kernelserve_api.requests.programs import ProgramRequest
from kernelserve_api.views import Broadcast, view_shape
from kernelserve_kernels.devices.base import Memory, Span
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.builder import Checkpoint, Resolve
from kernelserve_kernels.engine.graph import Graph
from kernelserve_kernels.engine.run import DeviceTensor, GraphRun
from kernelserve_kernels.judge import data
from kernelserve_kernels.profiler.bench import Bench, Steps

NOWHERE = Span(0, 0)
"""The memory of a tensor that is only planned."""


class Tensors:
    """Until `upload` and `draw`, they have only shapes and types, which is enough to plan."""

    def __init__(
        self, engine: Engine, program: ProgramRequest, resolve: Resolve, checkpoint: Checkpoint
    ) -> None:
        self._engine, self._program = engine, program
        self.seed = secrets.randbits(32) if program.seed is None else program.seed
        self.graphs: list[Graph] = []
        """Of all that a trial runs, for its costs."""
        resolve = cache(resolve)
        given: dict[Hashable, tuple[str, Operand]] = {}
        for place, operand in program.operands().items():
            if place.startswith("inputs."):
                given[Ref(place.removeprefix("inputs."))] = place, operand
            else:
                others = (x for x in operand.tensors if not isinstance(x.source, Ref))
                given |= {x.identity: (place, Operand(x.source)) for x in others}
        self._uploads: dict[Hashable, GraphRun] = {}
        self._tensors: dict[Hashable, DeviceTensor] = {
            Ref(name): DeviceTensor(NOWHERE, random.dtype, random.shape)
            for name, random in program.random_inputs.items()
        }
        for key, (place, operand) in given.items():
            with blaming(place):
                run = engine.prepare_copy(operand, resolve, keep=True, checkpoint=checkpoint)
            self._uploads[key], self._tensors[key] = run, self.planned(run, "x")

        self.outputs: dict[str, DeviceTensor] = {}
        self.fills: dict[str, DeviceTensor] = {}
        for name, out in program.outputs.items():
            dtype, shape = out.dtype or DType.FLOAT32, out.shape or ()
            if out.fill:
                with blaming(f"outputs.{name}.fill"):
                    fill = self.planned(self._filling(out.fill), "x")
                    dtype = out.dtype or fill.dtype
                    shape = fill.shape if out.shape is None else shape
                    view_shape(fill.shape, [Broadcast(broadcast=shape)], "x")
            self.outputs[name] = DeviceTensor(NOWHERE, dtype, shape)

    @property
    def peak_bytes(self) -> int:
        """On the device. New random inputs are drawn before the old ones go."""
        drawn = sum(self._tensors[Ref(name)].nbytes for name in self._program.random_inputs)
        return 2 * drawn + sum(graph.peak_bytes for graph in self.graphs)

    @property
    def inputs(self) -> dict[str, DeviceTensor]:
        return {name: self._tensors[Ref(name)] for name in self._program.inputs}

    def planned(self, run: GraphRun, output: str) -> DeviceTensor:
        """Count a run's costs, and give the outline of its output."""
        self.graphs.append(run.graph)
        _, dtype, shape = run.graph.outputs[output]
        return DeviceTensor(NOWHERE, dtype, shape)

    def of(self, leaf: Operand) -> DeviceTensor:
        """What an operand of the program's that is no expression reads."""
        return self._tensors[leaf.identity]

    def bound(self, operand: Operand) -> Operand:
        """An operand of the program's, on this trial's tensors."""
        return operand.with_tensors(lambda x: self.of(x).operand(x.view))

    def upload(self, bench: Bench) -> Steps[None]:
        while self._uploads:
            key, run = self._uploads.popitem()
            self._tensors[key] = (yield from bench.finish(run)).kept["x"]

    def draw(self, bench: Bench, trial: int, stress: data.Stress | None = None) -> Steps[None]:
        """New random inputs, and the fills. Only the largest floats are stressed, not weights."""
        randoms = self._program.random_inputs
        sizes = {name: prod(x.shape) for name, x in randoms.items() if x.dtype.is_float}
        for name, random in randoms.items():
            kind = stress if name in sizes and sizes[name] == max(sizes.values()) else None
            stream = f"{self.seed} {trial} {name!a}"
            memory: dict[str, Memory] = {}
            yield from bench.apply(
                data.drawing(self._engine.device.facts, random, stream, kind), memory
            )
            self._tensors[Ref(name)] = DeviceTensor(memory[data.BUFFER], random.dtype, random.shape)
        for name, out in self._program.outputs.items():
            if out.fill:
                self.fills[name] = (yield from bench.finish(self._filling(out.fill))).kept["x"]

    def _filling(self, fill: Operand) -> GraphRun:
        return self._engine.prepare_copy(self.bound(fill), keep=True)


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """The engine knows a tensor as `x`. This gives its error the place in the request."""
    try:
        yield
    except KernelServeError as error:
        message = f"{place}: {error.message.removeprefix('x: ')}"
        raise type(error)(message, code=error.code, field=place.partition(".")[0]) from None
