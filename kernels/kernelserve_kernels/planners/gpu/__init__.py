"""The planners for every device that runs the GPU kernels."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Normalization, Reduction
from kernelserve_kernels.planners.gpu.normalize import NormalizationLaunches
from kernelserve_kernels.planners.gpu.reduce import ReductionLaunches
from kernelserve_kernels.planners.gpu.schedules import (
    LISTED_SCHEDULES,
    candidate_schedules,
    default_schedule,
    pinned_schedule,
)
from kernelserve_kernels.planners.gpu.tiles import Tile, candidate_tiles, default_tile, listed_tiles
from kernelserve_kernels.planners.registry import Pinned, Planner, register


@register(Normalization, "gpu")
class GpuNormalizations(Planner[Normalization]):
    def solve(self, plan: Plan, problem: Normalization, instance: Pinned) -> str:
        tile = default_tile(problem) if instance is None else Tile.pinned(instance)
        NormalizationLaunches(plan, problem, tile).add()
        return tile.name

    def instances(self) -> Mapping[str, Mapping[str, Any]]:
        return {tile.name: tile.parameters for tile in listed_tiles()}

    def candidates(self, problem: Normalization, facts: Facts) -> list[str]:
        return list(dict.fromkeys(tile.name for tile in candidate_tiles(problem)))


@register(Reduction, "gpu")
class GpuReductions(Planner[Reduction]):
    def solve(self, plan: Plan, problem: Reduction, instance: Pinned) -> str:
        schedule = (
            pinned_schedule(str(instance)) if instance else default_schedule(problem, plan.facts)
        )
        ReductionLaunches(plan, problem).add(schedule)
        return schedule.name

    def instances(self) -> Mapping[str, Mapping[str, Any]]:
        return {schedule.name: asdict(schedule) for schedule in LISTED_SCHEDULES}

    def candidates(self, problem: Reduction, facts: Facts) -> list[str]:
        schedules = candidate_schedules(problem, facts)
        return list(dict.fromkeys(schedule.name for schedule in schedules))
