"""The table of operations, and the way from a request to a plan. None of it needs a device.

An operation is a function that checks a request against its inputs' types and shapes, declares the
outputs, and returns the problem for the planner, or None if it has left nothing to do.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from kernelserve_api.errors import InvalidRequest, LimitExceeded
from kernelserve_api.requests import operations as requests
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Map, Normalization, Problem, Reduction
from kernelserve_kernels.ir.transforms import compose
from kernelserve_kernels.operations.groupnorm import groupnorm
from kernelserve_kernels.operations.layernorm import layernorm, rmsnorm
from kernelserve_kernels.operations.map import map_
from kernelserve_kernels.operations.reduce import reduce
from kernelserve_kernels.operations.softmax import softmax
from kernelserve_kernels.operations.workspace import Workspace
from kernelserve_kernels.planners.registry import solve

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


def plan_request(
    facts: Facts, request: requests.OperationRequest, tensors: Mapping[str, Descriptor]
) -> Plan:
    """Validate and plan a request. `tensors` describes its operands, before their views."""
    operands = request.operands()
    inputs = {
        field: compose(tensor, operands[field].view, field) for field, tensor in tensors.items()
    }
    return plan_views(request, Workspace(facts, inputs))


def plan_views(
    request: requests.OperationRequest, work: Workspace, tuned: Tuned = lambda problem: None
) -> Plan:
    """Validate and plan a request whose views are applied. `tuned` may suggest an instance."""
    plan = work.plan
    problem = OPERATIONS[request.operation].describe(request, work)
    if not any(output.size for output in plan.outputs.values()):
        # No kernel runs, so any instance is accepted.
        buffers = {output.buffer: 0 for output in plan.outputs.values()}
        return replace(plan, launches=[], buffers=buffers)
    if problem is None:
        return plan
    plan.problem = problem
    if request.instance is None and (favourite := tuned(problem)):
        # The tuned instance may date from another release, or not suit this shape.
        with suppress(InvalidRequest, LimitExceeded):
            attempt = replace(plan, launches=list(plan.launches), buffers=dict(plan.buffers))
            attempt.instance = solve(attempt, problem, favourite)
            return attempt
    plan.instance = solve(plan, problem, request.instance)
    return plan
