"""Quantization. Each step is monotonic, so bounds on a value give bounds on its code."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_kernels.reference.estimates import (
    Array,
    Axes,
    Estimate,
    Expected,
    accumulator,
    ascending,
    limits,
    overflow,
    round_to,
    ulp,
    widen,
)
from kernelserve_kernels.reference.registry import reference

QUOTIENT_ULPS = 2
"""How far from the true quotient the value that is rounded may be, in float32."""


@reference
def quantize(
    x: Array, acc_dtype: str | None = None, fast: bool = False, **fields: Any
) -> dict[str, Expected]:
    acc = accumulator(x, acc_dtype)
    return quantized(Estimate(round_to(widen(x, acc), acc)), acc, fields)


def quantized(estimate: Estimate, acc: DType, fields: Mapping[str, Any]) -> dict[str, Expected]:
    """`y` and `scale`, for unrounded values. None stands for a field's default."""
    return _quantized(estimate, acc, **{k: v for k, v in fields.items() if v is not None})


def per_element(weights: Array, shape: tuple[int, ...], axes: tuple[int, ...], acc: DType) -> Array:
    """Gamma or its like, ready to broadcast against x."""
    aligned = [length if axis in axes else 1 for axis, length in enumerate(shape)]
    return widen(weights if weights.ndim == len(shape) else weights.reshape(aligned), acc)


def _quantized(
    estimate: Estimate,
    acc: DType,
    out_dtype: Any,
    axes: Axes = -1,
    group_size: int | None = None,
    scale: Array | None = None,
    smooth_scale: Array | None = None,
    qmax: float | None = None,
) -> dict[str, Expected]:
    dtype, shape = DType.parse(out_dtype), estimate.value.shape
    over = ascending(axes, len(shape))
    largest = qmax or (float(limits(dtype).max) if dtype.is_float else 127.0)
    limit = float(round_to(widen(np.array(largest), acc), acc))
    # Every array of bounds has the low and the high one on a new first axis.
    error = np.where(np.isfinite(estimate.value), estimate.tolerance, 0)
    v = overflow(np.stack([estimate.value - error, estimate.value + error]), acc)
    if smooth_scale is not None:
        v = np.sort(
            round_to(v * round_to(per_element(smooth_scale, shape, over, acc), acc), acc), 0
        )

    spanned = tuple(axis + 1 for axis in over)
    groups = None if group_size is None else np.arange(shape[-1]) // min(group_size, shape[-1] + 1)
    scales = _scales(_peaks(v, spanned, groups), limit)
    if scale is None:
        returned = _between(scales, DType.FLOAT32)
    else:
        returned = Expected(DType.of(scale.dtype), widen(scale, acc) if _is_float(scale) else scale)
        given = widen(scale, acc).reshape(np.trim_zeros(np.array(scale.shape) - 1, "f") + 1)
        scales = np.stack([np.broadcast_to(given, scales.shape[1:])] * 2)
    divisors = np.expand_dims(scales, spanned) if groups is None else scales[..., groups]

    corners = np.concatenate([_quotients(v, divisors), _quotients(v, divisors[::-1])])
    slack = np.where(np.isinf(corners), 0, QUOTIENT_ULPS * ulp(corners, DType.FLOAT32))
    is_exact = (np.abs(np.frexp(divisors)[0]) == 0.5).all(0) | (corners == 0)
    slack = np.where(is_exact, 0, slack)
    bounds = np.clip([(corners - slack).min(0), (corners + slack).max(0)], -limit, limit)
    codes = round_to(bounds, dtype) if dtype.is_float else np.nan_to_num(np.rint(bounds))
    return {"y": _between(codes, dtype), "scale": returned}


def _is_float(array: Array) -> bool:
    return DType.of(array.dtype).is_float


def _peaks(v: Array, spanned: tuple[int, ...], groups: Array | None) -> Array:
    least = np.maximum(np.maximum(v[0], -v[1]), 0)
    magnitudes = np.stack([least, np.abs(v).max(0)])
    if groups is None:
        return np.asarray(magnitudes.max(spanned, initial=0))
    return np.maximum.reduceat(magnitudes, np.unique(groups, return_index=True)[1], axis=-1)


def _scales(peaks: Array, qmax: float) -> Array:
    """A float64 quotient is rounded twice on its way to float32."""
    quotients = np.stack([peaks[0] / qmax * (1 - 2**-52), peaks[1] / qmax * (1 + 2**-52)])
    return np.where(np.isfinite(peaks), round_to(quotients, DType.FLOAT32), np.nan)


def _quotients(v: Array, scales: Array) -> Array:
    return np.where((v == 0) & (scales == 0), v, v / scales)


def _between(bounds: Array, dtype: DType) -> Expected:
    low, high = bounds
    tolerance = np.where(low < high, (high - low) / 2, 0)
    return Expected(dtype, np.asarray(low + tolerance), tolerance)
