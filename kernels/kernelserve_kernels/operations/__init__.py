"""The table of operations, and the way from a request to a plan. None of it needs a device.

An operation is a function that checks a request against its inputs' types and shapes, declares the
outputs, and returns the problem for the planner, or None if it has left nothing to do.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from kernelserve_api import requests
from kernelserve_api.errors import InvalidRequest, LimitExceeded, brief
from kernelserve_api.instances import LayernormInstance
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Normalization, Reduction
from kernelserve_kernels.operations.groupnorm import groupnorm
from kernelserve_kernels.operations.layernorm import layernorm, rmsnorm
from kernelserve_kernels.operations.map import map_
from kernelserve_kernels.operations.reduce import reduce
from kernelserve_kernels.operations.softmax import softmax
from kernelserve_kernels.operations.workspace import Problem, Workspace
from kernelserve_kernels.planners import elementwise
from kernelserve_kernels.planners.base import Planner
from kernelserve_kernels.planners.elementwise import Map
from kernelserve_kernels.planners.gathers import compose

EMPTY = "empty"
"""The instance that an empty problem reports. It accepts any, since none of them runs."""

Tuned: TypeAlias = Callable[[Problem], str | None]


@dataclass(frozen=True, slots=True)
class Operation:
    request: type[requests.OperationRequest]
    describe: Callable[[Any, Workspace], Problem | None]
    kind: type[Problem]
    outputs: tuple[str, ...] = ("y",)
    """Every output that it can have, in order."""

    @property
    def name(self) -> str:
        return self.request.operation

    @property
    def summary(self) -> str:
        return self.request.__doc__ or self.name

    def instances(self, planner: Planner) -> Mapping[str, Mapping[str, Any]]:
        if issubclass(self.kind, Map):
            return {elementwise.INSTANCE: {}}
        return planner.instances(self.kind)


OPERATIONS = {
    operation.name: operation
    for operation in (
        Operation(
            requests.LayernormRequest, layernorm, Normalization, ("y", "mean", "inv_std", "sum")
        ),
        Operation(requests.ReduceRequest, reduce, Reduction, ("y", "indices")),
        Operation(requests.RmsnormRequest, rmsnorm, Normalization, ("y", "inv_std", "sum")),
        Operation(requests.GroupnormRequest, groupnorm, Normalization),
        Operation(requests.SoftmaxRequest, softmax, Normalization),
        Operation(requests.MapRequest, map_, Map, ("y", "sin")),
    )
}


@dataclass(frozen=True, slots=True)
class Planned:
    plan: Plan
    outputs: dict[str, Descriptor]
    instance: str
    problem: Problem | None = None


def plan_request(
    planner: Planner, request: requests.OperationRequest, tensors: Mapping[str, Descriptor]
) -> Planned:
    """Validate and plan a request. `tensors` describes its operands, before their views."""
    operands = request.operands()
    inputs = {
        field: compose(tensor, operands[field].view, field) for field, tensor in tensors.items()
    }
    return plan_views(request, Workspace(planner, inputs))


def plan_views(
    request: requests.OperationRequest, work: Workspace, tuned: Tuned = lambda problem: None
) -> Planned:
    """The same for a workspace, whose inputs have their views already."""
    planner = work.planner
    problem = OPERATIONS[request.operation].describe(request, work)
    if not any(output.size for output in work.outputs.values()):
        nothing = Plan(buffers={output.buffer: 0 for output in work.outputs.values()})
        return Planned(nothing, work.outputs, EMPTY)
    if problem is None:
        return Planned(work.plan, work.outputs, EMPTY)
    if request.instance is None and (favourite := tuned(problem)):
        # The tuned instance may date from another release, or not suit this shape.
        with suppress(InvalidRequest, LimitExceeded):
            plan = Plan(list(work.plan.launches), dict(work.plan.buffers))
            return Planned(plan, work.outputs, _solve(planner, plan, problem, favourite), problem)
    instance = _solve(planner, work.plan, problem, request.instance)
    return Planned(work.plan, work.outputs, instance, problem)


def candidates(planner: Planner, problem: Problem) -> list[str]:
    return [elementwise.INSTANCE] if isinstance(problem, Map) else planner.candidates(problem)


def _solve(
    planner: Planner, plan: Plan, problem: Problem, instance: str | LayernormInstance | None
) -> str:
    if isinstance(problem, Normalization):
        return planner.normalize(plan, problem, instance)
    assert not isinstance(instance, LayernormInstance), "only a normalization's request takes one"
    if isinstance(problem, Reduction):
        return planner.reduce(plan, problem, instance)
    if instance not in (None, elementwise.INSTANCE):
        message = f"instance: map has only {elementwise.INSTANCE!r}, not {brief(instance)}"
        raise InvalidRequest(message, field="instance")
    planner.map(plan, problem)
    return elementwise.INSTANCE
