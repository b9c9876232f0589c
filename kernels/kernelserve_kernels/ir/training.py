"""The problem of a backward pass, or of batchnorm: measure each slice, then write its elements."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.formulas import Formula
from kernelserve_kernels.ir.normalizations import Norm
from kernelserve_kernels.ir.problems import Problem, describe_slices


@dataclass(frozen=True, slots=True)
class Training(Problem):
    """With `dy`, `result = dx + addend`. Without, `result = post(norm(x) * gamma + addend)`.

    Every tensor is broadcast to the shape of `x`, so `dgamma` and `dbeta` are sums over the axes on
    which their strides are 0. The last six are batchnorm's, and hold an element for each slice.
    Only batchnorm's forward pass may have an empty `x`.
    """

    norm: Norm
    x: Descriptor
    result: Descriptor
    axes: tuple[int, ...]
    acc: DType
    epsilon: float = 0.0
    dy: Descriptor | None = None
    gamma: Descriptor | None = None
    addend: Descriptor | None = None
    dgamma: Descriptor | None = None
    dbeta: Descriptor | None = None
    post: Formula = Formula()
    is_frozen: bool = False
    """Whether the running statistics take the place of the slices' own."""
    momentum: float = 0.0
    running_mean: Descriptor | None = None
    running_var: Descriptor | None = None
    mean: Descriptor | None = None
    inv_std: Descriptor | None = None
    new_mean: Descriptor | None = None
    new_var: Descriptor | None = None

    @property
    def kept(self) -> tuple[int, ...]:
        """This list of axes and the next two leave out those of length 1."""
        return tuple(at for at, n in enumerate(self.x.shape) if n != 1 and at not in self.axes)

    @property
    def reduced(self) -> tuple[int, ...]:
        return tuple(axis for axis in self.axes if self.x.shape[axis] != 1)

    @property
    def weighted(self) -> tuple[int, ...]:
        """The axes along which `dgamma` varies."""
        strides = self.dgamma.strides if self.dgamma else ()
        return tuple(at for at, step in enumerate(strides) if step and self.x.shape[at] != 1)

    @property
    def length(self) -> int:
        """The number of elements in a slice."""
        return self.size_of(self.axes)

    @property
    def tuning_key(self) -> str:
        work = "backward" if self.dy else "batch"
        return f"{self.norm.name.lower()}+{work} {describe_slices(self.x, self.axes, self.acc)}"

    def size_of(self, axes: tuple[int, ...]) -> int:
        return prod(self.x.shape[axis] for axis in axes)

    def with_each(self, change: Callable[[Descriptor], Descriptor]) -> Self:
        fields = ((name, getattr(self, name)) for name in self.__slots__)
        changed: dict[str, Any] = {
            name: change(tensor) for name, tensor in fields if isinstance(tensor, Descriptor)
        }
        return replace(self, **changed)
