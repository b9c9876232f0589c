"""The planner for every device that runs the GPU kernels."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from kernelserve_api.instances import LayernormInstance
from kernelserve_kernels.devices.base import Facts
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Normalization, Reduction
from kernelserve_kernels.planners.elementwise import GpuElementwise
from kernelserve_kernels.planners.gpu.normalize import NormalizationLaunches
from kernelserve_kernels.planners.gpu.reduce import ReductionLaunches
from kernelserve_kernels.planners.gpu.schedules import (
    LISTED_SCHEDULES,
    candidate_schedules,
    default_schedule,
    pinned_schedule,
)
from kernelserve_kernels.planners.gpu.tiles import Tile, candidate_tiles, default_tile, listed_tiles


class GpuPlanner(GpuElementwise):
    def __init__(self, facts: Facts) -> None:
        self._facts = facts

    def normalize(
        self, plan: Plan, problem: Normalization, instance: str | LayernormInstance | None
    ) -> str:
        tile = default_tile(problem) if instance is None else Tile.pinned(instance)
        NormalizationLaunches(plan, self._facts, problem, tile).add()
        return tile.name

    def reduce(self, plan: Plan, problem: Reduction, instance: str | None) -> str:
        facts = self._facts
        schedule = (
            default_schedule(problem, facts) if instance is None else pinned_schedule(instance)
        )
        ReductionLaunches(plan, facts, problem).add(schedule)
        return schedule.name

    def instances(self, kind: type[Normalization | Reduction]) -> Mapping[str, Mapping[str, Any]]:
        if kind is Normalization:
            return {tile.name: tile.parameters for tile in listed_tiles()}
        return {schedule.name: asdict(schedule) for schedule in LISTED_SCHEDULES}

    def candidates(self, problem: Normalization | Reduction) -> list[str]:
        if isinstance(problem, Normalization):
            names = [tile.name for tile in candidate_tiles(problem)]
        else:
            names = [schedule.name for schedule in candidate_schedules(problem, self._facts)]
        return list(dict.fromkeys(names))
