"""Values in higher precision, each with the error that a kernel is allowed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kernelserve_api.dtypes import DType

Array: TypeAlias = NDArray[Any]
Axes: TypeAlias = int | Sequence[int]
Tolerance: TypeAlias = Array | float


@dataclass(frozen=True, slots=True)
class Expected:
    """An output has this type, and each element is within `tolerance` of `value`."""

    dtype: DType
    value: Array
    tolerance: Tolerance = 0.0
    signed_zeros: bool = False
    """Whether -0 and +0 count as different."""
    rivals: Array | None = None
    """For indices: a row for each element, which marks the other values that are right too."""

    def reshape(self, shape: tuple[int, ...]) -> "Expected":
        tolerance = np.broadcast_to(self.tolerance, self.value.shape)
        return replace(self, value=self.value.reshape(shape), tolerance=tolerance.reshape(shape))


class Estimate(NamedTuple):
    """An intermediate result: its true value, and the error allowed so far."""

    value: Array
    tolerance: Tolerance = 0.0

    @property
    def is_exact(self) -> bool:
        return isinstance(self.tolerance, float) and self.tolerance == 0

    def stored(self, dtype: DType, acc: DType) -> Expected:
        """The result after it is rounded from the accumulator's type to the output's."""
        if self.is_exact:
            return Expected(dtype, round_to(self.value, dtype))
        tolerance = self.tolerance + limits(acc).smallest_subnormal.astype(self.value.dtype)
        value = overflow(self.value, dtype) if saturates(dtype) else self.value
        if dtype.itemsize < acc.itemsize:
            tolerance = tolerance + ulp(np.abs(value) + tolerance, dtype) / 2
        return Expected(dtype, np.asarray(value), tolerance)


def limits(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]


def saturates(dtype: DType) -> bool:
    """Whether a float that is too large for the type, or infinite, becomes its largest."""
    return dtype.is_float and dtype.itemsize == 1


def accumulator(x: Array, acc_dtype: str | None) -> DType:
    if DType.of(x.dtype).as_float is DType.FLOAT64:
        return DType.FLOAT64
    return DType(acc_dtype or DType.FLOAT32)


def widen(array: Array, acc: DType) -> Array:
    """A copy in a type that has more digits and more range than the accumulator."""
    return np.array(array, np.longdouble if acc is DType.FLOAT64 else np.float64)


def ascending(axes: Axes, rank: int) -> tuple[int, ...]:
    return tuple(sorted(axis % rank for axis in ([axes] if isinstance(axes, int) else axes)))


def ulp(value: Array, dtype: DType) -> Array:
    """The distance between neighbouring numbers of `dtype` at each of these wider values."""
    info = limits(dtype)
    _, exponent = np.frexp(np.maximum(np.abs(value), float(info.smallest_normal)))
    return np.asarray(np.ldexp(value.dtype.type(1), exponent - 1 - info.nmant))


def round_to(value: Array, dtype: DType) -> Array:
    """Round wider values to nearest even, once. `astype` may go through float32 on its way."""
    step = ulp(value, dtype)
    rounded = overflow(np.rint(value / step) * step, dtype)
    return np.asarray(rounded + 0) if dtype.endswith("fnuz") else rounded  # which have no -0


def overflow(value: Array, dtype: DType) -> Array:
    largest = float(limits(dtype).max)
    beyond = np.copysign(largest if saturates(dtype) else np.inf, value)
    return np.where(np.abs(value) > largest, beyond, value)


def affine(estimate: Estimate, scale: Array | float, shift: Array | float, acc: DType) -> Estimate:
    """`estimate * scale + shift`, where each term may be rounded up to four times on the way."""
    product = estimate.value * scale
    rounding = 2 * float(limits(acc).eps) * (np.abs(product) + np.abs(shift))
    return Estimate(product + shift, estimate.tolerance * np.abs(scale) + rounding)
