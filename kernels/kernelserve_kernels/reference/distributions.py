"""Histograms and quantiles."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import NanPropagation
from kernelserve_kernels.reference.estimates import Array, Axes, Expected, ascending, round_to, ulp
from kernelserve_kernels.reference.registry import reference


@reference
def histogram(
    x: Array,
    bins: int,
    range: Sequence[float] | None = None,
    axes: Axes | None = None,
    keepdims: bool = False,
    acc_dtype: str | None = None,
    fast: bool = False,
) -> dict[str, Expected]:
    rows, shape = _slices(x, axes, keepdims)
    finite = rows[np.isfinite(rows)]
    low, high = range or ((finite.min(), finite.max()) if finite.size else (0, 1))
    if low == high:
        low, high = low - 0.5, high + 0.5
    edges = _edges(float(low), float(high), bins)
    row, column = np.nonzero((rows >= low) & (rows <= high))
    found = np.searchsorted(edges[:-1], rows[row, column], side="right") - 1
    counts = np.bincount(row * bins + found, minlength=len(rows) * bins)
    return {
        "counts": Expected(DType.INT64, counts.reshape(*shape, bins)),
        "edges": Expected(DType.FLOAT64, edges),
    }


@reference
def quantile(
    x: Array,
    q: float | Sequence[float],
    axes: Axes | None = None,
    keepdims: bool = False,
    method: str = "linear",
    nan_propagation: Any = NanPropagation.PROPAGATE_NAN,
    out_dtype: str | None = None,
    acc_dtype: str | None = None,
    fast: bool = False,
) -> dict[str, Expected]:
    dtype = DType(out_dtype or DType.of(x.dtype).as_float)
    rows, shape = _slices(x, axes, keepdims)
    present = (~np.isnan(rows)).sum(1)
    if NanPropagation(nan_propagation) is NanPropagation.PROPAGATE_NAN:
        present[present < rows.shape[1]] = 0
    # Each row ends with a NaN, which is what a slice with no elements gives.
    ordered = np.sort(np.pad(rows, [(0, 0), (0, 1)], constant_values=np.nan)).astype(np.longdouble)
    position = np.where(present, np.multiply.outer(q, present - 1.0), -1)
    lower, higher = (
        ordered[np.arange(len(rows)), rounded(position).astype(np.int64)]
        for rounded in (np.floor, np.ceil)
    )
    a, b = higher if method == "higher" else lower, lower if method == "lower" else higher
    share = (position - np.floor(position)).astype(np.longdouble)
    mixed = a * (1 - share) + b * share
    is_exact = (a == b) | ~np.isfinite(mixed)
    value = np.where(a == b, a, mixed)
    slack = 4 * ulp(np.maximum(np.abs(a), np.abs(b)), DType.FLOAT64)
    tolerance = np.where(is_exact, 0, slack + ulp(np.abs(value) + slack, dtype) / 2)
    value = np.where(is_exact, round_to(value, dtype), value)
    full = (*np.shape(q), *shape)
    return {"y": Expected(dtype, value.reshape(full), tolerance.reshape(full))}


def _slices(x: Array, axes: Axes | None, keepdims: bool) -> tuple[Array, list[int]]:
    """A row of float64 for each slice, and the shape that the slices have."""
    reduced = ascending(range(x.ndim) if axes is None else axes, x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    shape = [x.shape[axis] if axis in kept else 1 for axis in (range(x.ndim) if keepdims else kept)]
    rows = x.transpose(*kept, *reduced).astype(np.float64)
    return rows.reshape(prod(shape), prod(x.shape[axis] for axis in reduced)), shape


def _edges(low: float, high: float, bins: int) -> Array:
    """NumPy's, also for the ranges that it refuses as too wide or too narrow."""
    if np.isinf(high - low):
        return 2 * _edges(low / 2, high / 2, bins)
    if (high - low) / bins == 0:
        return np.array([low] * bins + [high])
    return np.minimum(np.linspace(low, high, bins + 1), high)
