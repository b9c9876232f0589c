"""Softmax and its logarithm."""

from collections.abc import Sequence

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
from kernelserve_kernels.reference.functions import Step, chain
from kernelserve_kernels.reference.normalizations import NORM_BOUND
from kernelserve_kernels.reference.registry import reference

FLOOR = 1e-30
"""The error that is allowed however small a result is."""


@reference
def softmax(
    x: Array,
    axes: Axes = -1,
    log: bool = False,
    post: Sequence[Step] = (),
    fast: bool = False,
    out_dtype: str | None = None,
    acc_dtype: str | None = None,
) -> dict[str, Expected]:
    x = x.astype(DType.of(x.dtype).as_float.numpy, copy=False)
    acc, over = accumulator(x, acc_dtype), ascending(axes, x.ndim)
    shifted = widen(x, acc)
    shifted -= shifted.max(over, keepdims=True, initial=-np.inf)
    powers = np.exp(shifted)
    if log:
        # Even the wider type would lose a small sum of the others, if it were added to 1.
        is_peak = shifted == 0
        others = np.where(is_peak, 0, powers).sum(over, keepdims=True)
        value = shifted - np.log1p(is_peak.sum(over, keepdims=True) - 1 + others)
        tolerance = NORM_BOUND[acc] * np.abs(value) + FLOOR
    else:
        value = powers / powers.sum(over, keepdims=True)
        tolerance = np.where(value > FLOOR, NORM_BOUND[acc] * value, FLOOR)
    tolerance[shifted == -np.inf] = 0
    result = chain(Estimate(value, tolerance), post, fast, acc)
    return {"y": result.stored(DType(out_dtype or DType.of(x.dtype)), acc)}
