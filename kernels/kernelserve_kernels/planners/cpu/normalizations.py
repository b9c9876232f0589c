"""The choice of a kernel for a normalization, and its launches.

The arithmetic for a contiguous row depends on its length alone: streaming and splitting, which
depend on the number of rows, change no bit of the result.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Axis, Descriptor, ceil_div, merge_axes, split_axes
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.normalizations import Norm, Normalization
from kernelserve_kernels.ir.plan import Fields, Kernel, Plan
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.planners.cpu import tasks
from kernelserve_kernels.planners.gathers import gather, repays_transposing
from kernelserve_kernels.planners.quantization import solve_in_stages
from kernelserve_kernels.planners.registry import Pinned, Planner, register

# Each instance's method, and whether its output bypasses the caches. Every instance runs every
# problem: one that it cannot pack or split is taken row by row.
_INSTANCES = {
    f"cpu_{method}{'_streaming' * streaming}": (method, streaming)
    for method in ("packed", "rows", "split", "columns")
    for streaming in (False, True)
}

_TENSORS = ("x", "residual", "gamma", "beta", "y", "sum", "mean", "inv_std")
_AT_GAMMA = 2  # as in normalize.h
_PART = 32768  # positions, as in normalize.h
_UNROLLED = range(16, 65, 16)  # rows of a few whole vectors, whose loops cost more than their work
_SUMMARY_WORDS = 4
_WHOLE_SLICES, _MEASURE_PARTS = range(2)  # The other phases follow, as in normalize.h.
_REPAIR_PASSES = 4  # as in normalize_rescaled.h
_REPAIR_EFFORT = 8  # A repair works on one element at a time.
_ROW_BLOCK, _COLUMN_BLOCK = 8192, 128  # the longest BLOCK of each kernel
_LINE_BYTES = 64
_TILE_BYTES = 512  # of accumulators, as in normalize_columns.cpp
_LARGEST_GROUP = _TILE_BYTES // 8
_NARROW = 9  # Up to this many columns are quicker one by one, unless they are few elements long.
_TALLEST_CACHED = 16384  # A taller matrix would come from memory again for each column.
_WIDEST_FOLDED = 16
_LEAST_FOLDED = 3072  # elements of a matrix. Fewer do not repay merging its folded rows.


class _Traversal(NamedTuple):
    """A problem as a kernel walks it. normalize_columns.cpp explains `group_size` and `cycle`."""

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    group_size: int = 1
    cycle: int = 0

    @property
    def width(self) -> int:
        """How many slices lie side by side in x, if they are the columns of a narrow matrix."""
        across, along = self.kept[-1], self.reduced[-1]
        is_narrow = 1 < across.length <= _NARROW and across.strides[0] == 1 != along.strides[0]
        return across.length if is_narrow else 1

    @property
    def are_dense(self) -> list[bool]:
        """For each operand, whether the rows of a matrix lie end to end."""
        across, along = self.kept[-1], self.reduced[-1]
        steps = zip(across.strides, along.strides, strict=True)
        return [each == (1, across.length) for each in steps]


@register(Normalization, "cpu")
class CpuNormalizations(Planner[Normalization]):
    def solve(self, plan: Plan, problem: Normalization, instance: Pinned) -> str:
        problem = _untransposed(plan, problem)
        name = tasks.known_instance(instance or _candidates(problem, plan.facts)[0], _INSTANCES)
        method, streaming = _INSTANCES[name]
        if not _can_quantize(problem, method):
            return solve_in_stages(plan, problem, name)
        _add_launches(plan, problem, method, streaming)
        return name

    def instances(self) -> dict[str, dict[str, Any]]:
        return {name: {"plan": how, "streaming": on} for name, (how, on) in _INSTANCES.items()}

    def candidates(self, problem: Normalization, facts: Facts) -> list[str]:
        return _candidates(_untransposed(Plan(facts), problem), facts)


def _untransposed(plan: Plan, problem: Normalization) -> Normalization:
    def readable(tensor: Descriptor) -> Descriptor:
        return gather(plan, View.of(tensor)) if repays_transposing(tensor) else tensor

    residual = problem.residual and readable(problem.residual)
    return replace(problem, x=readable(problem.x), residual=residual)


def _can_quantize(problem: Normalization, method: str) -> bool:
    """Whether the problem's scales, if it has any, are as `write_quantized` needs them."""
    if (quantizer := problem.quantizer) is None:
        return True
    if not quantizer.follows(problem.axes):
        return False
    if quantizer.is_given and quantizer.group_size is None:
        return True
    longest = min(_PART, _longest_span(problem, "rows", 1, _REPAIR_EFFORT + problem.post.effort))
    return method != "columns" and len(_axes(problem)[1]) == 1 and problem.length <= longest


def _candidates(problem: Normalization, facts: Facts) -> list[str]:
    kept, reduced, group_size, _ = traversal = _column_traversal(problem)
    slices = problem.x.size // problem.length
    across, along = kept[-1], reduced[-1]
    by_row = ["packed" if problem.length <= tasks.LONGEST_PACKED else "rows"]
    if problem.length > _PART:
        # A split row is read from memory twice. On one core, the second read may hit the cache.
        is_scarce = slices < 4 * facts.compute_units
        by_row = ["split", "rows"] if is_scarce else ["rows", "split"]
    if group_size > 1 or _fold(problem, traversal) > 1:
        methods = ["columns", *by_row]
    elif along.strides[0] == 1 or across.strides[-1] != 1:
        methods = by_row
    else:
        is_cached = across.length <= problem.length <= _TALLEST_CACHED
        is_narrow = across.length <= (_NARROW if is_cached else tasks.SHORT_AXIS)
        methods = [*by_row, "columns"] if is_narrow else ["columns", *by_row]

    row_bytes = (across if methods[0] == "columns" else along).length * problem.y.dtype.itemsize
    has_whole_lines = row_bytes % _LINE_BYTES == 0 or row_bytes >= 16 * _LINE_BYTES
    overflows_cache = problem.x.nbytes + problem.y.nbytes >= facts.usable_cache_bytes
    streams = overflows_cache and has_whole_lines
    return [f"cpu_{how}{'_streaming' * on}" for how in methods for on in (streams, not streams)]


def _add_launches(plan: Plan, problem: Normalization, method: str, streaming: bool) -> None:
    traversal = _column_traversal(problem) if method == "columns" else _Traversal(*_axes(problem))
    length = problem.length // traversal.group_size
    slices = problem.x.size // length
    itemsize = problem.x.dtype.itemsize
    source, tile = "rows", 1
    if method == "columns" and _fold(problem, traversal) > 1:
        source, tile = "columns", traversal.kept[-1].length
    elif method == "columns":
        share = slices // plan.facts.compute_units // 32 * 32
        width = min(max(share, 32, traversal.group_size), _TILE_BYTES // problem.acc.itemsize)
        source, tile = "columns", width - width % traversal.group_size
    elif method == "packed" and _has_matrices(problem, traversal):
        source, tile = "matrices", 32 * traversal.width
    elif method == "packed" and length <= tasks.LONGEST_PACKED:
        source, tile = "packed", 32
    along = (traversal.kept if source == "columns" else traversal.reduced)[-1]
    plan.expect_slowness(lanes := tasks.lanes_per_element(along.length))
    effort = _REPAIR_EFFORT + problem.post.effort

    parts, span = ceil_div(length, _PART), _longest_span(problem, source, lanes, effort)
    shared = tasks.slices_per_task(parts, _PART * tile * itemsize, _PART * tile * lanes) * _PART
    partials, repairs, repair_spans = None, None, 0
    if length <= span and (method != "split" or parts == 1):
        each = tasks.slices_per_task(slices, length * itemsize, length * lanes * effort, tile)
        spans = [length]
    elif problem.norm is Norm.NONE:  # There is nothing to measure, or to repair.
        each, spans = tile, [min(shared, span)]
    else:
        partials = plan.allocate("summaries", DType.FLOAT64, (slices, parts, _SUMMARY_WORDS))
        each, spans = tile, [shared, length, min(shared, span)]
    if partials and length > span:  # Even a repair is then shared among tasks.
        measured = _longest_span(problem, source, lanes, _REPAIR_EFFORT)
        repair_spans = ceil_div(length, measured)
        shape = (slices // traversal.group_size, _REPAIR_PASSES, repair_spans)
        repairs = plan.allocate("repairs", DType.FLOAT64, shape)
        spans += [*[measured, length] * _REPAIR_PASSES, span]

    kernel, quantizer = _kernel(problem, traversal, source, streaming), problem.quantizer
    indices = [f"AT_{operand}" for operand in _operands(problem)]
    fields: Fields = {
        **{name: getattr(problem, name) for name in _TENSORS},
        "epsilon": float(problem.epsilon),
        "post": problem.post.fields,
        "smooth": quantizer.smooth if quantizer else None,
        "scale": quantizer.scale if quantizer else None,
        "qmax": quantizer.qmax if quantizer else 0.0,
        "scale_span": (quantizer and quantizer.group_size) or problem.x.size,
        "scale_stride": quantizer.group_stride if quantizer else 0,
        "partials": partials,
        "repairs": repairs,
        "repair_spans": repair_spans,
        "length": length,
        "slices": slices,
        "slices_per_task": each,
        "group_size": traversal.group_size,
        **tasks.axes_fields(traversal.kept, traversal.reduced, indices),
    }
    for phase, span in enumerate(spans, _MEASURE_PARTS if partials else _WHOLE_SLICES):
        blocks = ceil_div(slices, each) * ceil_div(length, span)
        plan.launch(kernel, blocks, first_block=0, phase=phase, span=span, **fields)


def _longest_span(problem: Normalization, source: str, lanes: int, effort: int) -> int:
    """How much of a slice one task may take. It shapes a repair's bits, so no count affects it."""
    block, width = _ROW_BLOCK, lanes
    if source == "columns":  # as if every tile were full
        block, width = _COLUMN_BLOCK, _TILE_BYTES // problem.acc.itemsize
    return max(tasks.MOST_EFFORT // (block * width * effort), 1) * block


def _operands(problem: Normalization) -> dict[str, Descriptor | None]:
    """The tensors that have strides, in the order of `OperandIndex`."""
    first = {name.upper(): getattr(problem, name) for name in ("x", "residual", "gamma", "beta")}
    if quantizer := problem.quantizer:
        first |= {"SMOOTH": quantizer.smooth, "SCALE": quantizer.scale}
    return first | {"Y": problem.y}


def _axes(problem: Normalization) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """The axes of `_operands`. An absent operand borrows y's strides, so it blocks no merge."""
    operands = [operand or problem.y for operand in _operands(problem).values()]
    return split_axes(operands, problem.axes)


def _column_traversal(problem: Normalization) -> _Traversal:
    """To fill the vectors, a short last axis is merged into the kept axis before it."""
    kept, reduced = _axes(problem)
    across, members = kept[-1], reduced[-1]
    weights = [at for at, each in enumerate((problem.gamma, problem.beta), _AT_GAMMA) if each]
    share_weights = {(across.strides[at], members.strides[at]) for at in weights} == {(0, 1)}
    cycle = members.length if share_weights and members.length <= tasks.SHORT_AXIS else 0
    if cycle:  # The kernel repeats the weights itself, so their strides need not block the merge.
        strides = (0 if at in weights else stride for at, stride in enumerate(members.strides))
        members = Axis(members.length, tuple(strides))
    channels = merge_axes([across, members])
    has_many_runs = members.length <= tasks.SHORT_AXIS and problem.length >= 16 * members.length
    is_grouped = (
        (problem.length > tasks.LONGEST_PACKED or has_many_runs)
        and members.length <= _LARGEST_GROUP
        and members.strides[0] == 1
        and across.length > 1
        and len(channels) == 1
        and problem.inv_std is None  # The kernel would write one for each member.
    )
    if not is_grouped:
        return _Traversal(kept, reduced)
    return _Traversal((*kept[:-1], *channels), reduced[:-1], members.length, cycle)


def _fold(problem: Normalization, traversal: _Traversal) -> int:
    """FOLD of normalize_columns.cpp. It is a power of two, so that it divides a part."""
    across, (along, *others) = traversal.kept[-1], traversal.reduced
    are_dense = traversal.are_dense
    del are_dense[_AT_GAMMA : _AT_GAMMA + 2]  # The kernel can fold gamma and beta itself.
    is_tall = 1 < across.length <= _WIDEST_FOLDED and across.length * along.length >= _LEAST_FOLDED
    if not (all(are_dense) and is_tall) or others or problem.quantizer:
        return 1
    return _TILE_BYTES // problem.acc.itemsize >> (across.length - 1).bit_length()


def _has_matrices(problem: Normalization, traversal: _Traversal) -> bool:
    """Very short rows count however far apart they lie, so that their bits stay the same."""
    along, *others = traversal.reduced
    if others:
        return False
    if traversal.width == 1:
        return along.length <= tasks.SHORT_AXIS and along.strides[0] == 1
    is_small = along.length <= tasks.LONGEST_PACKED
    return is_small and len(traversal.kept) > 1 and _adjoin(problem, traversal)


def _adjoin(problem: Normalization, traversal: _Traversal) -> bool:
    """ADJOINING of normalize_matrices.cpp."""
    weights = [each for each in (problem.gamma, problem.beta) if each]
    if problem.quantizer or any(
        axis.length > 1 and axis.strides[0]
        for each in weights
        for axis in split_axes([each], problem.axes)[0]
    ):
        return False
    kept, reduced = _axes(replace(problem, gamma=None, beta=None))
    axes = [kept[-2], *reduced, kept[-1]] if traversal.width > 1 else [kept[-1], *reduced]
    return [set(run.strides) for run in merge_axes(axes)] == [{1}]


def _kernel(problem: Normalization, traversal: _Traversal, source: str, streaming: bool) -> Kernel:
    kept, reduced, group_size, cycle = traversal
    width = traversal.width if source == "matrices" else 1
    fold = _fold(problem, traversal) if source == "columns" else 1
    along, is_flat = (kept if source == "columns" or width > 1 else reduced)[-1], len(reduced) == 1
    is_short = source == "packed" and is_flat and along.strides[-1] == 1
    has_short_runs = source != "columns" and not is_flat and along.length <= tasks.SHORT_AXIS
    steps = {"SMOOTH": 0, "SCALE": 0} | dict(zip(_operands(problem), along.strides, strict=True))
    if is_adjoining := source == "matrices" and _adjoin(problem, traversal):
        steps |= {"GAMMA": 0, "BETA": 0}
    quantizer = problem.quantizer
    smooth, scale = (quantizer.smooth, quantizer.scale) if quantizer else (None, None)
    if quantizer and quantizer.group_size:
        is_short = False
    return Kernel.of(
        f"cpu/normalize_{source}.cpp",
        Norm=problem.norm.value,
        X=problem.x.dtype,
        Y=problem.y.dtype,
        Acc=problem.acc,
        Gamma=(problem.gamma or problem.x).dtype,
        Beta=(problem.beta or problem.x).dtype,
        Smooth=(smooth or problem.x).dtype,
        Scale=(scale or problem.x).dtype,
        Post=problem.post.cpp_type,
        HAS_RESIDUAL=problem.residual is not None,
        HAS_GAMMA=problem.gamma is not None,
        HAS_BETA=problem.beta is not None,
        HAS_MEAN=problem.mean is not None,
        HAS_SMOOTH=smooth is not None,
        QUANTIZES=quantizer is not None,
        GIVEN_SCALE=quantizer is not None and quantizer.is_given,
        STREAMING=streaming,
        LENGTH=problem.length if is_short and problem.length in _UNROLLED else 0,
        FLAT=is_flat,
        SHORT_RUN=along.length if has_short_runs else 0,
        GROUPED=group_size > 1,
        CYCLE=cycle,
        FOLD=fold,
        FOLDS_WEIGHTS=fold > 1 and not all(traversal.are_dense),
        MATRIX_WIDTH=width,
        ADJOINING=is_adjoining,
        **{f"{operand}_STEP": tasks.step(stride) for operand, stride in steps.items()},
    )
