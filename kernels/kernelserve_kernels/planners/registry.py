"""Which planner takes which kind of problem, on which family of devices."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.instances import LayernormInstance
from kernelserve_kernels.ir.facts import Facts, Family
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Problem

P = TypeVar("P", bound=Problem)
C = TypeVar("C", bound="type[Planner[Any]]")

Pinned: TypeAlias = str | LayernormInstance | None
"""The instance that a request asks for, if any."""


class Planner(ABC, Generic[P]):
    """Turns one kind of problem into launches. It needs a device's facts, and no device."""

    @abstractmethod
    def solve(self, plan: Plan, problem: P, instance: Pinned) -> str:
        """Add launches to `plan`, and return the name of the instance that they use.

        That name must be accepted as `instance`. An unknown one raises `InvalidRequest`.
        """

    @abstractmethod
    def instances(self) -> Mapping[str, Mapping[str, Any]]:
        """The listed instances' parameters, by name. These names are permanent."""

    def candidates(self, problem: P, facts: Facts) -> list[str]:
        """The instances that are worth timing on a problem, the default first."""
        return list(self.instances())


class SingleInstancePlanner(Planner[P]):
    """For a kind of problem that has one way to run."""

    instance: ClassVar[str]

    @abstractmethod
    def launch(self, plan: Plan, problem: P) -> None: ...

    def solve(self, plan: Plan, problem: P, instance: Pinned) -> str:
        if instance not in (None, self.instance):
            kind = type(problem).__name__.lower()
            message = f"instance: {kind} has only {self.instance!r}, not {brief(instance)}"
            raise InvalidRequest(message, field="instance")
        self.launch(plan, problem)
        return self.instance

    def instances(self) -> Mapping[str, Mapping[str, Any]]:
        return {self.instance: {}}


_PLANNERS: dict[tuple[type[Problem], Family], Planner[Any]] = {}


def register(kind: type[Problem], family: Family) -> Callable[[C], C]:
    """A decorator for a planner's class."""

    def add(planner: C) -> C:
        _PLANNERS[kind, family] = planner()
        return planner

    return add


def planner_for(kind: type[P], facts: Facts) -> Planner[P]:
    return _PLANNERS[kind, facts.family]


def solve(plan: Plan, problem: Problem, instance: Pinned = None) -> str:
    return planner_for(type(problem), plan.facts).solve(plan, problem, instance)
