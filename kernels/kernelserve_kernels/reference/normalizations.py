"""Layernorm, rmsnorm, groupnorm and batchnorm."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, Self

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


class Moments(NamedTuple):
    """What each slice of x is normalized by. All three broadcast against x."""

    mean: Estimate
    deviations: Array
    variance: Array

    @classmethod
    def of(cls, x: Array, over: tuple[int, ...], acc: DType, *, centered: bool = True) -> Self:
        wide = deviations = widen(x, acc)
        mean = Estimate(average(wide, over), SUM_BOUND[acc] * average(np.abs(wide), over))
        if centered:
            # A mean far above the spread is rounded even in the wider type, so centre twice.
            deviations = wide - mean.value
            deviations -= average(deviations, over)
        return cls(mean, deviations, average(np.square(deviations), over))

    @classmethod
    def given(cls, x: Array, over: tuple[int, ...], acc: DType, *running: Array) -> Self:
        mean, variance = (np.expand_dims(widen(statistic, acc), over) for statistic in running)
        return cls(Estimate(mean), widen(x, acc) - mean, variance)


def average(values: Array, over: tuple[int, ...]) -> Array:
    return np.asarray(values.sum(over, keepdims=True) / prod(values.shape[axis] for axis in over))


def other_axes(channel_axis: int, rank: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis != channel_axis % rank)


class Groups(NamedTuple):
    """Groupnorm is a layernorm of each sample's group, once the channel axis is split in two."""

    shape: tuple[int, ...]
    per_channel: tuple[int, ...]
    axes: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], groups: int, channel_axis: int) -> Self:
        axis = channel_axis % len(shape)
        split = (groups, shape[axis] // groups)
        return cls(
            shape=(*shape[:axis], *split, *shape[axis + 1 :]),
            per_channel=(*[1] * axis, *split, *[1] * (len(shape) - axis - 1)),
            axes=tuple(other for other in range(1, len(shape) + 1) if other != axis),
        )


@reference
def layernorm(x: Array, **fields: Any) -> dict[str, Expected]:
    return _normalize(x, centered=True, **fields)


@reference
def rmsnorm(x: Array, **fields: Any) -> dict[str, Expected]:
    return _normalize(x, centered=False, **fields)


@reference
def groupnorm(x: Array, groups: int, channel_axis: int = 1, **fields: Any) -> dict[str, Expected]:
    shape, per_channel, axes = Groups.of(x.shape, groups, channel_axis)
    for name, new in {"gamma": per_channel, "beta": per_channel, "residual": shape}.items():
        if name in fields:
            fields[name] = fields[name].reshape(new)
    outputs = layernorm(x.reshape(shape), axes=axes, **fields)
    for name in outputs.keys() & {"y", "sum"}:
        outputs[name] = outputs[name].reshape(x.shape)
    return outputs


@reference
def batchnorm(
    x: Array,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool = True,
    momentum: float = 0.1,
    channel_axis: int = 1,
    **fields: Any,
) -> dict[str, Expected]:
    acc, over = accumulator(x, fields.get("acc_dtype")), other_axes(channel_axis, x.ndim)
    for name in fields.keys() & {"gamma", "beta"}:
        fields[name] = np.expand_dims(fields[name], over)
    if running_mean is None or running_var is None:
        return layernorm(x, axes=over, **fields)
    if not training:
        given = Moments.given(x, over, acc, running_mean, running_var)
        return layernorm(x, axes=over, moments=given, **fields)

    moments, count = Moments.of(x, over, acc), prod(x.shape[axis] for axis in over)
    outputs = layernorm(x, axes=over, moments=moments, **fields)
    unbiased = moments.variance * count / (count - 1)
    for name, old, new, is_known in [
        ("running_mean", running_mean, moments.mean, count > 0),
        ("running_var", running_var, Estimate(unbiased, 2 * NORM_BOUND[acc] * unbiased), count > 1),
    ]:
        updated = Estimate(np.expand_dims(widen(old, acc), over))
        if is_known:
            updated = affine(new, momentum, (1 - momentum) * updated.value, acc)
        outputs[name] = updated.stored(acc, acc).reshape(old.shape)
    return outputs


def _normalize(
    x: Array,
    *,
    centered: bool,
    moments: Moments | None = None,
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

    def weights(given: Array | None, default: float) -> Array | float:
        return default if given is None else per_element(given, x.shape, over, acc)

    if residual is not None:
        x = round_to(x.astype(np.float64) + residual.astype(np.float64), dtype.as_float)
    mean, deviations, variance = moments or Moments.of(x, over, acc, centered=centered)
    inv_std = 1 / np.sqrt(variance + epsilon)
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
    inv_std = inv_std.squeeze(over)
    if stats and centered:
        outputs["mean"] = mean.stored(acc, acc).reshape(inv_std.shape)
    if stats:
        outputs["inv_std"] = Estimate(inv_std, NORM_BOUND[acc] * inv_std).stored(acc, acc)
    if residual is not None:
        outputs["sum"] = Expected(dtype.as_float, x)
    return outputs
