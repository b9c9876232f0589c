"""The tasks of the kernels in `training/cpu/`. They never depend on the number of cores."""

from dataclasses import replace
from typing import ClassVar

from kernelserve_kernels.ir.descriptor import Axis, Descriptor, ceil_div, cpp_type, split_axes
from kernelserve_kernels.ir.plan import Fields, Parameter
from kernelserve_kernels.planners.cpu import tasks
from kernelserve_kernels.planners.gpu.geometry import clamp
from kernelserve_kernels.planners.training.passes import TENSORS, Passes
from kernelserve_kernels.planners.training.sweeps import MOST_TERMS, Sweep

_LONGEST_ROW = 32768  # whose sums for dgamma and dbeta stay in a core's own cache
_LONGEST_WITHOUT_WEIGHTS = 2**18
_LEAST_ROWS = 32  # to repay storing a share of those sums
_TILE = 1024
_FEWEST_CHAINS = 8  # lanes of two vectors
_LINE_BYTES, _WHOLE_VECTORS = 64, 32
_INDICES = [f"AT_{name.upper()}" for name in (*TENSORS, "per_slice", "slot")]


class CpuPasses(Passes):
    one_pass_instances: ClassVar = {"one_pass": {}}

    def fitting_instances(self) -> list[str]:
        longest = _LONGEST_ROW if self.gradients else _LONGEST_WITHOUT_WEIGHTS
        _, reduced = self._axes(self.problem.axes)
        return ["one_pass"] if len(reduced) == 1 and self.problem.length <= longest else []

    def add_rows(self, instance: str) -> None:
        problem, length = self.problem, self.problem.length
        kept, reduced = self._axes(problem.axes)
        rows = problem.size_of(problem.kept)
        self.plan.expect_slowness(2 * (lanes := tasks.lanes_per_element(length)))
        each = tasks.slices_per_task(rows, length * problem.x.dtype.itemsize, 2 * length * lanes)
        if self.gradients:
            most_tasks = min(self.most_rows(False, length, share=1), tasks.TASKS)
            each = clamp(max(each, ceil_div(rows, most_tasks)), _LEAST_ROWS, MOST_TERMS)
        blocks = ceil_div(rows, each)
        parameters, tensors = self._describe(reduced[-1])
        with self.gathering(False, blocks * length) as shares:
            self.plan.launch(
                self.kernel("cpu/rows.cpp", LONGEST=_LONGEST_ROW, **parameters),
                blocks,
                first_block=0,
                tensors=tensors,
                slices=self.slices,
                rows=rows,
                rows_per_task=each,
                shares=shares.fields,
                **tasks.axes_fields(kept, reduced, _INDICES),
            )

    def add_sweep(self, sweep: Sweep, per_slice: Descriptor, element: str) -> None:
        is_across, cells, length = sweep.is_across, sweep.cells, sweep.length
        is_fixed = not sweep.varies(per_slice)
        lookup, _ = self._axes(sweep.summed, per_slice, sweep.slots)
        kept, reduced = self._axes(sweep.summed, None if is_fixed and is_across else per_slice)
        along = (kept if is_across else reduced)[-1]
        self.plan.expect_slowness(2 * tasks.lanes_per_element(along.length))

        elements = tasks.TASK_BYTES // self.problem.x.dtype.itemsize
        longest = sweep.most_terms * (1 if is_across else min(along.length, _FEWEST_CHAINS))
        if is_across:  # A task of full length might leave the other cores nothing.
            longest = clamp(elements // min(cells, _TILE), MOST_TERMS, longest)
        part_length = ceil_div(length, ceil_div(length, longest) * _WHOLE_VECTORS) * _WHOLE_VECTORS
        parts = ceil_div(length, part_length)
        each = _TILE if is_across else max(elements // part_length, 1)

        parameters, tensors = self._describe(along, sweep.measures)
        axes = tasks.axes_fields([*lookup, *kept], reduced, _INDICES) | {"kept_rank": len(kept)}
        with self.gathering(sweep.measures, parts * cells) as sink:
            kernel = self.kernel(
                "cpu/sweep.cpp",
                Sink=sink.cpp_type,
                ACROSS=is_across,
                TILE=_TILE,
                IS_FIXED=is_fixed,
                PerSlice=f"Operand<{element}, {tasks.step(along.strides[-2])}>",
                **parameters,
            )
            self.plan.launch(
                kernel,
                ceil_div(cells, each) * parts,
                first_block=0,
                tensors=tensors,
                per_slice={"data": per_slice},
                cells=cells,
                length=length,
                cells_per_task=each,
                part_length=part_length,
                sink=sink.fields,
                lookup_rank=len(lookup),
                **axes,
            )

    def merge_geometry(self, rows: int, columns: int) -> tuple[str, int, int, dict[str, int]]:
        return "cpu/merge.cpp", ceil_div(columns, _TILE), 1, {"TILE": _TILE}

    def _axes(
        self, summed: tuple[int, ...], *more: Descriptor | None
    ) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
        """The strides are in the order of `_INDICES`, and are 0 for what is absent."""
        absent = replace(self.problem.x, strides=(0,) * len(self.problem.x.shape))
        operands = [*self.tensors_for(False)[0].values(), *more, None, None][: len(_INDICES)]
        return split_axes([each or absent for each in operands], summed)

    def _describe(self, along: Axis, measures: bool = False) -> tuple[dict[str, Parameter], Fields]:
        """The parameters of `runs.h`, and the fields of its `Tensors`."""
        result, (tensors, post) = self.problem.result, self.tensors_for(measures)
        overflows_cache = 2 * result.nbytes >= self.plan.facts.usable_cache_bytes
        has_whole_lines = along.length * result.dtype.itemsize % _LINE_BYTES == 0
        parameters: dict[str, Parameter] = {
            name: f"Operand<{cpp_type(tensor.dtype)}, {tasks.step(stride)}>" if tensor else "Absent"
            for (name, tensor), stride in zip(tensors.items(), along.strides, strict=False)
        }
        parameters |= {
            "Post": post.cpp_type,
            "STREAMING": overflows_cache and has_whole_lines and not measures,
        }
        fields: Fields = {name.lower(): {"data": tensor} for name, tensor in tensors.items()}
        return parameters, fields | {"post": post.fields}
