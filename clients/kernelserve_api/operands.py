"""What a tensor field holds, once it has been read."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.formulas import Formula, Read, place
from kernelserve_api.views import Transform

Array = NDArray[Any]


@dataclass(frozen=True, slots=True)
class Resident:
    """A tensor on the device. Only the SDK knows its replica, which travels in a header."""

    id: str
    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    replica: str | None = None


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor of the body, or in a batch an input (`a`) or an earlier step's output (`n.y`)."""

    name: str


@dataclass(frozen=True, slots=True)
class Computed:
    """An expression. Its tensors differ from each other, and none is an expression."""

    formula: Formula
    tensors: tuple["Operand", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Operand:
    """A tensor and a view of it. An array is row-major, aligned, and in native byte order."""

    source: Array | Resident | Ref | Computed
    view: tuple[Transform, ...] = ()
    """Empty for an expression, whose tensors have their own."""
    from_torch: bool = False
    origin: Array | bytes | None = field(default=None, repr=False)
    """What an array was made from: the caller's own, or the digest of one that was written out."""

    @property
    def identity(self) -> Hashable:
        """Equal for operands of the same tensor, whatever their views."""
        if not isinstance(source := self.source, np.ndarray):
            return source
        if isinstance(self.origin, bytes):
            return self.origin, source.shape, source.dtype
        return memory_key(source if self.origin is None else self.origin)

    @property
    def tensors(self) -> tuple["Operand", ...]:
        """An expression's tensors, or else this one."""
        return self.source.tensors if isinstance(self.source, Computed) else (self,)

    @property
    def is_plain(self) -> bool:
        """Whether it is an array or a resident tensor, as that lies in memory."""
        return isinstance(self.source, (np.ndarray, Resident)) and not self.view

    def place_of(self, tensor: "Operand") -> str:
        """Where one of `tensors` first stands, as in `.args[1]`."""
        if not isinstance(source := self.source, Computed):
            return ""
        position = [each is tensor for each in source.tensors].index(True)
        return place(source.formula, source.formula.index(Read(position)))

    def with_tensors(self, change: Callable[["Operand"], "Operand"]) -> "Operand":
        """The same, with each of `tensors` changed."""
        if not isinstance(source := self.source, Computed):
            return change(self)
        return Operand(Computed(source.formula, tuple(map(change, source.tensors))))

    def __eq__(self, other: object) -> bool:
        """By value, so that a request equals itself after a round trip through JSON."""
        if not isinstance(other, Operand):
            return NotImplemented
        mine, theirs = self.source, other.source
        is_alike = self._outline() == other._outline()
        if is_alike and isinstance(mine, np.ndarray) and isinstance(theirs, np.ndarray):
            return np.array_equal(mine, theirs, equal_nan=True)
        return is_alike

    def __hash__(self) -> int:
        return hash(self._outline())

    def _outline(self) -> tuple[object, ...]:
        source = self.source
        if isinstance(source, np.ndarray):
            return source.dtype.name, source.shape, self.view
        return source.id if isinstance(source, Resident) else source, self.view

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if not isinstance(self.source, np.ndarray) or self.view:
            raise InvalidRequest("a view, an expression or a resident tensor has no values here")
        return np.array(self.source, dtype) if copy else np.asarray(self.source, dtype)


class Handle:
    """An SDK object that stands for a tensor held elsewhere."""

    def __operand__(self) -> Operand:
        """What a request holds in this object's place."""
        raise NotImplementedError


def memory_key(array: Array) -> Hashable:
    """Equal for arrays that view the same memory alike, so long as both are held."""
    return array.ctypes.data, array.shape, array.strides, array.dtype
