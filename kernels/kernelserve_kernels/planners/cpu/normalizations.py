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


class _Traversal(NamedTuple):
    """A problem as a kernel walks it. `group_size` is explained in normalize_columns.cpp."""

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    group_size: int = 1


@register(Normalization, "cpu")
class CpuNormalizations(Planner[Normalization]):
    def solve(self, plan: Plan, problem: Normalization, instance: Pinned) -> str:
        problem = _untransposed(plan, problem)
        name = tasks.known_instance(instance or _candidates(problem, plan.facts)[0], _INSTANCES)
        if not _can_quantize(problem, _INSTANCES[name][0]):
            return solve_in_stages(plan, problem, name)
        _add_launches(plan, problem, *_INSTANCES[name])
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
    kept, reduced, group_size = _column_traversal(problem)
    slices = problem.x.size // problem.length
    across, along = kept[-1], reduced[-1]
    by_row = ["packed" if problem.length <= tasks.LONGEST_PACKED else "rows"]
    if problem.length > _PART:
        # A split row is read from memory twice. On one core, the second read may hit the cache.
        is_scarce = slices < 4 * facts.compute_units
        by_row = ["split", "rows"] if is_scarce else ["rows", "split"]
    if group_size > 1:
        methods = ["columns", *by_row]
    elif along.strides[0] == 1 or across.strides[-1] != 1:
        methods = by_row
    else:
        methods = ["columns", *by_row] if across.length > 4 else [*by_row, "columns"]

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
    if method == "columns":
        share = slices // plan.facts.compute_units // 32 * 32
        width = min(max(share, 32, traversal.group_size), _TILE_BYTES // problem.acc.itemsize)
        source, tile = "columns", width - width % traversal.group_size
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
    channels = merge_axes([across, members])
    is_grouped = (
        problem.length > tasks.LONGEST_PACKED
        and members.length <= _LARGEST_GROUP
        and members.strides[0] == 1
        and across.length > 1
        and len(channels) == 1
        and problem.inv_std is None  # The kernel would write one for each member.
    )
    if not is_grouped:
        return _Traversal(kept, reduced)
    return _Traversal((*kept[:-1], *channels), reduced[:-1], members.length)


def _kernel(problem: Normalization, traversal: _Traversal, source: str, streaming: bool) -> Kernel:
    kept, reduced, group_size = traversal
    along, is_flat = (kept if source == "columns" else reduced)[-1], len(reduced) == 1
    is_short = source == "packed" and is_flat and along.strides[-1] == 1
    steps = {"SMOOTH": 0, "SCALE": 0} | dict(zip(_operands(problem), along.strides, strict=True))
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
        GROUPED=group_size > 1,
        **{f"{operand}_STEP": tasks.step(stride) for operand, stride in steps.items()},
    )
