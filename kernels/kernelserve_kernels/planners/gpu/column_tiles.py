"""Which tile suits a normalization whose slices lie side by side in memory, as columns do."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd
from typing import NamedTuple

from kernelserve_kernels.ir.normalizations import Normalization
from kernelserve_kernels.planners.gpu.geometry import (
    ALONG_M,
    BLOCK,
    SECTOR_BYTES,
    VECTOR_BYTES,
    Layout,
    ceil_power_of_two,
    clamp,
    full_vector,
)
from kernelserve_kernels.planners.gpu.tiles import Tile, has_halves, unpacked_elements

_LINE_BYTES = 128
_SMALL_GROUP_BYTES = 32 << 10  # of which a compute unit holds several at once
_SHORTEST_MEMBER = 48  # that repays storing its summary
_FEW_THREADS = 64  # for one matrix, so that a wave's accesses cover whole rows of it, or nearly


class _Limits(NamedTuple):
    vector: int
    """It is short, since each of its lanes has sums of its own."""
    side_by_side: int
    block: int


_IN_PARTS = _Limits(2, 32, 256)
# Each holds longer columns than the one before, and reads memory in smaller pieces.
_WHOLE = (
    _Limits(4, 256, 256),
    _Limits(2, 32, 256),
    _Limits(2, 32, 512),
    _Limits(2, 16, 512),
    _Limits(2, 8, 512),
    _Limits(2, 8, 1024),
)
# Small matrices whose rows split sectors first try the larger blocks that hold one whole.
_WHOLE_IF_RAGGED = (_WHOLE[0], _Limits(2, 128, 512), _Limits(2, 128, 1024), *_WHOLE[1:])


def column_count(problem: Normalization) -> int:
    """How many slices lie side by side in memory, or 0 if a slice's own elements do."""
    kept, reduced = Layout.split(problem.x, problem.axes)
    return kept.run if abs(kept.step) == 1 and abs(reduced.step) > 1 else 0


def by_members(problem: Normalization) -> Normalization:
    """Takes each element of a slice's short last axes as a slice of its own, a member.

    The members of a channels-last group are its channels. They lie side by side with those of the
    other groups, so a tile of columns can read them all in whole vectors.
    """
    last_kept = max({*range(len(problem.x.shape))} - {*problem.axes}, default=0)
    outer = replace(problem, axes=tuple(axis for axis in problem.axes if axis < last_kept))
    members = problem.length // outer.length
    has_members = 1 < members < column_count(outer) and outer.length >= _SHORTEST_MEMBER
    if problem.quantizer or not has_members:
        return problem
    # A tile of rows reads x only once, but is slow if it takes memory in small pieces.
    itemsize = problem.x.dtype.itemsize
    piece = members * itemsize
    enough = SECTOR_BYTES if problem.length * itemsize <= _SMALL_GROUP_BYTES else _LINE_BYTES
    suits_rows = piece >= (2 * _LINE_BYTES if piece % VECTOR_BYTES else enough)
    return problem if suits_rows else outer


def candidates(problem: Normalization) -> Iterator[Tile]:
    """The tiles that are worth timing, the default first. Some may repeat."""
    members = by_members(problem)
    whole = members == problem and (_narrow(problem) or _whole(problem))
    yield whole or _tile(members, _IN_PARTS)
    for limits in product((2, 4), (16, 32), (BLOCK, 2 * BLOCK)):
        yield _tile(members, _Limits(*limits))


def for_writing(problem: Normalization, tile: Tile) -> Tile:
    """For the second of two passes. That has no sums, so its tile may as well be wide."""
    if tile.dim != ALONG_M or not (columns := column_count(problem)) or problem.quantizer:
        return tile
    size = gcd(columns, 4, full_vector(problem.x))
    width = min(ceil_power_of_two(columns // size), BLOCK if _splits_sectors(problem) else 32)
    k_slice = unpacked_elements(problem) // (2 if has_halves(problem) or size < 4 else 4)
    return Tile.along_columns(BLOCK, BLOCK // width, k_slice, size)


def used_rows(problem: Normalization, tile: Tile) -> int:
    """Of a tile. If it ends where a matrix does, it shares next to no sectors with the next."""
    columns, rows = column_count(problem), problem.x.size // problem.length
    holds_a_matrix = 1 < columns <= tile.rows < rows and problem.length <= tile.length
    is_across = tile.lane_dim == ALONG_M and columns % tile.run(ALONG_M) == 0
    if holds_a_matrix and is_across and _splits_sectors(problem):
        return tile.rows // columns * columns
    return tile.rows


def _narrow(problem: Normalization) -> Tile | None:
    """For matrices that a few threads hold."""
    columns, capacity = column_count(problem), ceil_power_of_two(problem.length)
    size = gcd(columns, 4, full_vector(problem.x))
    k_cluster = capacity // min(_most_elements(problem, size) // size, 16, capacity)
    if (row_bytes := columns * problem.x.dtype.itemsize) < SECTOR_BYTES and capacity >= 8:
        to_fill_a_sector = SECTOR_BYTES // ceil_power_of_two(row_bytes)
        k_cluster = max(k_cluster, clamp(capacity // 8, 2, to_fill_a_sector))
    tile = _across(columns, BLOCK // 2, k_cluster, capacity // k_cluster, size)
    return tile.trimmed(problem) if tile.narrow else None


def _whole(problem: Normalization) -> Tile | None:
    """The widest that holds whole columns, unless two passes are better."""
    # Quantization in parts would take a copy of y.
    is_ragged = _splits_sectors(problem) and not problem.quantizer
    columns = column_count(problem)
    for limits in _WHOLE_IF_RAGGED if is_ragged and columns <= BLOCK else _WHOLE:
        tile = _tile(problem, limits)
        is_thin = tile.rows < min(columns, _LINE_BYTES // problem.y.dtype.itemsize)
        lacks_registers = tile.block > BLOCK and problem.residual
        if problem.length <= tile.length and not ((is_thin and is_ragged) or lacks_registers):
            return tile.trimmed(problem)
    return None


def _tile(problem: Normalization, limits: _Limits) -> Tile:
    columns, capacity = column_count(problem), ceil_power_of_two(problem.length)
    size = gcd(columns, limits.vector, full_vector(problem.x))
    k_slice = min(_most_elements(problem, size) // size, capacity)
    width = min(ceil_power_of_two(columns // size), limits.side_by_side)
    k_cluster = min(limits.block // width, capacity // k_slice)
    return _across(columns, limits.block, k_cluster, k_slice, size)


def _across(columns: int, block: int, k_cluster: int, k_slice: int, size: int) -> Tile:
    """In a small matrix, the next row is nearer than the next matrix, so threads go down it."""
    is_small = k_cluster > 1 and columns // size * k_cluster <= _FEW_THREADS
    return replace(Tile.along_columns(block, k_cluster, k_slice, size), narrow=is_small)


def _most_elements(problem: Normalization, size: int) -> int:
    """That a thread holds, in vectors of this size. 16-bit ones may stay packed in pairs."""
    has_pairs = has_halves(problem) and size > 1 and not (problem.residual or problem.quantizer)
    return unpacked_elements(problem) * (2 if has_pairs else 1)


def _splits_sectors(problem: Normalization) -> bool:
    """Whether tiles side by side write into the same sectors, which is slow."""
    return column_count(problem) * problem.y.dtype.itemsize % SECTOR_BYTES != 0
