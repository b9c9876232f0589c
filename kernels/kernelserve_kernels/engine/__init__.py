"""Everything between a request model and a device. It knows no limits and no HTTP."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from kernelserve_api.operands import Computed, Operand
from kernelserve_api.replies import Instance
from kernelserve_api.requests import OPERATIONS as MODELS
from kernelserve_api.requests import BatchRequest, OperationRequest, operation_named
from kernelserve_api.requests.prepared import PrepareRequest
from kernelserve_kernels.devices import open_device
from kernelserve_kernels.devices.base import Device
from kernelserve_kernels.devices.machine import thread_count
from kernelserve_kernels.engine.builder import (
    Checkpoint,
    GraphBuilder,
    GraphCache,
    Resolve,
    carry_on,
    plan_copy,
)
from kernelserve_kernels.engine.prepared import PreparedBatch
from kernelserve_kernels.engine.run import GraphRun
from kernelserve_kernels.engine.tuning import Tuning
from kernelserve_kernels.jit.cache import KernelCache
from kernelserve_kernels.operations import OPERATIONS, summary
from kernelserve_kernels.planners.registry import planner_for


class Engine:
    """Safe to share between threads.

    Preparing validates and plans, and uses neither a compiler nor the device. So a caller can
    check what a run will cost before it starts.
    """

    def __init__(self, device: Device, cache_dir: Path | None, most_compilers: int = 4) -> None:
        self.device = device
        compilers = min(most_compilers, thread_count())
        self.cache = KernelCache(cache_dir, device.compiler, device.load, compilers=compilers)
        self.tuning = Tuning(cache_dir, device.facts)
        self.graph_cache = GraphCache(device.facts, self.tuning)

    @classmethod
    def open(cls, device: str, cache_dir: Path | None) -> Self:
        return cls(open_device(device, cache_dir), cache_dir)

    def close(self) -> None:
        self.device.close()

    def prepare(
        self,
        request: OperationRequest | BatchRequest,
        resolve: Resolve | None = None,
        *,
        checkpoint: Checkpoint = carry_on,
    ) -> GraphRun:
        builder = GraphBuilder(resolve, checkpoint)
        if isinstance(request, OperationRequest):
            builder.add_step(request.operation, request, request.operands())
        else:
            builder.add_batch(request)
        return self._bind(builder, request.output_names, request.kept)

    def prepare_for_reuse(
        self, request: PrepareRequest, resolve: Resolve, *, checkpoint: Checkpoint = carry_on
    ) -> PreparedBatch:
        builder = GraphBuilder(resolve, checkpoint)
        for name, outline in request.placeholders.items():
            stand_in = np.broadcast_to(np.zeros((), outline.dtype.numpy), outline.shape)
            builder.add_input(name, Operand(stand_in), name)
        builder.add_batch(request)
        graph = self.graph_cache.graph(builder, request.output_names)
        return PreparedBatch(self.device, self.cache, graph, builder, request)

    def prepare_copy(
        self,
        operand: Operand,
        resolve: Resolve | None = None,
        *,
        keep: bool = False,
        checkpoint: Checkpoint = carry_on,
    ) -> GraphRun:
        """A run whose output, `x`, is the operand as a contiguous tensor."""
        builder = GraphBuilder(resolve, checkpoint)
        if operand.view or isinstance(operand.source, Computed):
            builder.add_step("copy", plan_copy, {"x": operand})
        else:
            builder.add_input("x", operand, "x")
        return self._bind(builder, ["x"], ["x"] if keep else [])

    def prepare_copies(
        self,
        operands: Mapping[str, Operand],
        kept: Collection[str],
        resolve: Resolve | None = None,
        *,
        checkpoint: Checkpoint = carry_on,
    ) -> GraphRun:
        """A run with a new tensor for each operand."""
        builder = GraphBuilder(resolve, checkpoint)
        builder.add_step("copy", plan_copy, operands)
        return self._bind(builder, None, kept)

    def prepare_summary(
        self, operand: Operand, resolve: Resolve | None = None, *, checkpoint: Checkpoint = carry_on
    ) -> GraphRun:
        """A run whose outputs are the parts that `summary.assemble` takes."""
        builder = GraphBuilder(resolve, checkpoint)
        builder.add_step("summary", summary.plan, {"x": operand})
        return self._bind(builder, None, ())

    def instances(self, operation: str | None = None) -> list[Instance]:
        """The listed instances of one operation, or of all."""
        names = MODELS if operation is None else [operation_named(operation).operation]
        planners = {name: planner_for(OPERATIONS[name].kind, self.device.facts) for name in names}
        return [
            Instance(name=instance, operation=name, parameters=dict(parameters))
            for name, planner in planners.items()
            for instance, parameters in planner.instances().items()
        ]

    def _bind(
        self, builder: GraphBuilder, outputs: Collection[str] | None, kept: Collection[str]
    ) -> GraphRun:
        graph = self.graph_cache.graph(builder, None if outputs is None else tuple(outputs))
        return GraphRun(self.device, self.cache, graph, builder.tensors, kept)
