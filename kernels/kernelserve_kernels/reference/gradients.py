"""The backward passes."""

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
    widen,
)
from kernelserve_kernels.reference.normalizations import Groups, Moments, average, other_axes
from kernelserve_kernels.reference.quantize import per_element
from kernelserve_kernels.reference.registry import reference
from kernelserve_kernels.reference.softmax import FLOOR, softmax

GRADIENT_BOUND = {DType.FLOAT32: 4e-5, DType.FLOAT64: 2e-11}
"""The error allowed in a gradient, as a share of the magnitudes of its terms."""


@reference
def layernorm_backward(x: Array, dy: Array, **fields: Any) -> dict[str, Expected]:
    return _differentiate(x, dy, centered=True, **fields)


@reference
def rmsnorm_backward(x: Array, dy: Array, **fields: Any) -> dict[str, Expected]:
    return _differentiate(x, dy, centered=False, **fields)


@reference
def groupnorm_backward(
    x: Array, dy: Array, groups: int, channel_axis: int = 1, **fields: Any
) -> dict[str, Expected]:
    shape, per_channel, axes = Groups.of(x.shape, groups, channel_axis)
    gamma = fields.pop("gamma", np.ones(per_channel)).reshape(per_channel)
    split = layernorm_backward(
        x.reshape(shape), dy.reshape(shape), gamma=gamma, axes=axes, **fields
    )
    return _reshaped(split, x.shape, (gamma.size,))


@reference
def batchnorm_backward(
    x: Array,
    dy: Array,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool = True,
    channel_axis: int = 1,
    **fields: Any,
) -> dict[str, Expected]:
    over, gamma = other_axes(channel_axis, x.ndim), fields.pop("gamma", None)
    gamma = np.ones(x.shape[channel_axis]) if gamma is None else gamma
    if not training and running_mean is not None and running_var is not None:
        acc = accumulator(x, fields.get("acc_dtype"))
        fields["frozen"] = Moments.given(x, over, acc, running_mean, running_var)
    outputs = layernorm_backward(x, dy, gamma=np.expand_dims(gamma, over), axes=over, **fields)
    return _reshaped(outputs, x.shape, gamma.shape)


@reference
def softmax_backward(
    x: Array,
    dy: Array,
    axes: Axes = -1,
    log: bool = False,
    fast: bool = False,
    out_dtype: str | None = None,
    acc_dtype: str | None = None,
) -> dict[str, Expected]:
    acc, over = accumulator(x, acc_dtype), ascending(axes, x.ndim)

    def total(values: Array) -> Array:
        return np.asarray(values.sum(over, keepdims=True))

    y, dy, bound = softmax(x, axes, acc_dtype=acc)["y"].value, widen(dy, acc), GRADIENT_BOUND[acc]
    # A tiny y may be wrong by FLOOR, as in the forward pass. A masked one is exactly 0.
    share, size = np.where((y > 0) & (y <= FLOOR), FLOOR / bound, y), np.abs(dy)
    if log:
        dx = Estimate(dy - y * total(dy), bound * (size + share * total(size)))
    else:
        dx = Estimate(y * (dy - total(y * dy)), bound * share * (size + total(share * size)))
    return {"dx": dx.stored(DType(out_dtype or DType.of(x.dtype).as_float), acc)}


def _reshaped(
    outputs: dict[str, Expected], x_shape: tuple[int, ...], gamma_shape: tuple[int, ...]
) -> dict[str, Expected]:
    return {
        name: output.reshape(x_shape if name == "dx" else gamma_shape)
        for name, output in outputs.items()
    }


def _differentiate(
    x: Array,
    dy: Array,
    *,
    centered: bool,
    frozen: Moments | None = None,
    gamma: Array | None = None,
    axes: Axes = -1,
    epsilon: float = 1e-5,
    dsum: Array | None = None,
    fast: bool = False,
    out_dtype: str | None = None,
    acc_dtype: str | None = None,
) -> dict[str, Expected]:
    """`frozen` moments do not depend on x, so no gradient flows through them."""
    acc, over = accumulator(x, acc_dtype), ascending(axes, x.ndim)
    gamma = np.ones([x.shape[axis] for axis in over]) if gamma is None else gamma
    weights, bound = per_element(gamma, x.shape, over, acc), GRADIENT_BOUND[acc]
    _, deviations, variance = frozen or Moments.of(x, over, acc, centered=centered)
    inv_std, dy = 1 / np.sqrt(variance + epsilon), widen(dy, acc)
    h, g = deviations * inv_std, dy * weights

    reach = 1 + np.abs(h)
    allowed = bound * inv_std * np.fmax.reduce(np.abs(g), over, keepdims=True, initial=0)
    if frozen:
        dx = Estimate(inv_std * g, allowed)
    else:
        shift = average(g, over) if centered else 0
        dx = Estimate(inv_std * (g - shift - h * average(g * h, over)), allowed * reach)
    if dsum is not None:
        dx = affine(dx, 1.0, widen(dsum, acc), acc)

    def per_weight(terms: Array, magnitudes: Array) -> Expected:
        shared = tuple(axis for axis, length in enumerate(weights.shape) if length == 1)
        total = Estimate(terms.sum(shared), bound * magnitudes.sum(shared))
        return total.stored(acc, acc).reshape(gamma.shape)

    outputs = {
        "dx": dx.stored(DType(out_dtype or DType.of(x.dtype).as_float), acc),
        "dgamma": per_weight(dy * h, np.abs(dy) * reach),
    }
    return outputs | {"dbeta": per_weight(dy, np.abs(dy))} if centered else outputs
