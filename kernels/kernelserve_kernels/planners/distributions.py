"""Launches for histograms and quantiles. GPUs and the CPU run the same kernels, in other sizes."""

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Self

from kernelserve_api.dtypes import DType
from kernelserve_api.requests.distributions import MAX_QUANTILES
from kernelserve_kernels.ir.descriptor import Descriptor, ceil_div
from kernelserve_kernels.ir.distributions import Histogram, Quantile
from kernelserve_kernels.ir.plan import Fields, Kernel, Parameter, Plan
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.planners.gathers import fill, gather
from kernelserve_kernels.planners.gpu.geometry import ceil_power_of_two, clamp
from kernelserve_kernels.planners.registry import SingleInstancePlanner, register


class _Block(NamedTuple):
    """A block of `distribution/block.h`. Its work is counted in elements."""

    threads: int
    counters: int
    least_work: int
    most_work: int


_BLOCKS = {"gpu": _Block(256, 8192, 2**13, 2**18), "cpu": _Block(1, 65_536, 2**15, 2**20)}
_BLOCKS_PER_UNIT = 24
_ELEMENTS_PER_COUNTER = 16  # in a part of a slice, to repay adding its counters to the totals
_ELEMENTS_PER_THREAD = 8
_QUANTILES_PER_LAUNCH = 16  # whose counters fill a GPU's shared memory
_COUNTERS_PER_QUANTILE = 2 * 256
_SORTED_PER_QUANTILE = 512  # the length at which sorting takes as long as selecting
_LONGEST_SORTED = 4096
_MOST_LANES = 16
_LINE = 128  # elements, so that parts start at whole cache lines if their slice does
_ROUNDS_UP = {"linear": [0, 1], "lower": [0, 0], "higher": [1, 1]}


@dataclass(frozen=True, slots=True)
class _Slices:
    """A matrix with a row for each slice, and how blocks share it: `Slices` in the kernels."""

    x: Descriptor
    count: int
    stride: int
    length: int
    step: int
    repeats: int
    per_block: int = 1
    parts: int = 1
    part_length: int = 0

    @classmethod
    def of(cls, plan: Plan, x: Descriptor, axes: tuple[int, ...], any_step_up_to: int = 1) -> Self:
        """`x` is copied unless it is such a matrix already, and its long rows are contiguous."""
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        count = prod(x.shape[axis] for axis in kept)
        if x.size == 0:
            return cls(x, count, 0, 0, 1, 1)
        # The order within a slice does not matter, and a broadcast only weights its elements.
        repeated = [axis for axis in axes if x.strides[axis] == 0]
        inner = sorted(set(axes) - set(repeated), key=lambda axis: -abs(x.strides[axis]))
        picks = [range(1 if at in repeated else length) for at, length in enumerate(x.shape)]
        view = View.of(x).slice(picks).permute([*kept, *inner, *repeated])
        length = view.top.size // count
        matrix = view.reshape([count, length]).descriptor()
        if matrix is None or (matrix.strides[1] != 1 and length > any_step_up_to):
            matrix = Descriptor.contiguous(gather(plan, view).buffer, x.dtype, (count, length))
        stride, step = matrix.strides
        return cls(matrix, count, stride, length, step, x.size // matrix.size)

    def shared_out(self, plan: Plan, counters: int, together: int = 1) -> Self:
        """Each slice has so many `counters`, and a block works on `together` slices at a time."""
        block, slice_work = _BLOCKS[plan.facts.family], self.length + counters
        even = self.count * slice_work // (_BLOCKS_PER_UNIT * plan.facts.compute_units)
        work = clamp(even, block.least_work, block.most_work)
        part_length = max(work, _ELEMENTS_PER_COUNTER * counters) // _LINE * _LINE
        parts = ceil_div(self.length, part_length)
        if parts > 1:
            return replace(self, parts=parts, part_length=part_length)
        per_block = together * max(work // (slice_work * together), 1)
        return replace(self, per_block=per_block, part_length=part_length)

    @property
    def blocks(self) -> int:
        return ceil_div(self.count, self.per_block) * self.parts

    @property
    def fields(self) -> Fields:
        return {name: getattr(self, name) for name in self.__slots__}


@register(Histogram, "cpu")
@register(Histogram, "gpu")
class Histograms(SingleInstancePlanner[Histogram]):
    instance = "count"

    def launch(self, plan: Plan, problem: Histogram) -> None:
        block, bins = _BLOCKS[plan.facts.family], problem.edges.size - 1
        slices = _Slices.of(plan, problem.x, problem.axes)
        windows = ceil_div(bins, block.counters)
        by_length = slices.length // _ELEMENTS_PER_THREAD
        by_room = ceil_div(block.threads, max(block.counters // bins, 1))
        team = min(ceil_power_of_two(max(by_length, by_room)), block.threads)
        slices = slices.shared_out(plan, min(bins, block.counters), block.threads // team)
        if slices.parts > 1:
            fill(plan, problem.counts, 0)
        low, high = problem.range
        is_found = isinstance(low, Descriptor)
        plan.expect_slowness(8 * windows)
        plan.launch(
            _kernel(plan, "histogram", slices.x.dtype, DType.FLOAT64, COUNTERS=block.counters),
            max(slices.blocks * windows, 1),
            block.threads,
            first_block=0,
            slices=slices.fields,
            team=team,
            windows=windows,
            bins=bins,
            low=0.0 if is_found else low,
            high=0.0 if is_found else high,
            found_low=low if is_found else None,
            found_high=high if is_found else None,
            counts=problem.counts,
            edges=problem.edges,
        )


@register(Quantile, "cpu")
@register(Quantile, "gpu")
class Quantiles(SingleInstancePlanner[Quantile]):
    instance = "select"

    def launch(self, plan: Plan, problem: Quantile) -> None:
        longest_sorted = min(_SORTED_PER_QUANTILE * len(problem.shares), _LONGEST_SORTED)
        slices = _Slices.of(plan, problem.x, problem.axes, longest_sorted)
        plan.expect_slowness(32)
        if slices.length <= longest_sorted:
            _sort(plan, problem, slices)
            return
        for first in range(0, len(problem.shares), _QUANTILES_PER_LAUNCH):
            y = replace(problem.y, offset=first * slices.count)
            shares = problem.shares[first : first + _QUANTILES_PER_LAUNCH]
            _select(plan, replace(problem, y=y, shares=shares), slices)


def _sort(plan: Plan, problem: Quantile, slices: _Slices) -> None:
    threads = _BLOCKS[plan.facts.family].threads
    width = _LONGEST_SORTED // ceil_power_of_two(slices.length) if threads > 1 else 1
    width = min(width, ceil_power_of_two(slices.count))
    slices = slices.shared_out(plan, len(problem.shares), width if threads > 1 else _MOST_LANES)
    plan.launch(
        _quantile_kernel(plan, "sort", problem, GROUPS=_LONGEST_SORTED),
        slices.blocks,
        threads,
        first_block=0,
        slices=slices.fields,
        width_bits=width.bit_length() - 1,
        quantiles=_quantile_fields(problem),
    )


def _select(plan: Plan, problem: Quantile, slices: _Slices) -> None:
    passes, counters = _key_bytes(problem.x.dtype), len(problem.shares) * _COUNTERS_PER_QUANTILE
    kernel = _quantile_kernel(
        plan, "select", problem, PASSES=passes, MOST_RANKS=2 * _QUANTILES_PER_LAUNCH
    )
    slices = slices.shared_out(plan, counters)
    totals, launches = None, [slices]
    if slices.parts > 1:
        totals = plan.allocate("totals", DType.INT64, (slices.count, passes, counters))
        fill(plan, totals, 0)
        launches = [slices] * passes + [replace(slices, parts=1)]
    for number, shared in enumerate(launches):
        fields: Fields = {"slices": shared.fields, "totals": totals, "pass": number}
        plan.launch(
            kernel,
            shared.blocks,
            _BLOCKS[plan.facts.family].threads,
            first_block=0,
            **fields,
            quantiles=_quantile_fields(problem),
        )


def _key_bytes(dtype: DType) -> int:
    """How many leading bytes of a float it takes to hold any value of this type."""
    if dtype.is_float and dtype is not DType.FLOAT16:
        return max(dtype.itemsize, 2)
    return {1: 2, 2: 3, 4: 6, 8: 8}[dtype.itemsize]


def _quantile_fields(problem: Quantile) -> Fields:
    return {
        "y": problem.y,
        "propagates_nan": int(problem.propagate_nan),
        "rounds_up": [*_ROUNDS_UP[problem.method]],
        "count": len(problem.shares),
        "shares": [*problem.shares, *[0.0] * (MAX_QUANTILES - len(problem.shares))],
    }


def _quantile_kernel(plan: Plan, name: str, problem: Quantile, **parameters: Parameter) -> Kernel:
    x = problem.x.dtype
    value = DType.FLOAT64 if x.as_float is DType.FLOAT64 else DType.FLOAT32
    return _kernel(
        plan, name, x, value, Y=problem.y.dtype, MOST_QUANTILES=MAX_QUANTILES, **parameters
    )


def _kernel(plan: Plan, name: str, x: DType, value: DType, **parameters: Parameter) -> Kernel:
    threads = _BLOCKS[plan.facts.family].threads
    sizes = {"THREADS": threads, "WAVE": min(plan.facts.wave_size, threads)}
    return Kernel.of(f"distribution/{name}.hip", X=x, Value=value, **sizes, **parameters)
