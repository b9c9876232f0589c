"""Describe, logsumexp and compare."""

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_kernels.reference.estimates import (
    Array,
    Axes,
    Estimate,
    Expected,
    accumulator,
    ascending,
    widen,
)
from kernelserve_kernels.reference.reductions import as_rows, reduced_shape
from kernelserve_kernels.reference.registry import reference

F32, F64 = DType.FLOAT32, DType.FLOAT64

BOUND = {F32: 2e-5, F64: 1e-11}

_CLOSE = {
    DType.BFLOAT16: (1.6e-2, 1e-5),
    DType.FLOAT16: (1e-3, 1e-5),
    F32: (1.3e-6, 1e-5),
    F64: (1e-7, 1e-7),
}


@reference
def describe(
    x: Array,
    axes: Axes | None = None,
    keepdims: bool = False,
    fast: bool = False,
    out_dtype: str | None = None,
    acc_dtype: str | None = None,
) -> dict[str, Expected]:
    acc = accumulator(x, acc_dtype)
    rows, shape = _slices(widen(x.astype(np.float64), acc), axes, keepdims)
    finite = np.isfinite(rows)
    count = finite.sum(1)
    low, high = (
        np.where(count > 0, end(rows, axis=1, where=finite, initial=start), np.nan)
        for end, start in ((np.min, np.inf), (np.max, -np.inf))
    )
    above = np.where(finite, rows - low[:, None], 0)
    offset = above.sum(1) / count
    std = np.sqrt(np.square(np.where(finite, above - offset[:, None], 0)).sum(1) / count)
    mean, error = low + offset, BOUND[acc] * std
    counts = {"finite": count, "nan": np.isnan(rows).sum(1), "inf": np.isinf(rows).sum(1)}
    return {
        **{f"{kind}_count": Expected(DType.INT64, n.reshape(shape)) for kind, n in counts.items()},
        "min": Expected(F64, low.reshape(shape)),
        "max": Expected(F64, high.reshape(shape)),
        "mean": _within(mean, error + 2.0**-52 * np.abs(mean), shape),
        "std": _within(std, error, shape),
    }


@reference
def logsumexp(
    x: Array,
    axes: Axes | None = None,
    keepdims: bool = False,
    fast: bool = False,
    out_dtype: str | None = None,
    acc_dtype: str | None = None,
) -> dict[str, Expected]:
    acc = accumulator(x, acc_dtype)
    rows, shape = _slices(widen(x, acc), axes, keepdims)
    top = rows.max(1, initial=-np.inf)
    y = np.where(np.isfinite(top), top + np.log(np.exp(rows - top[:, None]).sum(1)), top)
    estimate = Estimate(y.reshape(shape), BOUND[acc] * (1 + np.abs(y.reshape(shape))))
    return {"y": estimate.stored(DType(out_dtype or DType.of(x.dtype).as_float), acc)}


@reference
def compare(
    x: Array,
    expected: Array,
    axes: Axes | None = None,
    keepdims: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    fast: bool = False,
    out_dtype: str | None = None,
    acc_dtype: str | None = None,
) -> dict[str, Expected]:
    """Each pair is judged in float64, so a kernel must find the very same mismatches."""
    floats = [dtype for dtype in map(DType.of, (x.dtype, expected.dtype)) if dtype.is_float]
    defaults = [_CLOSE.get(dtype, (0.0, 0.0)) for dtype in floats]
    close = (0.0, 0.0) if (0.0, 0.0) in defaults else max(defaults, default=(0.0, 0.0))
    rtol, atol = close[0] if rtol is None else rtol, close[1] if atol is None else atol

    # A long double holds every integer, and every difference that a float64 would not round.
    wide = np.float64 if floats else np.longdouble
    a, shape = _slices(x.astype(wide), axes, keepdims)
    b, _ = _slices(np.broadcast_to(expected, x.shape).astype(wide), axes, keepdims)
    finite, is_alike = np.isfinite(a) & np.isfinite(b), (a == b) | (np.isnan(a) & np.isnan(b))
    error, b = (np.where(finite, each, 0).astype(np.float64) for each in (a - b, b))
    excess = np.where(finite | is_alike, np.abs(error) - (atol + rtol * np.abs(b)), np.inf)
    mismatches = (excess > 0).sum(1)
    worst = np.where(mismatches > 0, np.fmax(excess, 0).argmax(1) if excess.size else 0, -1)

    largest, count = np.abs(error).max(1, initial=0), np.maximum(finite.sum(1), 1)
    error, b = widen(error, F64), widen(b, F64)
    relative = np.where(largest > 0, np.sqrt(np.square(error).sum(1) / np.square(b).sum(1)), 0)
    return {
        "mismatches": Expected(DType.INT64, mismatches.reshape(shape)),
        "worst": Expected(DType.INT64, worst.reshape(shape)),
        "max_abs_error": Expected(F64, largest.reshape(shape)),
        "rel_l2_error": _within(relative, BOUND[F64] * relative, shape),
        "bias": _within(error.sum(1) / count, BOUND[F64] * np.abs(error).sum(1) / count, shape),
    }


def _slices(x: Array, axes: Axes | None, keepdims: bool) -> tuple[Array, list[int]]:
    """A row for each slice, and the shape of an output."""
    reduced = ascending(range(x.ndim) if axes is None else axes, x.ndim)
    return np.ascontiguousarray(as_rows(x, reduced)), reduced_shape(x, reduced, keepdims)


def _within(value: Array, tolerance: Array, shape: list[int]) -> Expected:
    return Estimate(value.reshape(shape), tolerance.reshape(shape)).stored(F64, F64)
