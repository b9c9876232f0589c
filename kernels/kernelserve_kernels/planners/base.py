"""What every planner offers."""

from collections.abc import Mapping
from typing import Any, Protocol

from kernelserve_api.instances import LayernormInstance
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Normalization, Reduction
from kernelserve_kernels.planners.elementwise import Elementwise


class Planner(Elementwise, Protocol):
    """Pure functions of a problem and a device's facts.

    The planning methods add launches to `plan`, and return the name of the instance that they
    used, which they accept back. They refuse an unknown instance with `InvalidRequest`.
    """

    def normalize(
        self, plan: Plan, problem: Normalization, instance: str | LayernormInstance | None
    ) -> str: ...

    def reduce(self, plan: Plan, problem: Reduction, instance: str | None) -> str: ...

    def instances(self, kind: type[Normalization | Reduction]) -> Mapping[str, Mapping[str, Any]]:
        """The listed instances' parameters, by name. These names are permanent."""

    def candidates(self, problem: Normalization | Reduction) -> list[str]:
        """The instances that are worth timing on a problem, the default first."""
