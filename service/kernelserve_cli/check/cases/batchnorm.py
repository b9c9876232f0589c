"""Batchnorm and its backward pass, in training and by the running statistics."""

from typing import Any

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_cli.check import data
from kernelserve_cli.check.case import Group
from kernelserve_cli.check.cases import gradients
from kernelserve_cli.check.cases.common import check_repeatable
from kernelserve_cli.check.cases.expressions import fn
from kernelserve_cli.check.cases.gradients import MANY_SLICES, Shape, pair_of
from kernelserve_cli.check.data import BF16, F16, F32, F64, Slicing, normal
from kernelserve_cli.check.probe import Probe
from kernelserve_kernels.reference.normalizations import other_axes

forward, backward = Group("batchnorm"), Group("batchnorm_backward")


def state(probe: Probe, channels: int, dtype: DType = F32) -> dict[str, Any]:
    """What both passes take of a layer's tensors."""
    gamma, mean = normal(probe.rng, (2, channels), dtype)
    variance = probe.rng.uniform(0.1, 2, channels).astype(dtype.numpy)
    return {"gamma": gamma, "running_mean": mean, "running_var": variance}


def layer(probe: Probe, channels: int, dtype: DType = F32) -> dict[str, Any]:
    """What the forward pass takes, for all its outputs."""
    return state(probe, channels, dtype) | {
        "beta": normal(probe.rng, (channels,), dtype),
        "stats": True,
    }


def hard_data(probe: Probe, shape: Shape, axis: int, dtype: DType, weights: DType) -> None:
    slicing = Slicing(shape, other_axes(axis, len(shape)))
    fields: dict[str, Any] = layer(probe, shape[axis], weights) | {"channel_axis": axis}

    def check(kinds: data.Kinds, **more: Any) -> None:
        for kind, rows in kinds:
            probe.check(forward.name, kind, x=slicing.arrange(rows, dtype), **fields, **more)

    check(data.for_norms(probe.rng, slicing.rows, dtype))
    check(data.for_norms_without_epsilon(probe.rng, slicing.rows, dtype), epsilon=0.0, momentum=1)
    # Beside an infinity the mean may be that infinity or NaN.
    check(
        data.non_finite(probe.rng, normal(probe.rng, slicing.rows)), ignore=["mean", "running_mean"]
    )
    check_repeatable(probe, forward.name, x=normal(probe.rng, shape, dtype), **fields)


def hard_gradients(probe: Probe, shape: Shape, axis: int, dtype: DType, weights: DType) -> None:
    slicing, gamma = (
        Slicing(shape, other_axes(axis, len(shape))),
        normal(probe.rng, (shape[axis],), weights),
    )
    gradients.hard_data(probe, backward.name, slicing, shape, dtype, gamma=gamma, channel_axis=axis)


def both_ways(probe: Probe, x: Any, dy: Any, channels: int, **options: Any) -> None:
    probe.check(forward.name, x=x, **layer(probe, channels) | options)
    probe.check(backward.name, x=x, dy=dy, **state(probe, channels) | options)


def frozen(probe: Probe, shape: Shape, axis: int, dtype: DType) -> None:
    """No value of x or dy affects another's y or dx."""
    slicing, channels = Slicing(shape, other_axes(axis, len(shape))), shape[axis]
    options: dict[str, Any] = {"channels": channels, "channel_axis": axis, "training": False}
    noise = normal(probe.rng, slicing.rows)
    for _, rows in data.non_finite(probe.rng, noise):
        both_ways(probe, slicing.arrange(rows, dtype), normal(probe.rng, shape, dtype), **options)
    x, dy = (
        slicing.arrange(rows, dtype)
        for rows in (noise + 1e5, data.planted(probe.rng, noise, np.nan))
    )
    both_ways(probe, x, dy, running_mean=np.full(channels, 1e5, np.float32), **options)


def large(probe: Probe, full: Shape, small: Shape, axis: int) -> None:
    """Each channel is cut into parts."""
    shape = probe.size(full, small=small)
    both_ways(probe, **pair_of(probe, shape, BF16), channels=shape[axis], channel_axis=axis)


for name, *layout in [
    ("channels-first", (5, 3, 9, 7), 1, F32, F32),
    ("channels-last", (4, 9, 7, 24), -1, BF16, F32),
    ("odd-channels-last", (37, 11, 33), -1, F32, F32),
    ("whole-vectors", (4, 6, 32, 32), 1, F16, F16),
    ("no-spatial-axes", (131, 10), 1, F64, F64),
]:
    forward.add(name, hard_data, *layout)
    backward.add(name, hard_gradients, *layout)

forward.add("frozen-channels-first", frozen, (5, 3, 9, 7), 1, F32)
forward.add("frozen-channels-last", frozen, (4, 9, 7, 24), -1, BF16)
forward.add("large-channels-first", large, (32, 12, 56, 56), (4, 3, 56, 56), 1)
forward.add("large-channels-last", large, (16, 56, 56, 24), (1, 56, 28, 24), -1)


@forward.case
def a_block_for_each_channel(probe: Probe) -> None:
    """With enough channels to fill the device, a block takes both passes over one."""
    shape = (11, probe.target.facts["compute_units"] + 1, 14, 14)
    hard_data(probe, shape, 1, F16, F32)
    hard_gradients(probe, shape, 1, F16, F32)


@forward.case
def many_channels(probe: Probe) -> None:
    both_ways(probe, **pair_of(probe, (2, MANY_SLICES)), channels=MANY_SLICES)


@forward.case
def one_value_in_a_channel(probe: Probe) -> None:
    both_ways(probe, **pair_of(probe, (1, 33)), channels=33)


@forward.case
def empty(probe: Probe) -> None:
    for shape in [(0, 8), (3, 0, 8), (3, 4, 0)]:
        for training in (True, False):
            both_ways(probe, **pair_of(probe, shape), channels=shape[1], training=training)


@forward.case
def no_overflow_on_the_way(probe: Probe) -> None:
    """Each result fits, though x - mean, inv_std or the variance does not."""
    x, ones = np.array([[3e38, 1], [1e38, 1]], np.float32), np.ones(2, np.float32)
    running = {"running_mean": ones * -3e38, "running_var": ones * 1e30}
    probe.check(forward.name, x=x, **running, training=False)
    probe.check(forward.name, x=x, epsilon=1e-80)
    x, running = np.array([[1e155, 1], [-1e155, 2]]), dict.fromkeys(running, np.ones(2))
    probe.check(forward.name, x=x, **running, momentum=1e-3)


@forward.case
def without_weights(probe: Probe) -> None:
    tensors = pair_of(probe, (5, 3, 9, 7))
    probe.check(forward.name, x=tensors["x"], epsilon=1e-2)
    probe.check(backward.name, **tensors, epsilon=1e-2)


@forward.case
def views(probe: Probe) -> None:
    x = probe.put(normal(probe.rng, (4, 9, 7, 34))).view(
        lambda t: t.transpose(0, 3, 1, 2)[::-1, 1:]
    )
    of_a_mean = probe.put(normal(probe.rng, (4, 33, 1, 1))).broadcast_to(x.local.shape)
    spaced = probe.put(probe.rng.uniform(0.1, 2, 66).astype(np.float32)).view(lambda t: t[::-2])
    both_ways(probe, x, of_a_mean, 33, gamma=spaced, running_var=spaced)


@forward.case
def integers_and_expressions(probe: Probe) -> None:
    image = probe.rng.integers(256, size=(37, 11, 33), dtype=np.uint8)
    dy = fn("mul", normal(probe.rng, image.shape), 0.5)
    both_ways(probe, image, dy, 33, channel_axis=-1, acc_dtype=F64, out_dtype=F16)


@forward.case
def fused_post(probe: Probe) -> None:
    x = normal(probe.rng, (5, 3, 9, 7))
    probe.check(forward.name, x=x, **layer(probe, 3), post=["swish"], momentum=0)


cases = (*forward, *backward)
