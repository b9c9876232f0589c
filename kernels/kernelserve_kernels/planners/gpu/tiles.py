"""The instances of the normalization kernels: their names, and which suits a problem."""

import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from itertools import product
from typing import Self

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.instances import MAX_TILE, LayernormInstance
from kernelserve_kernels.ir.normalizations import Normalization
from kernelserve_kernels.planners.gpu.geometry import (
    ALONG_K,
    ALONG_M,
    BLOCK,
    MAX_VECTOR,
    Layout,
    ceil_power_of_two,
    clamp,
    full_vector,
)

MAX_COOPERATING_BLOCKS = 128
_SMALL_BLOCK, _MAX_BLOCK = 128, 1024
_LONGEST_WHOLE_ROW = {DType.FLOAT32: 32768, DType.FLOAT64: 8192}  # by accumulator

_NAME = re.compile(
    r"(split_)?tile_(#)_(#)x(#)_(#)x(#)_x([mk])(#)_g([mk])(#)_b([mk])(#)_y(#)".replace(
        "#", "[1-9][0-9]{0,3}"
    )
)


@dataclass(frozen=True, slots=True)
class Tile:
    """A `LayernormInstance`, field for field, and how a row that is longer than it is taken."""

    block: int
    m_cluster: int
    k_cluster: int
    m_slice: int
    k_slice: int
    dim: int
    x_vector: int
    gamma_dim: int
    gamma_vector: int
    beta_dim: int
    beta_vector: int
    y_vector: int
    split: bool = False
    """Whether to take two passes even where the blocks of a row could cooperate."""

    @classmethod
    def pinned(cls, instance: str | LayernormInstance) -> Self:
        if isinstance(instance, LayernormInstance):
            return cls(*instance.model_dump().values())
        match = _NAME.fullmatch(instance)
        if match is None:
            raise InvalidRequest(
                f"instance {brief(instance)} is not a normalization instance of this device, such "
                f"as {next(listed_tiles()).name!r}; GET /v1/instances lists them",
                field="instance",
            )
        split, *fields = match.groups()
        numbers = [int(field) if field.isdigit() else "mk".index(field) for field in fields]
        parameters = dict(zip(LayernormInstance.model_fields, numbers, strict=True))
        try:
            return replace(cls.pinned(LayernormInstance(**parameters)), split=bool(split))
        except InvalidRequest as error:
            raise InvalidRequest(f"instance {instance!r}: {error}", field="instance") from None

    @classmethod
    def along_rows(cls, block: int, k_cluster: int, m_slice: int, k_slice: int, size: int) -> Self:
        vectors = (ALONG_K, size, ALONG_K, size, ALONG_K, size, size)
        return cls(block, block // k_cluster, k_cluster, m_slice, k_slice, *vectors)

    @classmethod
    def along_columns(cls, block: int, k_cluster: int, k_slice: int, size: int) -> Self:
        vectors = (ALONG_M, size, ALONG_M, size, ALONG_M, size, size)
        return cls(block, block // k_cluster, k_cluster, size, k_slice, *vectors)

    @property
    def name(self) -> str:
        x, gamma, beta = ("mk"[dim] for dim in (self.dim, self.gamma_dim, self.beta_dim))
        return (
            f"{'split_' * self.split}tile_{self.block}_{self.m_cluster}x{self.k_cluster}"
            f"_{self.m_slice}x{self.k_slice}_x{x}{self.x_vector}_g{gamma}{self.gamma_vector}"
            f"_b{beta}{self.beta_vector}_y{self.y_vector}"
        )

    @property
    def parameters(self) -> dict[str, int]:
        return dict(zip(LayernormInstance.model_fields, astuple(self)[:-1], strict=True))

    @property
    def rows(self) -> int:
        return self.m_cluster * self.m_slice

    @property
    def length(self) -> int:
        return self.k_cluster * self.k_slice

    def run(self, along: int) -> int:
        """How many neighbouring elements a thread holds: enough for the widest vector."""
        vectors = (
            (self.dim, max(self.x_vector, self.y_vector)),
            (self.gamma_dim, self.gamma_vector),
            (self.beta_dim, self.beta_vector),
        )
        return max((size for dim, size in vectors if dim == along), default=1)

    def can_quantize(self, problem: Normalization) -> bool:
        """Whether the problem's scales, if it has any, are as `gpu/norm/scales.h` needs them."""
        if (quantizer := problem.quantizer) is None:
            return True
        if not quantizer.follows(problem.axes):
            return False
        if (size := quantizer.group_size) is None:
            return quantizer.is_given or problem.length <= self.length
        is_regular = size.bit_count() == 1 and size % self.run(ALONG_K) == self.length % size == 0
        return is_regular and self.dim == ALONG_K


def listed_tiles() -> Iterator[Tile]:
    # Composable Kernel's eight reference instances.
    for k_cluster in (32, 64, 128, 256):
        for m_slice in (1, 2):
            yield Tile.along_rows(256, k_cluster, m_slice, 8, 4)
    yield Tile.along_rows(256, 4, 2, 8, 4)
    yield Tile.along_rows(256, 32, 1, 32, 1)
    yield Tile.along_rows(256, 256, 1, 32, 8)
    yield Tile.along_rows(1024, 1024, 1, 32, 4)
    yield Tile.along_columns(256, 32, 8, 4)


def default_tile(problem: Normalization) -> Tile:
    """For rows, only their length and type count, so the batch size never changes a result."""
    if columns := _column_run(problem):
        small, large = (_column_tile(problem, columns, block) for block in (BLOCK, 2 * BLOCK))
        return large if small.length < problem.length <= large.length else small
    size = _row_vector(problem)
    elements = _elements_per_thread(problem)
    capacity = ceil_power_of_two(problem.length)
    if capacity > MAX_COOPERATING_BLOCKS * BLOCK * elements:
        # Two passes, each of which does little with an element, and gains from small blocks.
        return Tile.along_rows(_SMALL_BLOCK, _SMALL_BLOCK, 1, _unpacked_elements(problem), size)
    if capacity > _LONGEST_WHOLE_ROW[problem.acc]:
        return Tile.along_rows(BLOCK, BLOCK, 1, elements, size)
    # Neighbouring threads must cover whole cache lines, but each adds to the cost of a row's sums.
    is_short = capacity <= (128 if size == MAX_VECTOR else 32)
    lanes = 1 if capacity <= 4 else 4 if is_short else 8
    return _row_tile(capacity, elements, size, _SMALL_BLOCK, lanes)


def candidate_tiles(problem: Normalization) -> Iterator[Tile]:
    """The tiles that are worth timing, the default first. Some may repeat."""
    yield default_tile(problem)
    if columns := _column_run(problem):
        yield from (_column_tile(problem, columns, block) for block in (128, 256, 512, 1024))
        return
    size = _row_vector(problem)
    capacity = ceil_power_of_two(problem.length)
    for elements, block in product((8, 16, 32, MAX_TILE), (128, 256, 512)):
        if capacity <= _MAX_BLOCK * elements:
            for lanes in (1, 4, 16) if block == _SMALL_BLOCK else (8,):
                yield _row_tile(capacity, elements, size, block, lanes)
        if capacity > max(block * elements, 8192) and elements > 8:
            tile = Tile.along_rows(block, block, 1, elements, size)
            yield from (tile, replace(tile, split=True))


def _row_vector(problem: Normalization) -> int:
    """One of three sizes, so that varied row lengths need few kernels."""
    return next(size for size in (full_vector(problem.x), 2, 1) if problem.length % size == 0)


def _unpacked_elements(problem: Normalization) -> int:
    """The number of accumulators that fill 32 registers."""
    return 128 // problem.acc.itemsize


def _elements_per_thread(problem: Normalization) -> int:
    size, elements = _row_vector(problem), _unpacked_elements(problem)
    if problem.x.dtype.itemsize == 2 and size > 1:
        return elements * 2 if problem.length > 256 else elements  # they stay packed in pairs
    has_many_loads = size < full_vector(problem.x)
    return elements // 2 if has_many_loads and problem.length <= 1024 else elements


def _row_tile(capacity: int, elements: int, size: int, block: int, lanes: int) -> Tile:
    """A short row keeps up to `lanes` threads, and a thread takes several such rows."""
    k_cluster = max(capacity // elements, min(capacity // size, lanes))
    k_slice = capacity // k_cluster
    m_slice = clamp(elements // k_slice, 1, 4)
    return Tile.along_rows(max(block, k_cluster), k_cluster, m_slice, k_slice, size)


def _column_run(problem: Normalization) -> int:
    """How many slices lie side by side in memory, or 0 if a slice's own elements do."""
    kept, reduced = Layout.split(problem.x, problem.axes)
    return kept.run if abs(kept.step) == 1 and abs(reduced.step) > 1 else 0


def _column_tile(problem: Normalization, columns: int, block: int) -> Tile:
    size = next(size for size in (min(full_vector(problem.x), 4), 2, 1) if columns % size == 0)
    k_slice = min(_unpacked_elements(problem) // size, ceil_power_of_two(problem.length))
    m_cluster = min(ceil_power_of_two(columns // size), 16)
    k_cluster = min(block // m_cluster, ceil_power_of_two(problem.length) // k_slice)
    return Tile.along_columns(block, k_cluster, k_slice, size)
