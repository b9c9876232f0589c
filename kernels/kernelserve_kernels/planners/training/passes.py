"""The launches of a training problem: both passes in one kernel, or a sweep and a merge each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import sqrt
from typing import ClassVar, NamedTuple

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor, cpp_type
from kernelserve_kernels.ir.formulas import Formula
from kernelserve_kernels.ir.plan import Fields, Kernel, Parameter, Plan
from kernelserve_kernels.ir.training import Training
from kernelserve_kernels.planners.training.sweeps import Sweep

TENSORS = ("X", "Dy", "Gamma", "Addend", "Result")
"""The operands of the kernels' `Tensors`. In lower case, they are fields of a problem."""

_STATISTICS = ("mean", "inv_std", "new_mean", "new_var")
# The sizes of `Measured` and `Transform`, by whether the norm has a variance.
_STATE_BYTES = {
    (True, DType.FLOAT32): (40, 32),
    (True, DType.FLOAT64): (64, 48),
    (False, DType.FLOAT32): (12, 16),
    (False, DType.FLOAT64): (24, 32),
}


class Sink(NamedTuple):
    """Where a kernel stores its sums: a struct of `passes.h`."""

    cpp_type: str
    fields: Fields


@dataclass(frozen=True)
class Passes(ABC):
    """A family of devices supplies the kernels, and their geometry."""

    plan: Plan
    problem: Training
    scratch_limit: int
    accumulates: bool = False
    """Whether to add to the dgamma and dbeta of an earlier batch."""

    one_pass_instances: ClassVar[Mapping[str, Mapping[str, int]]]

    @abstractmethod
    def fitting_instances(self) -> list[str]:
        """Those of one pass that can hold a row, the default first."""

    @abstractmethod
    def add_rows(self, instance: str) -> None: ...

    @abstractmethod
    def add_sweep(self, sweep: Sweep, per_slice: Descriptor, element: str) -> None:
        """`element` is the C++ type of what `per_slice` holds."""

    @abstractmethod
    def merge_geometry(self, rows: int, columns: int) -> tuple[str, int, int, dict[str, int]]:
        """The kernel's path, its blocks and threads, and its own parameters."""

    def add_sweeps(self) -> None:
        problem = self.problem
        if problem.is_frozen or problem.x.size == 0:
            self._merge(True, Sink("PartsOfSlices", {"states": None}), rows=0)
        else:
            sweep = Sweep.of(problem, measures=True)
            self.add_sweep(sweep, sweep.origins, cpp_type(problem.x.dtype))
        if problem.x.size:
            sweep = Sweep.of(problem, measures=False)
            self.add_sweep(sweep, sweep.spread(self._transforms()), "Transform<Acc>")

    def tensors_for(self, measures: bool) -> tuple[dict[str, Descriptor | None], Formula]:
        """And the `post`. What a pass does not need is left out, so that more share its kernel."""
        problem = self.problem
        tensors = {name: getattr(problem, name.lower()) for name in TENSORS}
        if not measures:
            return tensors, problem.post
        gamma = problem.dy and problem.gamma
        return tensors | {"Gamma": gamma, "Addend": None, "Result": None}, Formula()

    @property
    def gradients(self) -> list[Descriptor]:
        return [each for each in (self.problem.dgamma, self.problem.dbeta) if each]

    @property
    def slices(self) -> Fields:
        length, root = self.problem.length, sqrt(self.problem.epsilon)
        return {"length": length, "share": 1 / max(length, 1), "epsilon_root": root}

    def kernel(self, path: str, **own: Parameter) -> Kernel:
        problem = self.problem
        measured, transform = _STATE_BYTES[problem.norm.has_variance, problem.acc]
        return Kernel.of(
            f"training/{path}",
            Acc=problem.acc,
            Norm=problem.norm.value,
            BACKWARD=problem.dy is not None,
            FROZEN=problem.is_frozen,
            MEASURED_BYTES=measured,
            TRANSFORM_BYTES=transform,
            **own,
        )

    def most_rows(self, measures: bool, cells: int, share: float) -> int:
        """How many states for each cell fit in this share of the scratch memory."""
        return max(
            int(self.scratch_limit * share) // max(cells * self._state_bytes(measures), 1), 1
        )

    @contextmanager
    def gathering(
        self, measures: bool, states: int, loan: Descriptor | None = None
    ) -> Iterator[Sink]:
        """Gives the sink for a pass that stores so many states, and afterwards merges them.

        They lie in scratch memory, or in the `loan`.
        """
        rows = states // self._totals(measures)
        if rows == 1 or not (measures or self.gradients):
            yield self.outputs(measures)
            return
        scratch = loan or self._scratch("parts", states * self._state_bytes(measures))
        if measures:
            parts = Sink("PartsOfSlices", {"states": scratch})
        else:
            dbeta = self.problem.dbeta and replace(scratch, offset=scratch.offset + states)
            parts = Sink("Weights", {"dgamma": scratch, "dbeta": dbeta, "accumulates": 0})
        yield parts
        self._merge(measures, parts, rows)

    def _merge(self, measures: bool, parts: Sink, rows: int) -> None:
        columns, sink = self._totals(measures), self.outputs(measures)
        path, blocks, threads, own = self.merge_geometry(rows, columns)
        kernel = self.kernel(path, Parts=parts.cpp_type, Sink=sink.cpp_type, **own)
        matrix: Fields = {"parts": parts.fields, "rows": rows, "columns": columns}
        self.plan.launch(kernel, blocks, threads, **matrix, sink=sink.fields)

    def outputs(self, measures: bool) -> Sink:
        problem = self.problem
        if not measures:
            gradients: Fields = {"dgamma": problem.dgamma, "dbeta": problem.dbeta}
            return Sink("Weights", gradients | {"accumulates": int(self.accumulates)})
        running = (problem.running_mean, problem.running_var)
        types = ", ".join(cpp_type(each.dtype if each else problem.acc) for each in running)
        fields: Fields = {
            "slices": self.slices,
            "transforms": self._transforms(),
            "running_mean": problem.running_mean,
            "running_var": problem.running_var,
            "momentum": float(problem.momentum),
            **{name: getattr(problem, name) for name in _STATISTICS},
        }
        return Sink(f"WholeSlices<{types}>", fields)

    def _totals(self, measures: bool) -> int:
        return self.problem.size_of(self.problem.kept if measures else self.problem.weighted)

    def _state_bytes(self, measures: bool) -> int:
        acc = self.problem.acc
        measured, _ = _STATE_BYTES[self.problem.norm.has_variance, acc]
        return measured if measures else len(self.gradients) * acc.itemsize

    def _transforms(self) -> Descriptor:
        _, each = _STATE_BYTES[self.problem.norm.has_variance, self.problem.acc]
        return self._scratch("transforms", self._totals(True) * each)

    def _scratch(self, purpose: str, nbytes: int) -> Descriptor:
        """Every pass and batch has the same buffer for a purpose."""
        self.plan.buffers[purpose] = max(self.plan.buffers.get(purpose, 0), nbytes)
        return Descriptor.contiguous(purpose, self.problem.acc, ())
