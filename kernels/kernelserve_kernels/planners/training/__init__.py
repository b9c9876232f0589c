"""The choice between one pass and two, for backward passes and batchnorm."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from operator import mul, sub
from typing import Any, ClassVar

from kernelserve_api.errors import InvalidRequest, LimitExceeded, brief
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.training import Training
from kernelserve_kernels.planners.registry import Pinned, Planner, register
from kernelserve_kernels.planners.training.cpu import CpuPasses
from kernelserve_kernels.planners.training.gpu import GpuPasses
from kernelserve_kernels.planners.training.passes import Passes

_TWO_PASS = "two_pass"
_LARGE_BYTES, _SCRATCH_SHARE, _SCRATCH_OF_SMALL = 64 << 20, 0.049, 20 << 20
_BATCH_MULTIPLE = 16  # slices, so that each batch is aligned as the first is


class _Trainings(Planner[Training]):
    passes: ClassVar[type[Passes]]

    def solve(self, plan: Plan, problem: Training, instance: Pinned) -> str:
        if instance is not None and instance not in list(self.instances()):
            choices = ", ".join(self.instances())
            message = f"instance: expected one of {choices}, got {brief(instance)}"
            raise InvalidRequest(message, field="instance")
        suitable = self.candidates(problem, plan.facts)
        name = next((each for each in suitable if instance in (None, each)), _TWO_PASS)
        passes = self.passes(plan, problem, _scratch_limit(problem))
        if name != _TWO_PASS:
            passes.add_rows(name)
            return name
        begun = set()
        for batch in _batches(passes):
            weights = batch.dgamma and batch.dgamma.offset
            replace(passes, problem=batch, accumulates=weights in begun).add_sweeps()
            begun.add(weights)
        return name

    def instances(self) -> Mapping[str, Mapping[str, Any]]:
        return {**self.passes.one_pass_instances, _TWO_PASS: {}}

    def candidates(self, problem: Training, facts: Facts) -> list[str]:
        passes = self.passes(Plan(facts), problem, _scratch_limit(problem))
        return [*(passes.fitting_instances() if _has_rows(problem) else ()), _TWO_PASS]


@register(Training, "gpu")
class GpuTrainings(_Trainings):
    passes = GpuPasses


@register(Training, "cpu")
class CpuTrainings(_Trainings):
    passes = CpuPasses


def _scratch_limit(problem: Training) -> int:
    nbytes = problem.x.nbytes
    return int(nbytes * _SCRATCH_SHARE) if nbytes > _LARGE_BYTES else _SCRATCH_OF_SMALL


def _has_rows(problem: Training) -> bool:
    """Whether it is a backward pass over the last axes, with a weight for each column or none."""
    kept, columns = problem.kept, problem.reduced
    are_last = max(kept, default=-1) < min(columns, default=len(problem.x.shape))
    fit_weights = problem.dgamma is None or problem.weighted == columns
    return problem.dy is not None and not problem.is_frozen and are_last and fit_weights


def _batches(passes: Passes) -> Iterator[Training]:
    """Many short slices go a few at a time, so that their transforms fit in the scratch memory."""
    problem, shape = passes.problem, passes.problem.x.shape
    if problem.x.size == 0:
        return iter([problem])
    sizes = list(shape)

    def batch(starts: Sequence[int]) -> Training:
        lengths = tuple(map(min, sizes, map(sub, shape, starts)))
        return problem.with_each(
            lambda tensor: replace(
                tensor, shape=lengths, offset=tensor.offset + sum(map(mul, starts, tensor.strides))
            )
        )

    def starts() -> list[range]:
        return [range(0, length, size) for length, size in zip(shape, sizes, strict=True)]

    def excess() -> float:
        trial = Plan(passes.plan.facts)
        first_and_last = {tuple(each[end] for each in starts()) for end in (0, -1)}
        try:
            for each in map(batch, first_and_last):
                replace(passes, plan=trial, problem=each).add_sweeps()
        except LimitExceeded:  # of threads in one launch
            if problem.result.nbytes > trial.facts.memory_bytes:
                raise  # It could never run, and would have any number of batches.
            return 2
        return sum(trial.buffers.values()) / passes.scratch_limit

    for axis in problem.kept:
        outer_weights = prod(sizes[other] for other in problem.weighted if other < axis)
        if axis in problem.weighted and outer_weights > 1:
            continue  # A batch's weights must lie side by side.
        while sizes[axis] > 1 and (times := excess()) > 1:
            size = max(int(sizes[axis] / times), 1)
            sizes[axis] = size // _BATCH_MULTIPLE * _BATCH_MULTIPLE or size
    return map(batch, product(*starts()))
