"""The instances of the normalization kernels, and their names."""

import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Self

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.instances import LayernormInstance
from kernelserve_kernels.ir.normalizations import Normalization
from kernelserve_kernels.planners.gpu.geometry import ALONG_K, ALONG_M

MAX_COOPERATING_BLOCKS = 128
LONGEST_WHOLE_ROW = {DType.FLOAT32: 32768, DType.FLOAT64: 8192}  # by accumulator

_NAME = re.compile(
    r"(split_)?(narrow_)?tile_(#)_(#)x(#)_(#)x(#)_x([mk])(#)_g([mk])(#)_b([mk])(#)_y(#)".replace(
        "#", "[1-9][0-9]{0,3}"
    )
)


@dataclass(frozen=True, slots=True)
class Tile:
    """A `LayernormInstance`, field for field, and two choices that only a name can make."""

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
    narrow: bool = False
    """Whether neighbouring threads lie along K, even though x's vectors lie along M."""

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
        split, narrow, *fields = match.groups()
        numbers = [int(field) if field.isdigit() else "mk".index(field) for field in fields]
        parameters = dict(zip(LayernormInstance.model_fields, numbers, strict=True))
        try:
            tile = cls.pinned(LayernormInstance(**parameters))
        except InvalidRequest as error:
            raise InvalidRequest(f"instance {instance!r}: {error}", field="instance") from None
        return replace(tile, split=bool(split), narrow=bool(narrow))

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
            f"{'split_' * self.split}{'narrow_' * self.narrow}"
            f"tile_{self.block}_{self.m_cluster}x{self.k_cluster}"
            f"_{self.m_slice}x{self.k_slice}_x{x}{self.x_vector}_g{gamma}{self.gamma_vector}"
            f"_b{beta}{self.beta_vector}_y{self.y_vector}"
        )

    @property
    def parameters(self) -> dict[str, int]:
        return dict(zip(LayernormInstance.model_fields, astuple(self)[:-2], strict=True))

    @property
    def lane_dim(self) -> int:
        """Along which neighbouring threads lie."""
        return ALONG_K if self.narrow else self.dim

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

    def trimmed(self, problem: Normalization) -> Self:
        """Without the last quarter of each thread's slice, if that would be empty."""
        has_room = self.k_slice >= 16 and 4 * problem.length <= 3 * self.length
        is_plain = problem.quantizer is None  # whose groups need a power of two
        return replace(self, k_slice=self.k_slice * 3 // 4) if has_room and is_plain else self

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


def unpacked_elements(problem: Normalization) -> int:
    """The number of accumulators that fill 32 registers."""
    return 128 // problem.acc.itemsize


def has_halves(problem: Normalization) -> bool:
    """Whether two elements share a register, where an accumulator fills one."""
    return problem.x.dtype in (DType.FLOAT16, DType.BFLOAT16) and problem.acc is DType.FLOAT32
