"""The way from a request to a plan, with no device. Importing an operation registers it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from kernelserve_api.errors import InvalidRequest, LimitExceeded
from kernelserve_api.requests import operations as requests
from kernelserve_kernels.ir.arithmetic import Arithmetic
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Problem
from kernelserve_kernels.ir.transforms import compose
from kernelserve_kernels.operations import (  # noqa: F401
    distributions,
    groupnorm,
    layernorm,
    map,
    quantize,
    reduce,
    softmax,
    statistics,
    training,
)
from kernelserve_kernels.operations.registry import OPERATIONS
from kernelserve_kernels.operations.workspace import Workspace, tensor_names
from kernelserve_kernels.planners.registry import solve

__all__ = ["OPERATIONS", "plan_request", "plan_views"]

Tuned: TypeAlias = Callable[[Problem], str | None]


def plan_request(
    facts: Facts, request: requests.OperationRequest, tensors: Mapping[str, Descriptor]
) -> Plan:
    """Validate and plan a request. `tensors` are named by `tensor_names`, and have no views yet."""
    operands = request.operands()
    views = {
        name: compose(tensors[name], tensor.view, field)
        for field, operand in operands.items()
        for name, tensor in zip(tensor_names(field, operand), operand.tensors, strict=True)
    }
    return plan_views(request, Workspace(facts, views, operands, Arithmetic.of(request)))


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
