"""Layernorm, rmsnorm and groupnorm."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_kernels.reference.estimates import (
    Array,
    Axes,
    Estimate,
    Expected,
    accumulator,
    affine,
    ascending,
    round_to,
    widen,
)
from kernelserve_kernels.reference.functions import Step, chain
from kernelserve_kernels.reference.quantize import per_element, quantized
from kernelserve_kernels.reference.reductions import SUM_BOUND
from kernelserve_kernels.reference.registry import reference

NORM_BOUND = {DType.FLOAT32: 2e-5, DType.FLOAT64: 1e-11}
"""Times 1 + |result| for a normalized value or a log-softmax; relative for inv_std and softmax."""


@reference
def layernorm(x: Array, **fields: Any) -> dict[str, Expected]:
    return _normalize(x, centered=True, **fields)


@reference
def rmsnorm(x: Array, **fields: Any) -> dict[str, Expected]:
    return _normalize(x, centered=False, **fields)


@reference
def groupnorm(x: Array, groups: int, channel_axis: int = 1, **fields: Any) -> dict[str, Expected]:
    """A layernorm of each sample's group, once the channel axis is split in two."""
    axis = channel_axis % x.ndim
    split = (groups, x.shape[axis] // groups)
    shape = (*x.shape[:axis], *split, *x.shape[axis + 1 :])
    per_channel = (*[1] * axis, *split, *[1] * (x.ndim - axis - 1))
    for name, new in {"gamma": per_channel, "beta": per_channel, "residual": shape}.items():
        if name in fields:
            fields[name] = fields[name].reshape(new)
    axes = [other for other in range(1, len(shape)) if other != axis]
    outputs = layernorm(x.reshape(shape), axes=axes, **fields)
    for name in outputs.keys() & {"y", "sum"}:
        whole = outputs[name]
        tolerance = np.broadcast_to(whole.tolerance, shape).reshape(x.shape)
        outputs[name] = Expected(whole.dtype, whole.value.reshape(x.shape), tolerance)
    return outputs


def _normalize(
    x: Array,
    *,
    centered: bool,
    gamma: Array | None = None,
    beta: Array | None = None,
    axes: Axes = -1,
    epsilon: float = 1e-5,
    stats: bool = False,
    residual: Array | None = None,
    quantize: Any = None,
    scale: Array | None = None,
    smooth_scale: Array | None = None,
    post: Sequence[Step] = (),
    fast: bool = False,
    out_dtype: str | None = None,
    acc_dtype: str | None = None,
) -> dict[str, Expected]:
    dtype, acc, over = DType.of(x.dtype), accumulator(x, acc_dtype), ascending(axes, x.ndim)
    length = prod(x.shape[axis] for axis in over)

    def average(values: Array) -> Array:
        return np.asarray(values.sum(over, keepdims=True) / length)

    def weights(given: Array | None, default: float) -> Array | float:
        return default if given is None else per_element(given, x.shape, over, acc)

    if residual is not None:
        x = round_to(x.astype(np.float64) + residual.astype(np.float64), dtype.as_float)
    wide = deviations = widen(x, acc)
    if centered:
        # A mean far above the spread is rounded even in the wider type, so centre twice.
        deviations = wide - average(wide)
        deviations -= average(deviations)
    inv_std = 1 / np.sqrt(average(np.square(deviations)) + epsilon)
    normalized = deviations * inv_std

    result = Estimate(normalized, NORM_BOUND[acc] * (1 + np.abs(normalized)))
    if gamma is not None or beta is not None:
        result = affine(result, weights(gamma, 1.0), weights(beta, 0.0), acc)
    result = chain(result, post, fast, acc)
    if quantize is None:
        outputs = {"y": result.stored(DType(out_dtype or dtype.as_float), acc)}
    else:
        given = quantize if isinstance(quantize, Mapping) else {"out_dtype": quantize}
        scales = {"scale": scale, "smooth_scale": smooth_scale}
        outputs = quantized(result, acc, scales | {k: v for k, v in given.items() if v is not None})
    if stats and centered:
        mean, magnitude = average(wide).squeeze(over), average(np.abs(wide)).squeeze(over)
        outputs["mean"] = Estimate(mean, SUM_BOUND[acc] * magnitude).stored(acc, acc)
    if stats:
        inv_std = inv_std.squeeze(over)
        outputs["inv_std"] = Estimate(inv_std, NORM_BOUND[acc] * inv_std).stored(acc, acc)
    if residual is not None:
        outputs["sum"] = Expected(dtype.as_float, x)
    return outputs
