"""From a request to a graph and the tensors to bind to it. Only a new graph is planned."""

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from cachetools import LRUCache, cachedmethod
from cachetools.keys import hashkey

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, KernelServeError, brief
from kernelserve_api.requests import OPERATIONS, OperationRequest
from kernelserve_api.tensors import Array, Operand, Ref, Resident
from kernelserve_api.views import Transform, view_shape
from kernelserve_kernels.engine.graph import Graph, Input, Slot, Step, Value
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.engine.run import DeviceTensor
from kernelserve_kernels.engine.tuning import Tuning
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.transforms import compose
from kernelserve_kernels.operations import plan_views
from kernelserve_kernels.operations.workspace import Workspace

MAX_CACHED_PLANS = 2048
"""It bounds the routines that are kept, and also the steps of all the graphs that are kept."""

Resolve: TypeAlias = Callable[[str], DeviceTensor]
"""Finds the resident tensor that has an id."""

Work: TypeAlias = OperationRequest | Callable[[Workspace], Plan]
"""What a step does: an operation, or one of the engine's own plans."""

Use: TypeAlias = tuple[Slot | str, tuple[Transform, ...]]
"""An input's slot or an earlier output's name, and the view through which a step reads it."""


class NotPlanned(Exception):
    """The request needs a new graph, and the caller had no time for that."""


class _Draft(NamedTuple):
    """A step that has not been planned. Its outputs get their own names, after `prefix`."""

    name: str
    work: Work
    uses: dict[str, Use]
    prefix: str


def passes_of(request: OperationRequest) -> int:
    """How many times a request's bytes count as work. A device function can cost a whole pass."""
    return 1 + sum(len(getattr(request, field)) for field in request.chain_fields)


class GraphBuilder:
    """Gathers one request's tensors and steps, and the key under which their graph is cached."""

    def __init__(self, resolve: Resolve | None, may_plan: bool = True) -> None:
        self._resolve, self.may_plan = resolve, may_plan
        self.tensors: list[Array | DeviceTensor] = []
        self.inputs: list[Input] = []
        self.drafts: list[_Draft] = []
        self.named: dict[str, Use] = {}
        self._residents: dict[Resident, Slot] = {}
        self._step_keys: list[Hashable] = []

    def add_input(self, name: str, operand: Operand, field: str) -> None:
        """A tensor that steps can refer to. If it has no view, it can also be an output."""
        self.named[name] = self._use(operand, field)
        if operand.view:
            view_shape(self.inputs[int(self.named[name][0])].shape, operand.view, field)

    def add_step(
        self, name: str, work: Work, operands: Mapping[str, Operand], prefix: str = ""
    ) -> None:
        try:
            uses = {field: self._use(operand, field, prefix) for field, operand in operands.items()}
        except KernelServeError as error:
            raise error.in_step(name) if prefix else error from None
        self.drafts.append(_Draft(name, work, uses, prefix))
        reads = [(field, source, view and _key_of(view)) for field, (source, view) in uses.items()]
        self._step_keys.append((name, prefix, _options_of(work), *reads))

    def key(self) -> Hashable:
        return (*self.inputs, *self._step_keys)

    def _use(self, operand: Operand, field: str, prefix: str = "") -> Use:
        source = operand.source
        if isinstance(source, Ref):
            if not prefix:
                message = f"{field}: the ref {brief(source.name)} has a meaning only in a batch"
                raise InvalidRequest(message, field=field)
            target, view = self.named.get(source.name, (source.name, ()))
            return target, view + operand.view
        if not isinstance(source, Resident):
            return self._add(
                source, Input(DType.of(source.dtype), source.shape, False)
            ), operand.view
        if (slot := self._residents.get(source)) is None:
            tensor = self._find(source, field)
            slot = self._residents[source] = self._add(
                tensor, Input(tensor.dtype, tensor.shape, True)
            )
        return slot, operand.view

    def _add(self, tensor: Array | DeviceTensor, described: Input) -> Slot:
        self.tensors.append(tensor)
        self.inputs.append(described)
        return len(self.inputs) - 1

    def _find(self, claimed: Resident, field: str) -> DeviceTensor:
        if self._resolve is None:
            raise InvalidRequest(f"{field}: there are no resident tensors here", field=field)
        try:
            tensor = self._resolve(claimed.id)
        except KernelServeError as error:
            error.field = error.field or field
            raise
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
        self.routines: LRUCache[Hashable, Routine] = LRUCache(MAX_CACHED_PLANS)
        self.graphs: LRUCache[Hashable, Graph] = LRUCache(
            MAX_CACHED_PLANS, lambda graph: max(1, len(graph.steps), len(graph.sizes) // 4)
        )

    @cachedmethod(
        attrgetter("graphs"),
        lambda self, builder, outputs: hashkey(self._tuning.revision, builder.key(), outputs),
        attrgetter("_lock"),
    )
    def graph(self, builder: GraphBuilder, outputs: tuple[str, ...] | None) -> Graph:
        """With no `outputs` named, they are all that the steps write."""
        if not builder.may_plan:
            raise NotPlanned
        values: dict[Slot | str, Value] = {
            slot: Value(slot, dtype, shape) for slot, (dtype, shape, _) in enumerate(builder.inputs)
        }
        sizes = [value.nbytes for value in values.values()]
        steps = []
        for name, work, uses, prefix in builder.drafts:
            reads = {field: (values[source], view) for field, (source, view) in uses.items()}
            try:
                routine = self._routine(work, reads)
            except KernelServeError as error:
                raise error.in_step(name) if prefix else error from None
            slots = {field: reads[field][0].slot for field in routine.reads}
            for buffer, nbytes in routine.buffers.items():
                slots[buffer] = len(sizes)
                sizes.append(nbytes)
            for output, tensor in routine.outputs.items():
                values[prefix + output] = Value(slots[tensor.buffer], tensor.dtype, tensor.shape)
            steps.append(Step(name, routine, slots))
        names = [name for name in values if isinstance(name, str)] if outputs is None else outputs
        results = {name: values.get(name) or values[builder.named[name][0]] for name in names}
        return Graph(builder.inputs, steps, sizes, results)

    @cachedmethod(
        attrgetter("routines"),
        lambda self, work, reads: (
            self._tuning.revision,
            _options_of(work),
            *[(field, x.dtype, x.shape, _key_of(view)) for field, (x, view) in reads.items()],
        ),
        attrgetter("_lock"),
    )
    def _routine(
        self, work: Work, reads: Mapping[str, tuple[Value, tuple[Transform, ...]]]
    ) -> Routine:
        views = {
            field: compose(Descriptor.contiguous(field, x.dtype, x.shape), view, field)
            for field, (x, view) in reads.items()
        }
        workspace = Workspace(self._facts, views)
        if isinstance(work, OperationRequest):
            return Routine(plan_views(work, workspace, self._tuning.find), views, passes_of(work))
        return Routine(work(workspace), views)


def _key_of(view: Iterable[Transform]) -> Hashable:
    # As text, a pad of -0 differs from one of 0, and one of NaN equals itself.
    return tuple(transform.model_dump_json() for transform in view)


def _options_of(work: Work) -> Hashable:
    """All that a step's plan depends on, besides its inputs."""
    if isinstance(work, OperationRequest):
        return work.operation, _option_getter(work.operation)(work)
    return work


@cache
def _option_getter(operation: str) -> Callable[[OperationRequest], Hashable]:
    model = OPERATIONS[operation]
    not_options = {*model.tensor_fields, "keep", "encoding"}
    return attrgetter(*(name for name in model.model_fields if name not in not_options))
