"""Which tile suits a normalization whose slices are read along their length."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from kernelserve_api.instances import MAX_TILE
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.normalizations import Normalization
from kernelserve_kernels.planners.gpu.geometry import (
    BLOCK,
    MAX_VECTOR,
    ceil_power_of_two,
    clamp,
    full_vector,
)
from kernelserve_kernels.planners.gpu.tiles import (
    LONGEST_WHOLE_ROW,
    MAX_COOPERATING_BLOCKS,
    Tile,
    has_halves,
    unpacked_elements,
)

_SMALL_BLOCK, _MAX_BLOCK = 128, 1024


def candidates(problem: Normalization, facts: Facts) -> Iterator[Tile]:
    """The tiles that are worth timing, the default first. Some may repeat."""
    yield _default(problem, facts)
    size = _vector(problem)
    capacity = ceil_power_of_two(problem.length)
    for elements, block in product((8, 16, 32, MAX_TILE), (128, 256, 512)):
        if capacity <= _MAX_BLOCK * elements:
            for lanes in (1, 4, 16) if block == _SMALL_BLOCK else (8,):
                yield _whole(capacity, elements, size, block, lanes)
        if capacity > max(block * elements, 8192) and elements > 8:
            tile = Tile.along_rows(block, block, 1, elements, size)
            yield from (tile, replace(tile, split=True))


def _default(problem: Normalization, facts: Facts) -> Tile:
    """The number of rows plays no part, so the batch size never changes a result."""
    size = _vector(problem)
    elements = _elements_per_thread(problem, facts)
    capacity = ceil_power_of_two(problem.length)
    if capacity > MAX_COOPERATING_BLOCKS * BLOCK * elements:
        # Two passes, each of which does little with an element, and gains from small blocks.
        return Tile.along_rows(_SMALL_BLOCK, _SMALL_BLOCK, 1, unpacked_elements(problem), size)
    # A residual or quantization needs the registers that the odd tiles fill with more of x.
    if has_halves(problem) and size == 1 and not (problem.residual or problem.quantizer):
        return _odd(problem, capacity)
    if capacity > LONGEST_WHOLE_ROW[problem.acc]:
        return Tile.along_rows(BLOCK, BLOCK, 1, elements, size)
    # Neighbouring threads must cover whole cache lines, but each adds to the cost of a row's sums.
    is_short = capacity <= (128 if size == MAX_VECTOR else 32)
    lanes = 1 if capacity <= 4 else 4 if is_short else 8
    return _whole(capacity, elements, size, _SMALL_BLOCK, lanes)


def _odd(problem: Normalization, capacity: int) -> Tile:
    """For 16-bit elements that are loaded one by one. A thread needs many, and a row many lanes."""
    if capacity > LONGEST_WHOLE_ROW[problem.acc]:
        return Tile.along_rows(_SMALL_BLOCK, _SMALL_BLOCK, 1, MAX_TILE, 1)
    is_light = not problem.norm.has_variance  # with fewer sums, and no weights
    elements = MAX_TILE if is_light and capacity > 16384 else 32
    fewest = 4 if is_light or capacity <= 32 else 8  # of a row's elements for each lane
    most_lanes = 16 if problem.length <= 192 else 32 if problem.length <= 768 else 64
    lanes = clamp(capacity // fewest, 1, most_lanes)
    return _whole(capacity, elements, 1, _SMALL_BLOCK, lanes).trimmed(problem)


def _whole(capacity: int, elements: int, size: int, block: int, lanes: int) -> Tile:
    """A short row keeps up to `lanes` threads, and a thread takes several such rows."""
    k_cluster = max(capacity // elements, min(capacity // size, lanes))
    k_slice = capacity // k_cluster
    m_slice = clamp(elements // k_slice, 1, 4)
    return Tile.along_rows(max(block, k_cluster), k_cluster, m_slice, k_slice, size)


def _vector(problem: Normalization) -> int:
    """One of three sizes, so that varied row lengths need few kernels."""
    return next(size for size in (full_vector(problem.x), 2, 1) if problem.length % size == 0)


def _elements_per_thread(problem: Normalization, facts: Facts) -> int:
    size, elements = _vector(problem), unpacked_elements(problem)
    if problem.x.dtype.itemsize == 2 and size > 1:
        # They stay packed in pairs, so twice as many fit. That spares instructions, which AMD's
        # GPUs are short of, but a few rows then take longer.
        can_afford = facts.target.startswith("sm_") and size == MAX_VECTOR and not problem.quantizer
        return elements * (2 if problem.length > (BLOCK * elements if can_afford else 256) else 1)
    has_many_loads = size < full_vector(problem.x)
    return elements // 2 if has_many_loads and problem.length <= 1024 else elements
