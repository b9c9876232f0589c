"""The CPU's planners. Row lengths and strides are arguments, so few problems cost a compile."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.instances import LayernormInstance
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Normalization, Reduction
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.planners.cpu import normalizations, reductions
from kernelserve_kernels.planners.elementwise import is_transposed
from kernelserve_kernels.planners.gathers import GATHER_SIZE, gather
from kernelserve_kernels.planners.registry import Pinned, Planner, register

_GPU_NAMES = ("tile_", "threadwise", "blockwise", "column_", "split_")


@register(Normalization, "cpu")
class CpuNormalizations(Planner[Normalization]):
    def solve(self, plan: Plan, problem: Normalization, instance: Pinned) -> str:
        problem = self._dense(plan, problem)
        listed = normalizations.INSTANCES
        name = _known(instance or normalizations.candidates(problem, plan.facts)[0], listed)
        normalizations.add_launches(plan, problem, listed[name])
        return name

    def instances(self) -> Mapping[str, Mapping[str, Any]]:
        return {name: instance._asdict() for name, instance in normalizations.INSTANCES.items()}

    def candidates(self, problem: Normalization, facts: Facts) -> list[str]:
        return normalizations.candidates(self._dense(Plan(facts), problem), facts)

    def _dense(self, plan: Plan, problem: Normalization) -> Normalization:
        residual = problem.residual and _untransposed(plan, problem.residual)
        return replace(problem, x=_untransposed(plan, problem.x), residual=residual)


@register(Reduction, "cpu")
class CpuReductions(Planner[Reduction]):
    def solve(self, plan: Plan, problem: Reduction, instance: Pinned) -> str:
        problem = self._dense(plan, problem)
        name = _known(instance or reductions.candidates(problem)[0], reductions.INSTANCES)
        reductions.add_launches(plan, problem, reductions.INSTANCES[name])
        return name

    def instances(self) -> Mapping[str, Mapping[str, Any]]:
        return {name: instance._asdict() for name, instance in reductions.INSTANCES.items()}

    def candidates(self, problem: Reduction, facts: Facts) -> list[str]:
        return reductions.candidates(self._dense(Plan(facts), problem))

    def _dense(self, plan: Plan, problem: Reduction) -> Reduction:
        if not _repays_a_copy(problem.x) or reductions.reads_whole_vectors(problem):
            return problem
        return replace(problem, x=_untransposed(plan, problem.x))


def _untransposed(plan: Plan, tensor: Descriptor) -> Descriptor:
    return gather(plan, View.of(tensor)) if _repays_a_copy(tensor) else tensor


def _repays_a_copy(tensor: Descriptor) -> bool:
    """A copy in patches takes a fraction of the time of filling vectors lane by lane."""
    return tensor.size >= GATHER_SIZE and all(tensor.strides) and is_transposed(tensor)


def _known(instance: str | LayernormInstance, listed: Mapping[str, object]) -> str:
    choices = f"The cpu device's instances for this operation are {', '.join(listed)}"
    if not isinstance(instance, str) or instance.startswith(_GPU_NAMES):
        raise InvalidRequest(
            f"{instance!r} is a GPU instance; to run it without a GPU, serve with "
            f"--device sim:64. {choices}",
            field="instance",
        )
    if instance not in listed:
        raise InvalidRequest(f"there is no instance {instance!r}. {choices}", field="instance")
    return instance
