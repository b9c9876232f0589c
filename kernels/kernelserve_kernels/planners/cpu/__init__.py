"""Plans for the CPU. Row lengths and strides are arguments, so few problems cost a compile."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.instances import LayernormInstance
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Normalization, Reduction
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.planners.cpu import normalizations, reductions, tasks
from kernelserve_kernels.planners.elementwise import CpuElementwise, is_transposed
from kernelserve_kernels.planners.gathers import GATHER_SIZE, gather

if TYPE_CHECKING:
    from kernelserve_kernels.devices.base import Facts

_GPU_NAMES = ("tile_", "threadwise", "blockwise", "column_", "split_")


class CpuPlanner(CpuElementwise):
    def __init__(self, facts: "Facts") -> None:
        super().__init__(tasks.cached_bytes(facts.cache_bytes))
        self._facts = facts

    def normalize(
        self, plan: Plan, problem: Normalization, instance: str | LayernormInstance | None
    ) -> str:
        problem = self._dense_normalization(plan, problem)
        if instance is None:
            name = normalizations.candidates(problem, self._facts)[0]
        else:
            name = _known(instance, normalizations.INSTANCES)
        normalizations.add_launches(plan, problem, normalizations.INSTANCES[name], self._facts)
        return name

    def reduce(self, plan: Plan, problem: Reduction, instance: str | None) -> str:
        problem = self._dense_reduction(plan, problem)
        if instance is None:
            name = reductions.candidates(problem)[0]
        else:
            name = _known(instance, reductions.INSTANCES)
        reductions.add_launches(plan, problem, reductions.INSTANCES[name])
        return name

    def instances(self, kind: type[Normalization | Reduction]) -> Mapping[str, Mapping[str, Any]]:
        listed = reductions.INSTANCES if kind is Reduction else normalizations.INSTANCES
        return {name: instance._asdict() for name, instance in listed.items()}

    def candidates(self, problem: Normalization | Reduction) -> list[str]:
        if isinstance(problem, Reduction):
            return reductions.candidates(self._dense_reduction(Plan(), problem))
        return normalizations.candidates(self._dense_normalization(Plan(), problem), self._facts)

    def _dense_normalization(self, plan: Plan, problem: Normalization) -> Normalization:
        residual = problem.residual and self._untransposed(plan, problem.residual)
        return replace(problem, x=self._untransposed(plan, problem.x), residual=residual)

    def _dense_reduction(self, plan: Plan, problem: Reduction) -> Reduction:
        if not _repays_a_copy(problem.x) or reductions.reads_whole_vectors(problem):
            return problem
        return replace(problem, x=self._untransposed(plan, problem.x))

    def _untransposed(self, plan: Plan, tensor: Descriptor) -> Descriptor:
        return gather(self, plan, View.of(tensor)) if _repays_a_copy(tensor) else tensor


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
