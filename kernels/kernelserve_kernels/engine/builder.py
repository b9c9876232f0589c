"""From requests to jobs: find each operand's tensor, and plan each step or recall its plan."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, KernelServeError, brief
from kernelserve_api.requests import OperationRequest
from kernelserve_api.tensors import Array, Operand, Ref, Resident
from kernelserve_api.views import Transform, view_shape
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.engine.run import DeviceTensor, Job, Resolve, Slot, Step
from kernelserve_kernels.engine.tuning import Tuning
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.transforms import compose
from kernelserve_kernels.jit.cache import KernelCache
from kernelserve_kernels.operations import plan_views
from kernelserve_kernels.operations.workspace import Workspace

MAX_CACHED_PLANS = 2048

PlanFunction: TypeAlias = Callable[[Workspace], Plan]


class Value(NamedTuple):
    """A contiguous tensor of a job, and the view through which an operand sees it."""

    slot: Slot
    dtype: DType
    shape: tuple[int, ...]
    view: tuple[Transform, ...] = ()

    def key(self) -> Hashable:
        # As text, a pad of -0 differs from one of 0, and one of NaN equals itself.
        return self.dtype, self.shape, *[transform.model_dump_json() for transform in self.view]


class PlanCache:
    """The routines used most recently. Two threads may plan the same one, to the same result."""

    def __init__(self, facts: Facts, tuning: Tuning) -> None:
        self._facts, self._tuning = facts, tuning
        self._routines: OrderedDict[Hashable, Routine] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._routines)

    def for_request(self, request: OperationRequest, inputs: Mapping[str, Value]) -> Routine:
        kind = type(request)
        options = (kind, _option_getter(kind)(request), self._tuning.revision)
        return self.get(options, inputs, lambda work: plan_views(request, work, self._tuning.find))

    def get(self, options: Hashable, inputs: Mapping[str, Value], plan: PlanFunction) -> Routine:
        """`options` stands for all that `plan` depends on besides the inputs."""
        key = (options, *inputs, *[value.key() for value in inputs.values()])
        with self._lock:
            if (routine := self._routines.get(key)) is not None:
                self._routines.move_to_end(key)
                return routine
        views = {
            field: compose(Descriptor.contiguous(field, dtype, shape), view, field)
            for field, (_, dtype, shape, view) in inputs.items()
        }
        routine = Routine(plan(Workspace(self._facts, views)), views)
        with self._lock:
            self._routines[key] = routine
            if len(self._routines) > MAX_CACHED_PLANS:
                self._routines.popitem(last=False)
        return routine


@cache
def _option_getter(kind: type[OperationRequest]) -> Callable[[OperationRequest], Any]:
    not_options = {*kind.tensor_fields, "keep", "encoding"}
    return attrgetter(*(name for name in kind.model_fields if name not in not_options))


class JobBuilder:
    def __init__(self, resolve: Resolve | None) -> None:
        self._resolve = resolve
        self._steps: list[Step] = []
        self._sources: dict[Slot, Array | DeviceTensor] = {}
        self._named: dict[str, Value] = {}
        self._results: dict[str, Descriptor] = {}

    def add_input(self, name: str, operand: Operand | DeviceTensor, field: str) -> Value:
        """A tensor that later operands can refer to, and that `build` can return as it is."""
        if isinstance(operand, DeviceTensor):
            value = self._add_source(name, operand, ())
        else:
            value = self.find(operand, field, name)
            view_shape(value.shape, value.view, field)
        self._named[name] = value
        return value

    def find(self, operand: Operand, field: str, slot: str | None = None) -> Value:
        source = operand.source
        if isinstance(source, Ref):
            if (named := self._named.get(source.name)) is None:
                message = f"{field}: the ref {brief(source.name)} has a meaning only in a batch"
                raise InvalidRequest(message, field=field)
            return named._replace(view=named.view + operand.view) if operand.view else named
        tensor = self._resident(operand, source, field) if isinstance(source, Resident) else source
        return self._add_source(len(self._sources) if slot is None else slot, tensor, operand.view)

    def add_step(
        self, name: str, routine: Routine, inputs: Mapping[str, Value], prefix: str = ""
    ) -> None:
        """Its outputs get their own names, after `prefix`."""
        reads = {field: inputs[field].slot for field in routine.reads}
        writes: dict[str, Slot] = {}
        for output, tensor in routine.outputs.items():
            writes[output] = slot = prefix + output
            self._named[slot] = Value(slot, tensor.dtype, tensor.shape)
            self._results[slot] = tensor
        self._steps.append(Step(name, routine, reads, writes))

    def add_request(
        self, plans: PlanCache, name: str, request: OperationRequest, prefix: str = ""
    ) -> None:
        inputs = {field: self.find(operand, field) for field, operand in request.operands().items()}
        self.add_step(name, plans.for_request(request, inputs), inputs, prefix)

    def build(self, cache: KernelCache, outputs: Iterable[str], kept: Iterable[str] = ()) -> Job:
        described = {name: self._results.get(name) or self._describe(name) for name in outputs}
        return Job(cache, self._steps, self._sources, described, kept)

    def _describe(self, name: str) -> Descriptor:
        return Descriptor.contiguous(name, self._named[name].dtype, self._named[name].shape)

    def _add_source(
        self, slot: Slot, tensor: Array | DeviceTensor, view: tuple[Transform, ...]
    ) -> Value:
        self._sources[slot] = tensor
        dtype = tensor.dtype if isinstance(tensor, DeviceTensor) else DType.of(tensor.dtype)
        return Value(slot, dtype, tensor.shape, view)

    def _resident(self, operand: Operand, claimed: Resident, field: str) -> DeviceTensor:
        if self._resolve is None:
            raise InvalidRequest(f"{field}: there are no resident tensors here", field=field)
        try:
            tensor = self._resolve(operand)
        except KernelServeError as error:
            error.field = error.field or field
            raise
        for what, stated, real in (
            ("dtype", claimed.dtype, tensor.dtype),
            ("shape", claimed.shape, tensor.shape),
        ):
            if stated is not None and stated != real:
                message = f"{field}: the {what} is given as {stated}, but the tensor's is {real}"
                raise InvalidRequest(message, field=field)
        return tensor
