"""The table of operations.

An operation is a function that checks a request against its inputs' types and shapes, declares the
outputs, and returns the problem for the planner, or None if it has left nothing to do.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from kernelserve_api.requests import OperationRequest
from kernelserve_kernels.ir.problems import Problem
from kernelserve_kernels.operations.workspace import Workspace

Describe: TypeAlias = Callable[[Any, Workspace], Problem | None]
D = TypeVar("D", bound=Describe)


@dataclass(frozen=True, slots=True)
class Operation:
    request: type[OperationRequest]
    describe: Describe
    kind: type[Problem]
    outputs: tuple[str, ...]
    """Every output that it can have, in order."""

    @property
    def name(self) -> str:
        return self.request.operation


OPERATIONS: dict[str, Operation] = {}


def operation(
    request: type[OperationRequest], kind: type[Problem], outputs: tuple[str, ...] = ("y",)
) -> Callable[[D], D]:
    """A decorator for an operation's function."""

    def add(describe: D) -> D:
        OPERATIONS[request.operation] = Operation(request, describe, kind, outputs)
        return describe

    return add
