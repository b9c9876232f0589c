"""The template parameters of a layernorm kernel on a GPU, as Composable Kernel names them."""

from collections.abc import Iterator

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import Integer, Model

MAX_TILE = 64


class LayernormInstance(Model):
    """How a block covers a tensor of M kept by K reduced elements.

    Its threads form an M-cluster by K-cluster grid, and each holds an M-slice by K-slice tile.
    A vector dim is 0 for along M and 1 for along K. A vector size is an upper bound.
    """

    block_size: Integer
    m_thread_cluster_size: Integer
    k_thread_cluster_size: Integer
    m_thread_slice_size: Integer
    k_thread_slice_size: Integer
    xy_src_vector_dim: Integer
    x_src_vector_size: Integer
    gamma_src_vector_dim: Integer
    gamma_src_vector_size: Integer
    beta_src_vector_dim: Integer
    beta_src_vector_size: Integer
    y_dst_vector_size: Integer

    def _check(self) -> None:
        for field, holds, rule in self._rules():
            if not holds:
                value = brief(getattr(self, field))
                raise InvalidRequest(f"{field} is {value}, but must {rule}", field=field)

    def _rules(self) -> Iterator[tuple[str, bool, str]]:
        """Each rule may rely on those before it."""
        block = self.block_size
        yield "block_size", block in range(64, 1025, 64), "be a multiple of 64, up to 1024"

        m_cluster, k_cluster = self.m_thread_cluster_size, self.k_thread_cluster_size
        is_power_of_two = k_cluster > 0 and k_cluster.bit_count() == 1
        yield "k_thread_cluster_size", is_power_of_two, "be a power of two"
        yield (
            "m_thread_cluster_size",
            m_cluster * k_cluster == block,
            f"multiply with k_thread_cluster_size ({brief(k_cluster)}) to block_size ({block})",
        )

        slices = {name: getattr(self, name) for name in _SLICES}
        for field, size in slices.items():
            yield field, size > 0, "be positive"
        yield (
            "k_thread_slice_size",
            self.m_thread_slice_size * self.k_thread_slice_size <= MAX_TILE,
            f"make a tile of at most {MAX_TILE} elements "
            f"with m_thread_slice_size ({brief(self.m_thread_slice_size)})",
        )

        for size_field, dim_field in _VECTORS.items():
            size, dim = getattr(self, size_field), getattr(self, dim_field)
            yield dim_field, dim in (0, 1), "be 0 (along M) or 1 (along K)"
            yield size_field, size in (1, 2, 4, 8), "be 1, 2, 4 or 8"
            along = _SLICES[dim]
            yield size_field, slices[along] % size == 0, f"divide {along} ({slices[along]})"


_SLICES = ("m_thread_slice_size", "k_thread_slice_size")
_VECTORS = {
    "x_src_vector_size": "xy_src_vector_dim",
    "gamma_src_vector_size": "gamma_src_vector_dim",
    "beta_src_vector_size": "beta_src_vector_dim",
    "y_dst_vector_size": "xy_src_vector_dim",
}
