"""Launches for a reduction: one pass along rows or down columns, and one over partials if split."""

from dataclasses import asdict
from math import gcd

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest
from kernelserve_kernels.ir.descriptor import Descriptor, ceil_div, cpp_type
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Fields, Kernel, Parameter, Plan, tuple_fields, tuple_type
from kernelserve_kernels.ir.problems import Reduction
from kernelserve_kernels.planners.gpu import schedules
from kernelserve_kernels.planners.gpu.geometry import (
    ALONG_K,
    ALONG_M,
    BLOCK,
    MAX_TERMS,
    Layout,
    clamp,
    divisor,
)
from kernelserve_kernels.planners.gpu.schedules import ColumnSchedule, RowSchedule, SlabSchedule
from kernelserve_kernels.planners.gpu.traversals import (
    ColumnTraversal,
    RowTraversal,
    SlabTraversal,
    Traversal,
)
from kernelserve_kernels.planners.reducers import output_fields, output_parameters, reducer
from kernelserve_kernels.planners.registry import Pinned, Planner, register

# These limits on a thread's work bound the rounding error, and keep a block's sum of bytes within
# an i32. A slice that would exceed them is split into more parts than its instance asks for.
_MAX_ROW_STEPS = 64
_MAX_ROW_TERMS = 4096


@register(Reduction, "gpu")
class GpuReductions(Planner[Reduction]):
    def solve(self, plan: Plan, problem: Reduction, instance: Pinned) -> str:
        candidates = schedules.candidate_schedules(problem, plan.facts)
        schedule = schedules.pinned_schedule(str(instance)) if instance else next(candidates)
        launches = _Launches(plan, problem)
        match schedule:
            case RowSchedule():
                launches.reduce_rows(schedule, RowTraversal.of(problem))
            case ColumnSchedule():
                launches.reduce_columns(schedule, ColumnTraversal.of(problem))
            case SlabSchedule():
                launches.reduce_slabs(schedule, SlabTraversal.of(problem))
        return schedule.name

    def instances(self) -> dict[str, dict[str, int]]:
        return {schedule.name: asdict(schedule) for schedule in schedules.LISTED_SCHEDULES}

    def candidates(self, problem: Reduction, facts: Facts) -> list[str]:
        candidates = schedules.candidate_schedules(problem, facts)
        return list(dict.fromkeys(schedule.name for schedule in candidates))


class _Launches:
    def __init__(self, plan: Plan, problem: Reduction) -> None:
        self._plan, self._problem = plan, problem
        self._reducer = reducer(problem, "gpu")
        # Threads past a slice's end count positions too, so an i32 needs room to spare.
        is_narrow = problem.indices is None or problem.length < 2**30
        self._position = DType.INT32 if is_narrow else DType.INT64
        index_bytes = self._position.itemsize if problem.indices else 0
        self._state_bytes = self._reducer.state_bytes(self._reducer.acc, index_bytes)
        self._longest_run = _MAX_ROW_TERMS if self._reducer.takes_long_runs else MAX_TERMS

    def reduce_rows(self, schedule: RowSchedule, rows: RowTraversal) -> None:
        vector = schedule.vector(rows)
        # Describe and compare add all of a thread's terms in one run.
        most_terms = self._longest_run if self._problem.outputs else _MAX_ROW_TERMS
        most_steps = clamp(most_terms // (vector * schedule.unroll), 1, _MAX_ROW_STEPS)
        parts, part_steps = _divide(schedule.steps(rows), schedule.parts, most_steps)
        partials = self._allocate_partials(parts)
        operands, fields = self._operands(rows, ALONG_K, vector, is_peeled=vector > rows.vector)
        kernel = self._first_pass(
            "rows",
            schedule.block,
            Operands=operands,
            TEAM=schedule.team,
            ROWS=schedule.rows,
            UNROLL=schedule.unroll,
            VECTOR=vector,
            PEEL=vector > rows.vector,
            SPLIT=parts > 1,
            LOOP=parts > 1 or part_steps > 1,
        )
        self._plan.launch(
            kernel,
            schedule.groups(rows) * parts,
            schedule.block,
            first_block=0,
            **fields,
            slices=rows.kept.size,
            parts=divisor(parts),
            part_vectors=part_steps * schedule.team * schedule.unroll,
            partials=partials,
        )
        self._combine(partials)

    def reduce_columns(self, schedule: ColumnSchedule, columns: ColumnTraversal) -> None:
        most_steps = self._longest_run // schedule.unroll
        parts, part_steps = _divide(schedule.steps(columns), schedule.parts, most_steps)
        partials = self._allocate_partials(parts * columns.interleave)
        kept, slices, members = columns.kept, columns.slices, columns.members
        operands, fields = self._operands(columns, ALONG_M, columns.vector)
        kernel = self._first_pass(
            "columns",
            BLOCK,
            Operands=operands,
            Slices=slices.cpp_type(1),
            Members=members.cpp_type(0),
            DEPTH=schedule.depth,
            UNROLL=schedule.unroll,
            VECTOR=columns.vector,
            SPLIT=partials is not None,
            RAGGED=columns.is_ragged,
            PACKED_OUTPUT=slices.axes == ((kept.size, 1),) and not self._problem.outputs,
        )
        tiles = schedule.groups(columns)
        self._plan.launch(
            kernel,
            tiles * parts,
            BLOCK,
            first_block=0,
            **fields,
            slices=slices.fields,
            members=members.fields,
            columns=kept.size,
            rows=columns.reduced.size,
            interleave=columns.interleave,
            column_tiles=divisor(tiles),
            parts=parts,
            part_rows=part_steps * schedule.depth * schedule.unroll,
            partials=partials,
        )
        self._combine(partials)

    def reduce_slabs(self, schedule: SlabSchedule, slabs: SlabTraversal | None) -> None:
        problem = self._problem
        if slabs is None:
            raise InvalidRequest(
                f"instance {schedule.name!r} takes only short slices of a contiguous tensor, "
                f"and not axes {list(problem.axes)} of this one, of shape {list(problem.x.shape)}",
                field="instance",
            )
        slab = slabs.rows * slabs.width
        block_slabs = BLOCK * schedule.unroll // slab * slabs.vector
        operands, fields = self._operands(slabs, ALONG_K if slabs.width == 1 else ALONG_M, 1)
        kernel = self._first_pass(
            "slabs", BLOCK, Operands=operands, UNROLL=schedule.unroll, VECTOR=slabs.vector
        )
        self._plan.launch(
            kernel,
            ceil_div(slabs.slabs, block_slabs),
            BLOCK,
            first_block=0,
            **fields,
            elements=problem.x.size,
            slices=problem.y.size,
            block_elements=block_slabs * slab,
            block_slices=block_slabs * slabs.width,
        )

    def _combine(self, partials: Descriptor | None) -> None:
        if partials is None:
            return
        slices, parts, _ = partials.shape
        team = next((team for team in (4, 32, 256) if parts <= 8 * team), 1024)
        block = max(team, BLOCK)
        kernel = self._kernel("combine", block, TEAM=team, Total=self._reducer.total)
        blocks, output = ceil_div(slices, block // team), output_fields(self._problem)
        self._plan.launch(
            kernel, blocks, block, output=output, slices=slices, parts=parts, partials=partials
        )

    def _allocate_partials(self, parts: int) -> Descriptor | None:
        if parts == 1:
            return None
        shape = (self._problem.y.size, parts, self._state_bytes)
        return self._plan.allocate("partials", DType.UINT8, shape)

    def _first_pass(self, name: str, block: int, **parameters: Parameter) -> Kernel:
        pre, streams = self._problem.pre, not schedules.fits_cache(self._problem, self._plan.facts)
        return self._kernel(name, block, Pre=pre.cpp_type, STREAMS=streams, **parameters)

    def _kernel(self, name: str, block: int, **parameters: Parameter) -> Kernel:
        return Kernel.of(
            f"gpu/reduce/{name}.hip",
            WAVE=self._plan.facts.wave_size,
            BLOCK=block,
            Op=self._reducer.op,
            Acc=self._reducer.acc,
            Position=self._position,
            STATE_BYTES=self._state_bytes,
            INDEXED=self._problem.indices is not None,
            **output_parameters(self._problem),
            **parameters,
        )

    def _operands(
        self, axes: Traversal, dim: int, vector: int, *, is_peeled: bool = False
    ) -> tuple[str, Fields]:
        """The type of the operands, for vectors along `dim`, and the `input` and the `output`."""
        problem, types, fields = self._problem, list[str](), list[Fields]()
        for at, tensor in enumerate(problem.operands):
            kept, reduced = Layout.along(axes.kept_axes, at), Layout.along(axes.reduced_axes, at)
            along, across = (reduced, kept) if dim == ALONG_K else (kept, reduced)
            if at == 0:
                size = vector
            elif is_peeled:
                size = vector if _follows_peeled(axes, at, problem.x, tensor, vector) else 1
            elif along.step == 0:
                size = gcd(vector, along.run)
            else:
                size = along.vector_size(vector, across, tensor.offset)
            # Only the later operands are likely to be broadcast, and gain from knowing it.
            zero = (0,) if at else ()
            steps = (zero, (1, *zero)) if dim == ALONG_K else ((1, *zero), zero)
            layouts = f"{kept.cpp_type(*steps[0])}, {reduced.cpp_type(*steps[1])}"
            types.append(f"Operand<{cpp_type(tensor.dtype)}, {layouts}, {dim}, {size}>")
            fields.append({"data": tensor, "rows": kept.fields, "columns": reduced.fields})
        inputs: Fields = {"operands": tuple_fields(fields), "pre": problem.pre.fields}
        return tuple_type(types), {"input": inputs, "output": output_fields(problem)}


def _follows_peeled(axes: Traversal, at: int, x: Descriptor, other: Descriptor, size: int) -> bool:
    """Whether the operand `at` has whole, aligned vectors of `size` wherever x has."""
    reduced = Layout.along(axes.reduced_axes, at)
    gaps = (strides[at] - strides[0] for _, strides in axes.kept_axes)
    is_aligned = reduced.step == 1 and gcd(size, other.offset - x.offset, *gaps) == size
    return len(reduced.axes) == 1 and (reduced.step == 0 or is_aligned)


def _divide(steps: int, wanted_parts: int, most_steps: int) -> tuple[int, int]:
    """The number of parts, none of them empty, and the steps in each."""
    steps = max(steps, 1)
    part_steps = min(ceil_div(steps, wanted_parts), most_steps)
    return ceil_div(steps, part_steps), part_steps
