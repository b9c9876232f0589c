"""kernelserve's default instances, through the engine, on tensors that are on the device."""

from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from typing import Any

import numpy as np
import torch

from benchmarks.kernels import analysis
from benchmarks.kernels.cases import ANALYSIS, EPSILON, GROUPS, Case, Tensor, Tensors
from benchmarks.kernels.timing import Timed
from kernelserve_api.dtypes import DType
from kernelserve_api.operands import Array, Operand, Resident
from kernelserve_api.pytorch import from_torch
from kernelserve_api.requests import OperationRequest, operation_named
from kernelserve_api.requests.operations import MapRequest
from kernelserve_kernels.devices.base import Memory, Span
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.run import DeviceTensor, GraphRun

NEGATE = MapRequest.parse({"x": {"id": "x"}, "steps": ["neg"], "keep": True})
"""As near to a copy as an operation comes."""


class _Exported:
    """The engine's GPU memory, as torch takes it on CUDA and ROCm alike."""

    def __init__(self, memory: Memory, nbytes: int) -> None:
        self.memory = memory
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (memory.address, False),
            "version": 2,
        }


def request_for(case: Case) -> OperationRequest:
    """Its inputs are resident, under the names of their fields, and its outputs are kept."""
    if case.group == ANALYSIS:
        name, given = analysis.request_fields(case)
        return operation_named(name)(**given, keep=True)
    fields: dict[str, Any] = {field: {"id": field} for field in case.operands} | {"keep": True}
    if case.is_reduction:
        op, _, indices = case.work.partition("+")
        fields |= {"op": op, "axes": case.axes, "indices": int(bool(indices))}
        return operation_named("reduce")(**fields)
    if case.work == "swish":
        fields["steps"] = ["swish"]
    elif not case.work.startswith("softmax"):
        fields["epsilon"] = EPSILON
    if case.work.startswith("groupnorm"):
        fields["groups"] = GROUPS
    if case.is_channels_last:
        fields["channel_axis"] = -1
    elif case.has_unusual_axis:
        fields["axes"] = case.axes
    operation = {"swish": "map", "residual": "layernorm"}.get(case.work, case.work)
    return operation_named(operation)(**fields)


def prepare(engine: Engine, case: Case, tensors: Mapping[str, DeviceTensor]) -> GraphRun:
    return engine.prepare(request_for(case), tensors.__getitem__)


def plan_only(engine: Engine, case: Case) -> GraphRun:
    """A run that can be compiled and measured, but not started."""
    nowhere, dtype = Span(0, 0), DType(case.dtype)
    tensors = {name: DeviceTensor(nowhere, dtype, shape) for name, shape in case.operands.items()}
    return prepare(engine, case, tensors)


def put(engine: Engine, array: Array) -> DeviceTensor:
    return engine.prepare_copy(Operand(array), keep=True).finish().kept["x"]


def timed(engine: Engine, request: OperationRequest, tensors: Mapping[str, DeviceTensor]) -> Timed:
    def run() -> float:
        runs = engine.prepare(request, tensors.__getitem__).finish().runs
        return runs[request.operation]["kernel_ms"]

    return run


def compile_all(engine: Engine, cases: Iterable[Case]) -> None:
    kernels = {kernel for case in cases for kernel in plan_only(engine, case).graph.kernels}
    wait([engine.cache.request(kernel) for kernel in kernels])


class Bridge:
    """Passes tensors between torch and the engine, with no copy if both are on one device."""

    def __init__(self, engine: Engine, place: str) -> None:
        self._engine, self._place = engine, place
        self.is_shared = place != "cpu" or engine.device.facts.name == "cpu"

    def lend(self, inputs: Tensors) -> dict[str, DeviceTensor]:
        if self._place != "cpu":
            torch.cuda.synchronize()  # The engine has a stream of its own.
        return {name: self._lend(tensor) for name, tensor in inputs.items()}

    def borrow(self, outputs: Mapping[str, DeviceTensor]) -> Tensors:
        return {
            name: self._bytes_of(tensor).view(getattr(torch, tensor.dtype)).reshape(tensor.shape)
            for name, tensor in outputs.items()
        }

    def _lend(self, tensor: Tensor) -> DeviceTensor:
        if not self.is_shared:
            return put(self._engine, from_torch(tensor))
        memory = Span(tensor.data_ptr(), tensor.nbytes, tensor)
        return DeviceTensor(memory, DType.parse(tensor.dtype), tuple(tensor.shape))

    def _bytes_of(self, tensor: DeviceTensor) -> Tensor:
        if self._place != "cpu":
            return torch.as_tensor(_Exported(tensor.memory, tensor.nbytes), device=self._place)
        fetch = self._engine.prepare_copy(Operand(Resident("x")), lambda _: tensor)
        return torch.from_numpy(np.array(fetch.finish().fetched["x"]).reshape(-1).view(np.uint8))
