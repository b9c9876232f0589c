"""What `expected` asks for, by built-in kernels: in float64 to judge by, and as given to race."""

from collections.abc import Mapping
from typing import Any

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.expressions import expression_to_json
from kernelserve_api.fields import replaced
from kernelserve_api.operands import Computed, Operand
from kernelserve_api.requests import OperationRequest
from kernelserve_api.requests.operations import MapRequest
from kernelserve_api.requests.programs import Expected
from kernelserve_api.tensors import to_operand
from kernelserve_api.views import Broadcast, view_shape
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.builder import Checkpoint, carry_on
from kernelserve_kernels.engine.run import DeviceTensor, GraphRun
from kernelserve_kernels.judge.tensors import Tensors, blaming
from kernelserve_kernels.profiler.bench import Bench, Steps


class Oracle:
    def __init__(
        self,
        engine: Engine,
        expected: Mapping[str, Expected],
        tensors: Tensors,
        checkpoint: Checkpoint,
    ) -> None:
        self._engine, self._tensors = engine, tensors
        self._exact: dict[str, Expected] = {}
        self._rivals: list[OperationRequest] = []
        for name, (request, output) in expected.items():
            with blaming(f"expected.{name}"):
                y = self._prepare(request, checkpoint).graph.outputs[output]
                exact: dict[str, object] = {
                    "acc_dtype": DType.FLOAT64,
                    "fast": False,
                    "instance": None,
                }
                exact["x"] = self._widened(request.x, tensors.outputs[name].dtype)
                is_quantized = "scale" in request.output_names
                if y.dtype.is_float and not is_quantized:
                    exact["out_dtype"] = DType.FLOAT64
                self._exact[name] = Expected(replaced(request, exact), output)
                run = self._prepare(self._exact[name].request, checkpoint)
                _check_shape(tensors.planned(run, output).shape, tensors.outputs[name].shape)
            if request not in self._rivals:
                self._rivals.append(request)

    def values(self, bench: Bench) -> Steps[dict[str, DeviceTensor]]:
        """On the current data."""
        values = {}
        for name, (request, output) in self._exact.items():
            values[name] = (yield from bench.finish(self._prepare(request))).kept[output]
        return values

    def time(self, bench: Bench) -> Steps[float | None]:
        """The built-in kernels' milliseconds, unless an answer was simply given."""
        if any(map(_is_given, self._rivals)):
            return None
        total = 0.0
        for request in self._rivals:
            routine, memory = self._prepare(request).only_step()
            yield bench.cold([routine])
            total += yield from bench.time(routine, memory)
        return total

    def _widened(self, x: Operand, output: DType) -> Operand:
        """An expression's integers would wrap in their own type, though the output has room."""
        if not isinstance(x.source, Computed):
            return x
        leaves: list[Any] = []
        for tensor in x.tensors:
            dtype = self._tensors.of(tensor).dtype
            is_narrow = dtype.itemsize < (8 if output.is_float else output.itemsize)
            widens = is_narrow and not dtype.is_float and dtype is not DType.BOOL
            leaves.append({"fn": "cast", "args": [tensor], "dtype": "int64"} if widens else tensor)
        return to_operand(expression_to_json(x.source, leaves))

    def _prepare(self, request: OperationRequest, checkpoint: Checkpoint = carry_on) -> GraphRun:
        bound = {field: self._tensors.bound(x) for field, x in request.operands().items()}
        return self._engine.prepare(
            replaced(request, bound | {"keep": True}), checkpoint=checkpoint
        )


def _is_given(request: OperationRequest) -> bool:
    is_copy = isinstance(request, MapRequest) and not request.steps
    return is_copy and not isinstance(request.x.source, Computed) and not request.x.view


def _check_shape(expected: tuple[int, ...], output: tuple[int, ...]) -> None:
    try:
        view_shape(expected, [Broadcast(broadcast=output)])
    except InvalidRequest:
        raise InvalidRequest(
            f"its shape is {list(expected)}, and the output's {list(output)}"
        ) from None
