"""The choice of a kernel for a reduction, and its launches."""

from dataclasses import replace
from math import prod
from operator import mul
from typing import Any, NamedTuple

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Axis, ceil_div, cpp_type, merge_axes, split_axes
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Kernel, Plan, tuple_fields, tuple_type
from kernelserve_kernels.ir.problems import Reduction, Statistic
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.planners import reducers
from kernelserve_kernels.planners.cpu import tasks
from kernelserve_kernels.planners.gathers import gather, repays_transposing
from kernelserve_kernels.planners.registry import Pinned, Planner, register

# Each instance's method, and whether several tasks share a long slice. Every instance runs every
# problem: rows that it cannot take together are taken one by one.
_INSTANCES = {
    "cpu_packed": ("packed", False),
    "cpu_interleaved": ("interleaved", False),
    "cpu_rows": ("rows", False),
    "cpu_rows_split": ("rows", True),
    "cpu_columns": ("columns", False),
    "cpu_columns_split": ("columns", True),
}

_TILE = 2048  # elements in a line, as in reduce_columns.cpp
_NARROWEST_TILE = 32
_STREAMS = 4  # as in reduce_interleaved.cpp
_BEST_PACKED = 128
_FOLDED_WIDTH = 512
_WIDEST_MATRIX, _TALLEST_MATRIX = 16, 2048  # Taller ones are quicker folded.
_LEAST_PARTIAL_WORDS = 3
_BYTES_PER_PARTIAL = 1024  # of input, for each three words: that holds scratch under 2.5% of it
_STATISTIC_EFFORT = 4
_MOST_FLOAT64_STEPS = 2**19  # in a part, to bound the error of a sum that cannot be widened


class _Traversal(NamedTuple):
    """A problem as a kernel walks it. `fold` and `inner` are explained in reduce_columns.cpp."""

    source: str
    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    fold: int = 1
    inner: int = 1

    @property
    def steps(self) -> int:
        """The elements or lines of a slice, which parts divide among them."""
        return prod(axis.length for axis in self.reduced)

    @property
    def tile(self) -> int:
        """The slices that are best kept in one task."""
        if self.source == "columns":
            return min(self.kept[-1].length, _TILE // self.inner)
        if self.source == "matrices":
            return self.kept[-1].length * (_NARROWEST_TILE // self.kept[-1].length)
        return {"packed": 32, "interleaved": _STREAMS, "rows": 1}[self.source]

    @property
    def fewest_slices(self) -> int:
        """That a task can take. A line may be cut down to a vector or two, unless it is folded."""
        return min(self.tile, _NARROWEST_TILE) if self.fold == 1 else self.tile

    @property
    def along(self) -> Axis:
        """The axis that the vectors run along."""
        return (self.kept if self.source in ("columns", "matrices") else self.reduced)[-1]

    @property
    def lanes_per_element(self) -> int:
        return tasks.lanes_per_element(self.along.length * self.fold * self.inner)

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance in each operand between neighbouring lanes of a vector."""
        strides = self.along.strides
        return (1,) * len(strides) if self.inner > 1 else strides


@register(Reduction, "cpu")
class CpuReductions(Planner[Reduction]):
    def solve(self, plan: Plan, problem: Reduction, instance: Pinned) -> str:
        problem = _untransposed(plan, problem)
        name = tasks.known_instance(instance or _candidates(problem)[0], _INSTANCES)
        _add_launches(plan, problem, *_INSTANCES[name])
        return name

    def instances(self) -> dict[str, dict[str, Any]]:
        return {name: {"plan": how, "split": split} for name, (how, split) in _INSTANCES.items()}

    def candidates(self, problem: Reduction, facts: Facts) -> list[str]:
        return _candidates(_untransposed(Plan(facts), problem))


def _untransposed(plan: Plan, problem: Reduction) -> Reduction:
    """A transposed x is copied, unless the default instance can load whole vectors from it."""
    if repays_transposing(problem.x):
        method, _ = _INSTANCES[_candidates(problem)[0]]
        if _traversal(problem, method).strides[0] != 1:
            return replace(problem, x=gather(plan, View.of(problem.x)))
    return problem


def _candidates(problem: Reduction) -> list[str]:
    kept, reduced = _axes(problem)
    has_many = problem.y.size >= _STREAMS * tasks.TASKS // 2
    methods = ["interleaved", "rows"] if has_many else ["rows", "interleaved"]
    if _can_pack(reduced):
        methods.insert(0 if problem.length <= _BEST_PACKED else 1, "packed")
    across, along = abs(kept[-1].strides[0]), abs(reduced[-1].strides[0])
    if kept[-1].length > 1:
        is_nearer = problem.length == 1 or 0 < across < along or (along, across) == (0, 1)
        methods.insert(0 if is_nearer or _inner(kept, reduced) > 1 else len(methods), "columns")
    if _traversal(problem, "packed").source == "matrices":
        methods = ["packed", *(method for method in methods if method != "packed")]
    names = []
    for method in methods:
        can_split = f"cpu_{method}_split" in _INSTANCES
        if can_split and _parts(problem, _traversal(problem, method), least=1) > 1:
            names.append(f"cpu_{method}_split")
        names.append(f"cpu_{method}")
    return names


def _add_launches(plan: Plan, problem: Reduction, method: str, split: bool) -> None:
    traversal = _traversal(problem, method)
    slices = problem.y.size
    parts = _parts(problem, traversal, least=2) if split else 1
    parts = max(parts, _fewest_parts(problem, traversal))
    part_length = ceil_div(traversal.steps, parts)
    parts = ceil_div(traversal.steps, part_length) if part_length else 1  # so that none is empty
    words = _partial_words(problem)
    partials = plan.allocate("partials", DType.INT64, (parts, slices, words)) if parts > 1 else None
    kernel = _kernel(problem, traversal)
    sizes = [operand.dtype.itemsize for operand in problem.operands]
    kept, reduced = (
        [Axis(length, tuple(map(mul, strides, sizes))) for length, strides in axes]
        for axes in (traversal.kept, traversal.reduced)
    )

    def launch(is_combining: bool, each: int) -> None:
        plan.launch(
            kernel,
            ceil_div(slices, each) * (1 if is_combining else parts),
            first_block=0,
            is_combining=int(is_combining),
            operands=tuple_fields([{"data": each} for each in problem.operands]),
            output=reducers.output_fields(problem),
            pre=problem.pre.fields,
            partials=partials,
            slices=slices,
            slices_per_task=each,
            parts=parts,
            part_length=part_length,
            fold=traversal.fold,
            inner=traversal.inner,
            **tasks.axes_fields(kept, reduced, list(map(str, range(len(sizes))))),
        )

    part_bytes = problem.length * problem.element_bytes // parts
    plan.expect_slowness(_slowness(problem, traversal))
    effort = _slice_effort(problem, traversal) // parts + problem.post.effort
    fewest = traversal.fewest_slices
    tile = min(traversal.tile, max(tasks.MOST_EFFORT // (effort * fewest), 1) * fewest)
    launch(False, tasks.slices_per_task(slices, part_bytes, effort, tile))
    if parts > 1:
        effort = parts * words + problem.post.effort
        launch(True, tasks.slices_per_task(slices, parts * words * 8, effort))


def _axes(problem: Reduction) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    kept, reduced = split_axes(problem.operands, problem.axes)
    if problem.length == 0:
        return kept, (Axis(0, (1,) * len(problem.operands)),)
    if problem.indices is None:
        # No position is reported, so a slice may be read in the order in which it lies.
        by_stride = sorted(reduced, key=lambda axis: -abs(axis.strides[0]) or -problem.x.size)
        reduced = merge_axes(by_stride) or reduced
    return kept, reduced


def _can_pack(reduced: tuple[Axis, ...]) -> bool:
    return len(reduced) == 1 and reduced[0].length <= tasks.LONGEST_PACKED


def _matrices(problem: Reduction) -> _Traversal | None:
    """The traversal of reduce_matrices.cpp, if slices are the columns of many narrow matrices."""
    kept, reduced = _axes(problem)
    inner = _inner(kept, reduced)
    rows = reduced[:-1] if inner > 1 else reduced
    width, lines = kept[-1].length, prod(axis.length for axis in rows)
    is_dense = set(kept[-1].strides) == {inner} and set(rows[-1].strides) == {width * inner}
    is_small = 1 < width <= _WIDEST_MATRIX and lines <= _TALLEST_MATRIX
    # A slice's columns must share a vector, and the narrowest have 16 bytes.
    fewest_lanes = 2 if reducers.reducer(problem, "cpu").acc.endswith("64") else 4
    fits = is_dense and is_small and len(kept) > 1 and inner <= fewest_lanes
    return _Traversal("matrices", kept, rows, inner=inner) if fits else None


def _inner(kept: tuple[Axis, ...], reduced: tuple[Axis, ...]) -> int:
    """The length of a short last axis that is worth merging into each line, or else 1."""
    *outer, last = reduced
    is_dense = set(last.strides) == {1} and set(kept[-1].strides) == {last.length}
    is_short = 0 < last.length <= tasks.LONGEST_PACKED
    lines = prod(axis.length for axis in outer)
    enough = 2 if last.length <= tasks.SHORT_AXIS else min(last.length, 32)
    return last.length if is_dense and is_short and lines >= enough else 1


def _traversal(problem: Reduction, method: str) -> _Traversal:
    kept, reduced = _axes(problem)
    if method != "columns":
        matrices = _matrices(problem) if method == "packed" else None
        wanted = matrices or _Traversal(method, kept, reduced)
        is_packed = wanted.source == "packed"
        fits = _can_pack(reduced) if is_packed else _fewest_parts(problem, wanted) == 1
        return wanted if fits else _Traversal("rows", kept, reduced)
    inner = _inner(kept, reduced)
    if inner > 1:
        reduced = reduced[:-1]
    (*outer, rows), width = reduced, kept[-1].length * inner
    is_dense = (set(rows.strides), set(kept[-1].strides)) == ({width}, {inner})
    # Merging a line's accumulators costs as much as adding many lines to them.
    fold = min(_FOLDED_WIDTH // width, problem.length // inner // 128) if is_dense else 1
    if fold >= 16:
        fold -= fold % 16  # whole vectors
    # Only a slice's very last line may be short, so among several matrices it must be a divisor.
    while outer and fold > 1 and rows.length % fold:
        fold -= 1
    if fold > 1:
        lines = Axis(ceil_div(rows.length, fold), (width * fold,) * len(rows.strides))
        reduced = merge_axes([*outer, lines])
    return _Traversal("columns", kept, reduced, max(fold, 1), inner)


def _parts(problem: Reduction, traversal: _Traversal, least: int) -> int:
    """How many parts to cut each slice into, so that every core has work."""
    tiles = ceil_div(problem.y.size, traversal.tile)
    wanted = min(tasks.TASKS, problem.x.size * problem.element_bytes // tasks.TASK_BYTES) // tiles
    if traversal.source == "columns":
        wanted = min(wanted, traversal.steps // 128)
    least_bytes = _BYTES_PER_PARTIAL * _partial_words(problem) // _LEAST_PARTIAL_WORDS
    affordable = problem.length * problem.element_bytes // least_bytes
    return max(1, min(max(wanted, least), affordable, traversal.steps))


def _partial_words(problem: Reduction) -> int:
    reducer = reducers.reducer(problem, "cpu")
    state_bytes = reducer.state_bytes(reducer.total, 8 if problem.indices else 0)
    return max(state_bytes // 8, _LEAST_PARTIAL_WORDS)


def _slowness(problem: Reduction, traversal: _Traversal) -> int:
    reducing = _STATISTIC_EFFORT if isinstance(problem.op, Statistic) else 1
    return traversal.lanes_per_element * reducing


def _slice_effort(problem: Reduction, traversal: _Traversal) -> int:
    return problem.length * _slowness(problem, traversal) * problem.pre.effort


def _fewest_parts(problem: Reduction, traversal: _Traversal) -> int:
    """Whatever the instance, a task must be short, and a sum must stay within its bound."""
    effort = traversal.fewest_slices * _slice_effort(problem, traversal)
    is_float64 = problem.y.dtype is DType.FLOAT64
    accurate = ceil_div(traversal.steps, _MOST_FLOAT64_STEPS) if is_float64 else 1
    return max(1, accurate, ceil_div(effort, tasks.MOST_EFFORT))


def _kernel(problem: Reduction, traversal: _Traversal) -> Kernel:
    reducer, has_matrices = reducers.reducer(problem, "cpu"), traversal.source == "matrices"
    return Kernel.of(
        f"cpu/reduce_{traversal.source}.cpp",
        Operands=tuple_type(
            f"Operand<{cpp_type(operand.dtype)}, {at}, {tasks.step(traversal.strides[at])}>"
            for at, operand in enumerate(problem.operands)
        ),
        Op=reducer.op,
        Acc=reducer.acc,
        Total=reducer.total,
        Pre=problem.pre.cpp_type,
        Value=problem.dtype if problem.dtype.itemsize >= 4 else DType.INT32,
        STATE_BYTES=8 * _partial_words(problem),
        INDEXED=problem.indices is not None,
        WIDTH=traversal.along.length * traversal.inner if has_matrices else 0,
        INNER=traversal.inner if has_matrices else 0,
        **reducers.output_parameters(problem),
    )
