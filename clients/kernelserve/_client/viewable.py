"""NumPy's spelling of views, for tensors that are held elsewhere."""

import copy
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, Self

import numpy as np

from kernelserve._client.expression import Operators
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import at_most
from kernelserve_api.operands import Operand
from kernelserve_api.results import TensorT
from kernelserve_api.views import (
    MAX_VIEW_LENGTH,
    Broadcast,
    Pad,
    Permute,
    Range,
    Reshape,
    Slice,
    Transform,
    view_shape,
)


class Viewable(Operators[TensorT]):
    """Each method checks its arguments and returns a view at once, with no request."""

    _operand: Operand
    _viewed_shape: tuple[int, ...] | None = None

    def __operand__(self) -> Operand:
        return self._operand

    def _source_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return self._source_shape() if self._viewed_shape is None else self._viewed_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def T(self) -> Self:
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int] | None) -> Self:
        """With no axes, reverses them."""
        order = _unpacked(axes) if axes else None
        return self._with(Permute(permute=range(self.ndim)[::-1] if order is None else order))

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        return self._with(Reshape(reshape=_unpacked(shape)))

    def broadcast_to(self, *shape: int | Sequence[int]) -> Self:
        return self._with(Broadcast(broadcast=_unpacked(shape)))

    def pad(self, widths: Any, value: float = 0) -> Self:
        """`widths` is one number, one (before, after) pair, or a pair for each axis."""
        try:
            pairs = np.broadcast_to(widths, (self.ndim, 2)).tolist()
        except ValueError:
            message = f"pad: the widths {brief(widths)} do not fit the shape {self.shape}"
            raise InvalidRequest(message, field="view") from None
        return self._with(Pad(pad={"widths": pairs, "value": value}))

    def __getitem__(self, index: Any) -> Self:
        items = self._without_ellipsis(index if isinstance(index, tuple) else (index,))
        viewed = self._with(Slice(slice=[_selector(item) for item in items if item is not None]))
        if not any(item is None for item in items):
            return viewed
        lengths = iter(viewed.shape)
        spanned = [item for item in items if item is None or isinstance(item, slice)]
        return viewed.reshape([1 if item is None else next(lengths) for item in spanned])

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[position] for position in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise InvalidRequest(
            f"{self!r} holds no values here: fetch them first, with its batch's run(), "
            "or use lazy() for an expression"
        )

    def _without_ellipsis(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        """The index, with a whole slice for each axis that it leaves out."""
        dots = [position for position, item in enumerate(items) if item is ...]
        if len(dots) > 1:
            raise InvalidRequest("an index may have only one ellipsis", field="view")
        named = sum(item is not None and item is not ... for item in items)
        at = dots[0] if dots else len(items)
        return (*items[:at], *[slice(None)] * (self.ndim - named), *items[at + 1 :])

    def _with(self, transform: Transform) -> Self:
        operand = self._operand
        view = (*operand.view, transform)
        at_most(MAX_VIEW_LENGTH, view, "transforms", "view")
        viewed = copy.copy(self)
        viewed._viewed_shape = view_shape(self.shape, [transform])
        viewed._operand = Operand(operand.source, view)
        return viewed


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    """NumPy takes both `f(2, 3)` and `f((2, 3))`."""
    is_packed = len(arguments) == 1 and not isinstance(arguments[0], int | np.integer)
    return arguments[0] if is_packed else arguments


def _selector(item: object) -> Range | int | None:
    if isinstance(item, slice):
        whole = item.start is None and item.stop is None and item.step is None
        return None if whole else Range(start=item.start, stop=item.stop, step=item.step)
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    message = f"an index holds integers, slices, None and ..., not {brief(item)}"
    raise InvalidRequest(message, field="view")
