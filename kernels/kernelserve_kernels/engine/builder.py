"""From a request to a graph and the tensors to bind to it. Only a new graph is planned."""

import hashlib
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from operator import attrgetter, itemgetter
from typing import TypeAlias

from cachetools import LRUCache, cachedmethod
from cachetools.keys import hashkey

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, KernelServeError, brief
from kernelserve_api.formulas import Apply, Formula
from kernelserve_api.operands import Array, Computed, Operand, Ref, Resident
from kernelserve_api.requests import OPERATIONS, BatchRequest, OperationRequest
from kernelserve_api.views import Transform, view_shape
from kernelserve_kernels.engine.graph import Graph, GraphInput, Slot, Step, Value
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.engine.run import DeviceTensor, Held
from kernelserve_kernels.engine.tuning import Tuning
from kernelserve_kernels.ir.arithmetic import Arithmetic
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.transforms import compose
from kernelserve_kernels.operations import plan_views
from kernelserve_kernels.operations.workspace import Workspace, tensor_names

CACHE_BYTES = 32 << 20
"""The most memory that the cached graphs take, and also the cached routines."""

_SLOT_BYTES = 512

Resolve: TypeAlias = Callable[[str], DeviceTensor]
"""Finds the resident tensor that has an id."""

Work: TypeAlias = OperationRequest | Callable[[Workspace], Plan]
"""What a step does: an operation, or one of the engine's own plans."""

Read: TypeAlias = tuple[Value, tuple[Transform, ...]]
"""A tensor of a graph, and the view through which a step reads it."""

Checkpoint: TypeAlias = Callable[[int], None]
"""Called between short spells of planning, with the plan's bytes so far. It may raise to stop."""


def carry_on(plan_bytes: int) -> None:
    """The checkpoint of a caller that can wait."""


def count_functions(request: OperationRequest) -> int:
    return sum(len(getattr(request, field)) for field in request.chain_fields)


def plan_copy(work: Workspace) -> Plan:
    """Each input as a contiguous tensor, which is the output of the same name."""
    for name, x in work.inputs.items():
        work.plan.outputs[name] = work.write(x, x.dtype)
    return work.plan


class GraphBuilder:
    """Gathers one request's tensors and steps, and the key under which their graph is cached."""

    def __init__(self, resolve: Resolve | None, checkpoint: Checkpoint = carry_on) -> None:
        self._resolve, self.checkpoint = resolve, checkpoint
        self.tensors: list[Array | DeviceTensor] = []
        self.inputs: list[GraphInput] = []
        self.named: dict[str, Operand] = {}
        self.steps: list[tuple[str, Work, Mapping[str, Operand], str]] = []
        self.key: list[Hashable] = []
        self.slots: dict[Resident | int, Slot] = {}
        """Each input's, by its resident tensor or the `id` of its array."""

    def add_input(self, name: str, operand: Operand, field: str) -> None:
        """A tensor that steps can refer to. If it has no view, it can also be an output."""
        if isinstance(operand.source, Computed):
            # No step's name has a line feed.
            self.add_step(field, plan_copy, {"x": operand}, prefix := f"{field}\n")
            self.named[name] = Operand(Ref(f"{prefix}x"))
            return
        slot, self.named[name] = self.slot_of(operand, field), operand
        self.key += name, slot, _key_of(operand.view)
        if operand.view:
            view_shape(self.inputs[slot].shape, operand.view, field)
            self.checkpoint(0)

    def add_step(
        self, name: str, work: Work, operands: Mapping[str, Operand], prefix: str = ""
    ) -> None:
        """In a batch, a step's outputs get their own names after `prefix`."""
        self.steps.append((name, work, operands, prefix))
        self.key += name, prefix, _options_of(work)
        try:
            for field, operand in operands.items():
                self.key += field, _formula_of(operand)
                for tensor in operand.tensors:
                    source = tensor.source
                    place = source.name if prefix and isinstance(source, Ref) else None
                    self.key.append(place or self.slot_of(tensor, field))
                    if tensor.view:
                        self.key.append(_key_of(tensor.view))
                        self.checkpoint(0)
        except KernelServeError as error:
            raise error.in_step(name) if prefix else error from None

    def add_batch(self, request: BatchRequest) -> None:
        for name, operand in request.inputs.items():
            self.add_input(name, operand, f"inputs.{name}")
        for name, step in request.steps:
            self.add_step(name, step, step.operands(), f"{name}.")

    def slot_of(self, operand: Operand, field: str) -> Slot:
        """A tensor is one input, however many steps read it."""
        source = operand.source
        if isinstance(source, Ref):
            message = f"{field}: the ref {brief(source.name)} has a meaning only in a batch"
            raise InvalidRequest(message, field=field)
        assert not isinstance(source, Computed)
        identity = source if isinstance(source, Resident) else id(source)
        if (slot := self.slots.get(identity)) is None:
            tensor = self._find(source, field) if isinstance(source, Resident) else source
            dtype = tensor.dtype if isinstance(tensor, DeviceTensor) else DType.of(tensor.dtype)
            slot = self.slots[identity] = len(self.inputs)
            self.tensors.append(tensor)
            self.inputs.append(GraphInput(dtype, tensor.shape, tensor is not source))
        return slot

    def _find(self, claimed: Resident, field: str) -> DeviceTensor:
        if isinstance(claimed, Held):
            return claimed.tensor
        if self._resolve is None:
            raise InvalidRequest(f"{field}: there are no resident tensors here", field=field)
        try:
            tensor = self._resolve(claimed.id)
        except KernelServeError as error:
            error.field = error.field or field
            raise
        if claimed.dtype is None and claimed.shape is None:
            return tensor
        for what in ("dtype", "shape"):
            stated, real = getattr(claimed, what), getattr(tensor, what)
            if stated is not None and stated != real:
                message = f"{field}: the {what} is given as {stated}, but the tensor's is {real}"
                raise InvalidRequest(message, field=field)
        return tensor


class GraphCache:
    """The graphs and routines used most recently. Two threads may plan the same one."""

    def __init__(self, facts: Facts, tuning: Tuning) -> None:
        self._facts, self._tuning = facts, tuning
        self._lock = threading.Lock()
        self.routines: LRUCache[Hashable, Routine] = LRUCache(CACHE_BYTES, attrgetter("nbytes"))
        self.graphs: LRUCache[Hashable, Graph] = LRUCache(CACHE_BYTES, attrgetter("nbytes"))

    @cachedmethod(
        attrgetter("graphs"),
        lambda self, builder, outputs: hashkey(
            self._tuning.revision, outputs, *builder.inputs, *builder.key
        ),
        attrgetter("_lock"),
    )
    def graph(self, builder: GraphBuilder, outputs: tuple[str, ...] | None) -> Graph:
        """With no `outputs` named, they are all that the steps write."""
        routines: set[Routine] = set()
        nbytes = sum(map(sys.getsizeof, builder.key)) + len(builder.inputs) * _SLOT_BYTES

        def checkpoint() -> None:
            builder.checkpoint(nbytes)

        inputs = [Value(slot, x.dtype, x.shape) for slot, x in enumerate(builder.inputs)]
        written: dict[str, Value] = {}

        def read(operand: Operand) -> Read:
            # Recursion would put this closure in a cycle, and the request's tensors with it.
            view = operand.view
            while isinstance(source := operand.source, Ref):
                if source.name in written:
                    return written[source.name], view
                operand = builder.named[source.name]
                view = operand.view + view
            return inputs[builder.slot_of(operand, "")], view

        steps, sizes = [], [value.nbytes for value in inputs]
        for name, work, operands, prefix in builder.steps:
            reads = {
                buffer: read(tensor)
                for field, operand in operands.items()
                for buffer, tensor in zip(
                    tensor_names(field, operand), operand.tensors, strict=True
                )
            }
            try:
                routine = self._routine(work, operands, reads, checkpoint)
            except KernelServeError as error:
                raise error.in_step(name) if prefix else error from None
            nbytes += routine.step_bytes if routine in routines else routine.nbytes
            routines.add(routine)
            checkpoint()
            slots = {field: reads[field][0].slot for field in routine.reads}
            for buffer, size in routine.buffers.items():
                slots[buffer] = len(sizes)
                sizes.append(size)
            for output, tensor in routine.outputs.items():
                written[prefix + output] = Value(slots[tensor.buffer], tensor.dtype, tensor.shape)
            steps.append(Step(name, routine, slots))
        results = (
            written if outputs is None else {name: read(Operand(Ref(name)))[0] for name in outputs}
        )
        return Graph(builder.inputs, steps, sizes, results, nbytes)

    @cachedmethod(
        attrgetter("routines"),
        lambda self, work, operands, reads, checkpoint: (
            self._tuning.revision,
            _options_of(work),
            *map(_formula_of, operands.values()),
            *[(field, x.dtype, x.shape, _key_of(view)) for field, (x, view) in reads.items()],
        ),
        attrgetter("_lock"),
    )
    def _routine(
        self,
        work: Work,
        operands: Mapping[str, Operand],
        reads: Mapping[str, Read],
        checkpoint: Callable[[], None],
    ) -> Routine:
        views = {
            name: compose(
                Descriptor.contiguous(name, x.dtype, x.shape), view, name.split("[")[0], checkpoint
            )
            for name, (x, view) in reads.items()
        }
        terms = (term for operand in operands.values() for term in _formula_of(operand))
        functions = sum(isinstance(term, Apply) for term in terms)
        if not isinstance(work, OperationRequest):
            workspace = Workspace(self._facts, views, operands)
            return Routine(work(workspace), workspace.views, functions)
        workspace = Workspace(self._facts, views, operands, Arithmetic.of(work))
        plan = plan_views(work, workspace, self._tuning.find)
        return Routine(plan, workspace.views, functions + count_functions(work))


def _formula_of(operand: Operand) -> Formula:
    return operand.source.formula if isinstance(operand.source, Computed) else ()


def _key_of(view: Sequence[Transform]) -> bytes:
    # As text, a pad of -0 differs from one of 0, and one of NaN equals itself.
    text = b"".join([each.__pydantic_serializer__.to_json(each) for each in view])
    return hashlib.sha256(text).digest() if view else b""


def _options_of(work: Work) -> Hashable:
    """All that a step's plan depends on, besides its inputs."""
    return work if callable(work) else (work.operation, _option_getter(work.operation)(vars(work)))


@cache
def _option_getter(operation: str) -> Callable[[Mapping[str, object]], Hashable]:
    model = OPERATIONS[operation]
    not_options = {*model.tensor_fields, "keep", "encoding"}
    return itemgetter(*(name for name in model.model_fields if name not in not_options))
