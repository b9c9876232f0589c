"""The instances of the reduction kernels: their names, and which suits a problem."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_kernels.ir.descriptor import ceil_div
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.formulas import LONG_FORMULA
from kernelserve_kernels.ir.problems import Reduction, Statistic
from kernelserve_kernels.planners.gpu.geometry import BLOCK, VECTOR_BYTES, ceil_power_of_two, clamp
from kernelserve_kernels.planners.gpu.traversals import ColumnTraversal, RowTraversal, SlabTraversal

_MAX_LOADS = 16
_COLUMN_WIDTH = 32  # threads side by side
_NARROW_COLUMN_BYTES = 64
# How many blocks a split aims for. A row block writes one partial, so many small ones are cheap and
# balance well. A column block writes hundreds, so there are only as many as can run at once.
_ROW_BLOCKS_PER_UNIT = 32
_COLUMN_BLOCKS_PER_UNIT = 4
_COSTLY_ROW_BLOCKS_PER_UNIT = 8  # for describe and compare, whose merges are not cheap
_ENOUGH_BLOCKS_PER_UNIT = 6
_BUSY_THREADS_PER_UNIT = 448
_NARROWEST_DEPTH = 64  # four threads side by side


@dataclass(frozen=True, slots=True)
class RowSchedule:
    """`team` threads share a slice, or one of `parts` of it. Each loads `unroll` vectors at a time
    from each of `rows` slices."""

    team: int
    unroll: int
    rows: int
    parts: int = 1

    @property
    def block(self) -> int:
        return max(self.team, BLOCK)

    @property
    def name(self) -> str:
        kind = "threadwise" if self.team == 1 else f"blockwise_t{self.team}"
        return f"{_split_prefix(self.parts)}{kind}_u{self.unroll}_r{self.rows}"

    def vector(self, traversal: RowTraversal) -> int:
        """The vector size. Peeling a slice's unaligned ends needs a thread for each element."""
        peeled = traversal.peeled_vector
        return peeled if self.team >= peeled else traversal.vector

    def groups(self, traversal: RowTraversal) -> int:
        return ceil_div(traversal.kept.size, self.rows * self.block // self.team)

    def steps(self, traversal: RowTraversal) -> int:
        return ceil_div(traversal.reduced.size // self.vector(traversal), self.team * self.unroll)


@dataclass(frozen=True, slots=True)
class ColumnSchedule:
    """`depth` threads share a vector of columns, or one of `parts` of their rows. Each loads
    `unroll` rows at a time."""

    depth: int
    unroll: int
    parts: int = 1

    @property
    def name(self) -> str:
        return f"{_split_prefix(self.parts)}column_d{self.depth}_u{self.unroll}"

    def groups(self, traversal: ColumnTraversal) -> int:
        return ceil_div(traversal.kept.size // traversal.vector, BLOCK // self.depth)

    def steps(self, traversal: ColumnTraversal) -> int:
        return ceil_div(traversal.reduced.size, self.depth * self.unroll)


@dataclass(frozen=True, slots=True)
class SlabSchedule:
    """A block stages small slabs in shared memory, `unroll` vectors a thread."""

    unroll: int

    @property
    def name(self) -> str:
        return f"threadwise_staged_u{self.unroll}"


Schedule: TypeAlias = RowSchedule | ColumnSchedule | SlabSchedule
_S = TypeVar("_S", RowSchedule, ColumnSchedule)

_LOADS = "1|2|4|8|16"
_DEPTH = f"{_LOADS}|32|64|128|256"
_NAME = re.compile(
    "(?:split_(?P<parts>[1-9][0-9]{0,8})_)?(?:"
    f"(?:threadwise|blockwise_t(?P<team>{_DEPTH}|512|1024))_u(?P<unroll>{_LOADS})_r(?P<rows>{_LOADS})"
    f"|column_d(?P<depth>{_DEPTH})_u(?P<column_unroll>{_LOADS}))"
)

_SLAB_SCHEDULES = (SlabSchedule(4), SlabSchedule(8))

LISTED_SCHEDULES: tuple[Schedule, ...] = (
    RowSchedule(1, 1, 4),
    RowSchedule(1, 4, 1),
    RowSchedule(8, 2, 2),
    RowSchedule(64, 4, 1),
    RowSchedule(256, 4, 1),
    RowSchedule(1024, 2, 1),
    ColumnSchedule(1, 4),
    ColumnSchedule(8, 4),
    ColumnSchedule(64, 4),
    RowSchedule(256, 4, 1, parts=16),
    RowSchedule(256, 4, 1, parts=1024),
    ColumnSchedule(8, 4, parts=16),
    ColumnSchedule(8, 4, parts=256),
)


def pinned_schedule(name: str) -> Schedule:
    for schedule in _SLAB_SCHEDULES:
        if schedule.name == name:
            return schedule
    match = _NAME.fullmatch(name)
    if match is not None:
        sizes = {key: int(size) for key, size in match.groupdict("1").items()}
        if match["depth"]:
            return ColumnSchedule(sizes["depth"], sizes["column_unroll"], sizes["parts"])
        if sizes["unroll"] * sizes["rows"] <= _MAX_LOADS:
            return RowSchedule(sizes["team"], sizes["unroll"], sizes["rows"], sizes["parts"])
    raise InvalidRequest(
        f"instance {brief(name)} is not a reduction instance of this device, such as "
        f"{LISTED_SCHEDULES[0].name!r}; GET /v1/instances lists them",
        field="instance",
    )


def fits_cache(problem: Reduction, facts: Facts) -> bool:
    """Its input may then be there already, and is worth keeping for the next operation."""
    return problem.x.size * problem.element_bytes <= 0.9 * facts.cache_bytes


def candidate_schedules(problem: Reduction, facts: Facts) -> Iterator[Schedule]:
    """The schedules that are worth timing, the default first. Some may repeat."""
    rows, columns = RowTraversal.of(problem), ColumnTraversal.of(problem)
    vector = columns.vector if columns.is_natural else rows.vector
    slab_schedules = _SLAB_SCHEDULES if SlabTraversal.of(problem) else ()
    itemsize = problem.x.dtype.itemsize
    is_narrow = columns.is_natural and columns.kept.run * itemsize < _NARROW_COLUMN_BYTES
    if is_narrow or vector * itemsize < VECTOR_BYTES:
        yield from slab_schedules
    if columns.is_natural:
        yield from _column_schedules(problem, columns, facts)
    else:
        yield from _row_schedules(problem, rows, facts)
    yield from slab_schedules


def _row_schedules(problem: Reduction, rows: RowTraversal, facts: Facts) -> Iterator[RowSchedule]:
    vector = rows.peeled_vector
    vectors = max(problem.length // vector, 1)
    loads = _loads_in_flight(problem, vector)
    smallest_team = vector if vector > rows.vector else 1
    # Indices and statistics make a team's last step costly, so each thread takes more before it.
    is_plain = problem.indices is None and not isinstance(problem.op, Statistic)
    team = ceil_power_of_two(ceil_div(vectors, 4 if is_plain else 32 if problem.outputs else 16))
    # Eight neighbours cover a cache line with each load.
    team = clamp(team, max(smallest_team, 8 if vectors > 4 else 1), BLOCK)

    def schedule(team: int, loads: int, blocks_per_unit: int) -> RowSchedule:
        unroll = min(loads, ceil_power_of_two(ceil_div(vectors, team)))
        whole = RowSchedule(team, unroll, 1 if problem.outputs else min(loads // unroll, 4))
        return _split(whole, whole.groups(rows), whole.steps(rows), blocks_per_unit, facts)

    # From the cache, the smallest teams that keep the device busy do best. They meet less often.
    busy = ceil_power_of_two(ceil_div(_BUSY_THREADS_PER_UNIT * facts.compute_units, rows.kept.size))
    if _is_quick(problem, facts) and max(busy, facts.wave_size) <= team:
        yield schedule(max(busy, facts.wave_size), min(2 * loads, _MAX_LOADS), 0)
    per_unit = _COSTLY_ROW_BLOCKS_PER_UNIT if problem.outputs else _ROW_BLOCKS_PER_UNIT
    yield schedule(team, loads, per_unit)
    for other_team in (team // 4, team // 2, team, team * 2, team * 4):
        for other_loads in (max(loads // 2, 1), loads, min(loads * 2, _MAX_LOADS)):
            if other_team >= smallest_team:
                yield schedule(other_team, other_loads, per_unit)
    yield from (schedule(team, loads, blocks) for blocks in (4, 8, 16, 64))


def _column_schedules(
    problem: Reduction, columns: ColumnTraversal, facts: Facts
) -> Iterator[ColumnSchedule]:
    rows = columns.reduced.size
    # Twice what a row kernel has in flight, since half as many blocks are resident.
    loads = min(2 * _loads_in_flight(problem, columns.vector), _MAX_LOADS, ceil_power_of_two(rows))
    # These need the registers for their own work.
    if isinstance(problem.op, Statistic) and problem.acc is DType.FLOAT64:
        loads = min(loads, 4)
    elif problem.outputs:
        loads = min(loads, 8)
    width = min(ceil_power_of_two(columns.kept.run // columns.vector), _COLUMN_WIDTH)
    depth = min(BLOCK // width, ceil_power_of_two(ceil_div(rows, 2 * loads)))

    def schedule(depth: int, loads: int, blocks_per_unit: int) -> ColumnSchedule:
        whole = ColumnSchedule(clamp(depth, 1, BLOCK), clamp(loads, 1, _MAX_LOADS))
        return _split(whole, whole.groups(columns), whole.steps(columns), blocks_per_unit, facts)

    if _is_quick(problem, facts) and depth * width == BLOCK:
        # A second launch costs more than narrow blocks do, if there are enough of them.
        filling = ceil_div(facts.compute_units * BLOCK, columns.kept.size // columns.vector)
        deep = clamp(ceil_power_of_two(filling * 3 // 4), depth, _NARROWEST_DEPTH)
        is_enough = filling <= 2 * deep and rows <= 64 * deep
        yield schedule(deep, loads, 0) if is_enough else schedule(2 * depth, loads, 2)
    yield schedule(depth, loads, _COLUMN_BLOCKS_PER_UNIT)
    for other_depth in (depth // 2, depth, depth * 2, depth * 4):
        for other_loads in (loads // 2, loads):
            yield from (schedule(other_depth, other_loads, blocks) for blocks in (2, 4, 8, 16))


def _is_quick(problem: Reduction, facts: Facts) -> bool:
    """Whether it takes hardly longer than its launch, so that other schedules suit it."""
    return fits_cache(problem, facts) and not isinstance(problem.op, Statistic)


def _loads_in_flight(problem: Reduction, vector: int) -> int:
    """About 64 bytes a thread cover the latency of memory."""
    if problem.pre.length > LONG_FORMULA:
        return 1
    return min(ceil_power_of_two(4 * VECTOR_BYTES // (vector * problem.element_bytes)), _MAX_LOADS)


def _split(schedule: _S, groups: int, steps: int, blocks_per_unit: int, facts: Facts) -> _S:
    """Split slices into enough parts to fill the device, if that is worth a second pass."""
    if groups >= _ENOUGH_BLOCKS_PER_UNIT * facts.compute_units:
        return schedule
    wanted_blocks = blocks_per_unit * facts.compute_units
    parts = wanted_blocks // groups
    if parts and parts * groups < 0.6 * wanted_blocks:
        # No one round of blocks fills the device, so make the last of several rounds matter less.
        parts = 4 * wanted_blocks // groups
    parts = min(parts, steps * schedule.unroll // 16)
    return replace(schedule, parts=parts) if parts > 1 else schedule


def _split_prefix(parts: int) -> str:
    return f"split_{parts}_" if parts > 1 else ""
