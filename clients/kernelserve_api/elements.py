"""Converts between arrays and a JSON tensor's numbers. Only rounding ever changes a value."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from kernelserve_api.dtypes import ADDED_FLOATS, DType
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import MAX_RANK, NON_FINITE

_EXACT_INTEGERS = 2**53
"""float64 holds every integer below this."""

_LISTS = {list, tuple}
_SLICE = 1 << 16
"""Elements are converted this many at a time, so that other threads get their turns."""


class _Refused(Exception):
    def __init__(self, position: int, problem: str) -> None:
        self.position, self.problem = position, problem


def array_from_elements(data: object, dtype: DType | None = None) -> NDArray[Any]:
    """A number or nested lists as an array.

    By default, lists of only true and false are bool. The rest is float64, which must hold each
    integer.
    """
    shape, elements = _flatten(data)
    if dtype is None and shape and elements and all(map(_is_flag, elements)):
        dtype = DType.BOOL
    array = np.empty(len(elements), (dtype or DType.FLOAT64).numpy)
    for start in range(0, len(elements), _SLICE):
        try:
            array[start : start + _SLICE] = _convert(elements[start : start + _SLICE], dtype)
        except _Refused as refused:
            where = f" at {_index(start + refused.position, shape)}" if shape else ""
            value = elements[start + refused.position]
            shown = "null" if value is None else brief(value)
            raise InvalidRequest(f"{shown}{where} {refused.problem}") from None
    return array.reshape(shape)


def elements_of(array: NDArray[Any]) -> list[Any]:
    """An array's values in row-major order, as strict JSON holds them."""
    flat = array.reshape(-1)
    if not DType.of(array.dtype).is_float:
        return list(flat.tolist())
    with np.errstate(invalid="ignore"):  # a signalling NaN is only a NaN here
        flat = flat.astype(np.float64, copy=False)
    elements: list[Any] = flat.tolist()
    for position in np.flatnonzero(~np.isfinite(flat)).tolist():
        value = elements[position]
        elements[position] = "Infinity" if value > 0 else "-Infinity" if value < 0 else "NaN"
    return elements


def _index(position: int, shape: Sequence[int]) -> str:
    return "".join(f"[{at}]" for at in np.unravel_index(position, tuple(shape)))


def _flatten(data: object) -> tuple[list[int], Sequence[Any]]:
    """The shape that the first element's nesting implies, and everything at that depth."""
    shape: list[int] = []
    level: Sequence[Any] = [data]
    while level and _is_list(level[0]):
        if len(shape) == MAX_RANK:
            raise InvalidRequest(f"the lists nest deeper than the highest rank, {MAX_RANK}")
        length = len(level[0])
        if not set(map(type, level)) <= _LISTS or set(map(len, level)) != {length}:
            for position, item in enumerate(level):
                if not _is_list(item) or len(item) != length:
                    found = f"has {len(item)} elements" if _is_list(item) else "is not a list"
                    raise InvalidRequest(
                        f"the lists are ragged: {_index(position, shape)} {found}, "
                        f"but {_index(0, shape)} has {length} elements"
                    )
        shape.append(length)
        level = list(chain.from_iterable(level))
    return shape, level


def _is_list(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple | range)


def _is_flag(value: object) -> bool:
    return isinstance(value, (bool, np.bool_))


def _convert(elements: Sequence[Any], dtype: DType | None) -> NDArray[Any]:
    if dtype is DType.BOOL:
        elements = [int(value) if _is_flag(value) else value for value in elements]
    kinds = set(map(type, elements))
    if not kinds <= {int, float}:
        elements = [_number(position, value) for position, value in enumerate(elements)]
        kinds = set(map(type, elements))
    if dtype is not None and not dtype.is_float:
        return _integers(elements, dtype, has_floats=float in kinds)
    wide = _float64(elements, dtype, has_integers=int in kinds)
    if dtype is None or dtype is DType.FLOAT64:
        return wide
    with np.errstate(all="ignore"):
        narrow = (_float32_to_odd(wide) if dtype.itemsize < 4 else wide).astype(dtype.numpy)
        # Most 8-bit floats have no infinity, and make NaN of it.
        overflowed = ~np.isfinite(narrow) & ~np.isnan(wide) & (narrow.astype(np.float64) != wide)
    if overflowed.any():
        _out_of_range(int(overflowed.argmax()), dtype)
    return narrow


def _number(position: int, value: object) -> int | float:
    if isinstance(value, str) and value in NON_FINITE:
        return NON_FINITE[value]
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, (float, np.floating, ADDED_FLOATS)):
        return float(value)
    if _is_list(value):
        raise _Refused(position, "is a list where the first element is a number: ragged lists")
    if isinstance(value, str):
        raise _Refused(position, 'is a string other than "NaN", "Infinity" or "-Infinity"')
    raise _Refused(position, "is not a number")


def _out_of_range(position: int, dtype: DType) -> NoReturn:
    raise _Refused(position, f"is out of range for {dtype}")


def _integers(elements: Sequence[Any], dtype: DType, *, has_floats: bool) -> NDArray[Any]:
    if dtype is DType.BOOL:
        low, high = 0, 1
    else:
        low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    if has_floats or min(elements) < low or max(elements) > high:
        for position, value in enumerate(elements):
            if isinstance(value, float) and not value.is_integer():
                raise _Refused(position, f"is not an integer, so {dtype} cannot hold it")
            if not low <= value <= high:
                _out_of_range(position, dtype)
            if isinstance(value, float) and abs(value) >= _EXACT_INTEGERS:
                raise _Refused(position, "may have lost digits: write it with no point or exponent")
    return np.array(elements, dtype.numpy)


def _float64(elements: Sequence[Any], dtype: DType | None, *, has_integers: bool) -> NDArray[Any]:
    try:
        wide = np.array(elements, np.float64)
        if not has_integers or not (np.abs(wide) >= _EXACT_INTEGERS).any():
            return wide
    except OverflowError:
        pass
    return np.array([_widen(at, value, dtype) for at, value in enumerate(elements)], np.float64)


def _widen(position: int, value: int | float, dtype: DType | None) -> float:
    try:
        nearest = float(value)
    except OverflowError:
        _out_of_range(position, dtype or DType.FLOAT64)
    if isinstance(value, float) or nearest == value or dtype is DType.FLOAT64:
        return nearest
    if dtype is None:
        raise _Refused(position, "is an integer that float64 cannot hold: name a dtype")
    is_odd = nearest / math.ulp(nearest) % 2  # see `_float32_to_odd`
    return nearest if is_odd else math.nextafter(nearest, math.inf * (1 if value > nearest else -1))


def _float32_to_odd(wide: NDArray[Any]) -> NDArray[Any]:
    """Avoids double rounding on the way from float64 to a narrow float, through float32.

    It truncates, and sets the last bit if anything was lost. The next rounding is then correct.
    """
    nearest = wide.astype(np.float32)
    bits = nearest.view(np.uint32)
    inexact = np.isfinite(wide) & (nearest != wide)
    bits -= inexact & (np.abs(nearest) > np.abs(wide))
    bits |= inexact
    return nearest
