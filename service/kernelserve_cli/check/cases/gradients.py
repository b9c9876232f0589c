"""The backward passes of layernorm, rmsnorm, groupnorm and softmax."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from kernelserve_api.dtypes import DType
from kernelserve_cli.check import data
from kernelserve_cli.check.case import Group
from kernelserve_cli.check.cases.common import SLICINGS, check_repeatable
from kernelserve_cli.check.cases.expressions import fn
from kernelserve_cli.check.data import BF16, F16, F32, F64, Slicing, normal
from kernelserve_cli.check.probe import Probe
from kernelserve_kernels.reference.estimates import Array, limits

layernorm, rmsnorm = Group("layernorm_backward"), Group("rmsnorm_backward")
groupnorm, softmax = Group("groupnorm_backward"), Group("softmax_backward")

Shape = tuple[int, ...]

MANY_SLICES = 700_001
"""More than a node keeps statistics for at one time."""


def hard_pairs(
    rng: Generator, operation: str, shape: tuple[int, int], dtype: DType
) -> Iterator[tuple[str, Array, Array, dict[str, Any]]]:
    """Each kind of data, its rows of x and of dy, and the options that it needs."""
    x, dy = rng.standard_normal((2, *shape))
    gradients = dict(data.for_gradients(rng, shape, dtype))
    yield from ((f"dy: {kind}", x, rows, {}) for kind, rows in gradients.items())
    if operation == softmax.name:
        yield from ((kind, rows, dy, {}) for kind, rows in data.for_softmax(rng, shape, dtype))
        return
    for kind, rows in (*data.for_norms(rng, shape, dtype), *data.non_finite(rng, x)):
        yield kind, rows, dy, {}
    small = float(limits(dtype).smallest_normal)
    for kind, rows in data.for_norms_without_epsilon(rng, shape, dtype):
        yield kind, rows, dy * small**0.5, {"epsilon": 0.0}  # With a larger dy, dx would overflow.
    yield "dy is x, so that dx cancels", x, x, {}
    near_the_limit = rng.random(shape) * (float(limits(dtype).max) / 8)
    yield "the sum of dy overflows", x * 64, near_the_limit, {"ignore": ["dgamma", "dbeta"]}
    # The variance is in range here, but x times dy is not.
    yield "large x, huge dy", x / small**0.35, gradients["huge"], {}
    yield "small x, tiny dy", x * small**0.35, gradients["tiny"], {"epsilon": 0.0}


def hard_data(
    probe: Probe, operation: str, slicing: Slicing, shape: Shape, dtype: DType, **fields: Any
) -> None:
    """`shape` is that of x, which has fewer axes than a slicing into groups."""
    for kind, *pair, options in hard_pairs(probe.rng, operation, slicing.rows, dtype):
        x, dy = (slicing.arrange(rows, dtype).reshape(shape) for rows in pair)
        probe.check(operation, kind, x=x, dy=dy, **fields | options)
    check_repeatable(probe, operation, **pair_of(probe, shape, dtype), **fields)


def pair_of(probe: Probe, shape: Shape, dtype: DType = F32) -> dict[str, Any]:
    """An x whose mean is not 0, and a dy."""
    x = (probe.rng.standard_normal(shape, np.float32) + 3).astype(dtype.numpy)
    return {"x": x, "dy": normal(probe.rng, shape, dtype)}


def drawn(probe: Probe, slicing: Slicing, options: dict[str, Any]) -> dict[str, Any]:
    """The fields of a request. An option that names a tensor gives its type."""
    shapes = {"gamma": slicing.slice_shape, "dy": slicing.shape, "dsum": slicing.shape}
    tensors = {
        name: normal(probe.rng, shapes[name], options[name]) for name in shapes if name in options
    }
    return {**options, **tensors, "axes": slicing.axes}


def slices(probe: Probe, operation: str, slicing: Slicing, dtype: DType, **options: Any) -> None:
    hard_data(probe, operation, slicing, slicing.shape, dtype, **drawn(probe, slicing, options))


def typed(probe: Probe, operation: str, slicing: Slicing, dtype: DType, **options: Any) -> None:
    x = probe.rng.uniform(0, 100, slicing.shape).astype(dtype.numpy)
    probe.check(operation, x=x, **drawn(probe, slicing, options))


def groups(probe: Probe, shape: Shape, count: int, axis: int, dtype: DType) -> None:
    gamma = normal(probe.rng, (shape[axis],), dtype)
    fields: dict[str, Any] = {"groups": count, "channel_axis": axis, "gamma": gamma}
    hard_data(probe, groupnorm.name, Slicing.of_groups(shape, count, axis), shape, dtype, **fields)


def large(
    probe: Probe, operation: str, full: Shape, small: Shape, dtype: DType, **fields: Any
) -> None:
    """Enough work for every block of a GPU, so that partial sums have to be merged."""
    tensors = pair_of(probe, probe.size(full, small=small), dtype)
    probe.check(operation, **tensors, **fields)
    check_repeatable(probe, operation, **tensors, **fields)


def pinned(probe: Probe, operation: str) -> None:
    """Each instance takes rows as itself, and gives way to `two_pass` for columns."""
    names = [listing.name for listing in probe.client.instances(operation)]
    probe.check_instances(operation, names, **pair_of(probe, (37, 96)))
    columns = pair_of(probe, (131, 136))
    for name in names:
        ran = probe.check(operation, **columns, axes=0, instance=name).run.instance
        probe.require(ran == "two_pass", f"{name} took columns as {ran}")


def around_the_limit(probe: Probe, operation: str, on_gpu: int, on_cpu: int) -> None:
    """A row is read once if it fits on the chip."""
    limit = on_gpu if probe.target.runs_gpu_kernels else on_cpu
    for length, family in [(limit, "one_pass"), (limit + 8, "two_pass")]:
        ran = probe.check(operation, **pair_of(probe, (3, length), BF16)).run.instance
        probe.require(ran.startswith(family), f"rows of {length:,} ran on {ran}")


def empty(probe: Probe, operation: str, **fields: Any) -> None:
    for shape in [(0, 8), (3, 0, 8), (3, 4, 0)]:
        probe.check(operation, **pair_of(probe, shape), **fields)


HARD: list[tuple[Group, str, DType, dict[str, Any]]] = [
    (layernorm, "short-rows", F32, {}),
    (layernorm, "odd-rows", F32, {"gamma": F32}),
    (layernorm, "rows", BF16, {"gamma": F32, "dsum": BF16}),
    (layernorm, "long-rows", F16, {"gamma": F16}),
    (layernorm, "split-rows", F32, {"gamma": F32, "dsum": F32}),
    (layernorm, "columns", F64, {"gamma": F64}),
    (layernorm, "alternate-axes", F32, {"gamma": F32}),
    (layernorm, "outer-axes", BF16, {}),
    (rmsnorm, "rows", F32, {"gamma": F32}),
    (rmsnorm, "odd-rows", F64, {"dsum": F64}),
    (rmsnorm, "split-rows", BF16, {"gamma": BF16}),
    (rmsnorm, "middle-axis", F16, {"gamma": F32, "dsum": F16}),
    (softmax, "odd-rows", F32, {}),
    (softmax, "long-columns", F32, {}),
    (softmax, "outer-axes", F64, {}),
    (softmax, "rows", BF16, {"log": True}),
    (softmax, "split-rows", F32, {"log": True}),
]
for group, name, dtype, options in HARD:
    label = f"{'log-' * ('log' in options)}{name}-{dtype}"
    group.add(label, slices, group.name, SLICINGS[name], dtype, **options)

for group, label, name, dtype, options in [
    (layernorm, "mixed-types", "rows", F16, {"dy": F32, "gamma": BF16, "dsum": F64}),
    (layernorm, "int16", "odd-rows", DType.INT16, {"dy": DType.INT8, "gamma": DType.INT32}),
    (
        layernorm,
        "wider-accumulator",
        "odd-rows",
        F32,
        {"dy": F32, "acc_dtype": F64, "out_dtype": F64},
    ),
    (rmsnorm, "float8", "rows", DType.FLOAT8_E4M3FN, {"dy": DType.FLOAT8_E5M2, "out_dtype": BF16}),
    (softmax, "int32", "columns", DType.INT32, {"dy": F16}),
]:
    group.add(label, typed, group.name, SLICINGS[name], dtype, **options)

groupnorm.add("channels-first", groups, (2, 30, 9, 7), 3, 1, F32)
groupnorm.add("channels-last", groups, (2, 9, 7, 24), 8, -1, BF16)
groupnorm.add("odd-channels-last", groups, (3, 5, 5, 7), 7, -1, F32)
groupnorm.add("large-groups", groups, (1, 20, 64, 64), 2, 1, F16)
groupnorm.add("no-spatial-axes", groups, (5, 30), 10, 1, F64)
for label, full, small, axis in [
    ("large-channels-first", (4, 40, 96, 96), (2, 8, 32, 32), 1),
    ("large-channels-last", (4, 96, 96, 40), (2, 32, 32, 8), -1),
]:
    groupnorm.add(label, large, groupnorm.name, full, small, BF16, groups=4, channel_axis=axis)

rmsnorm.add("many-rows", large, rmsnorm.name, (4099, 768), (131, 768), BF16)
layernorm.add("many-long-rows", large, layernorm.name, (67, 40_000), (5, 20_000), BF16)

for group, *longest in [(layernorm, 2**14, 2**15), (softmax, 2**15, 2**18)]:
    group.add("pinned", pinned, group.name)
    group.add("around-the-one-pass-limit", around_the_limit, group.name, *longest)
for group in (layernorm, rmsnorm, softmax):
    group.add("empty", empty, group.name)
groupnorm.add("empty", empty, groupnorm.name, groups=2)


@layernorm.case
def long_sums(probe: Probe) -> None:
    """The terms of each sum are equal, so their rounding errors add up."""
    x = np.tile(np.array([1, 2, 4], "f4"), (probe.size(1_000_000, small=20_000), 1))
    probe.check(layernorm.name, x=x, dy=np.full_like(x, 0.1))


@layernorm.case
def many_short_columns(probe: Probe) -> None:
    """They go in batches, each of which adds to dgamma and dbeta."""
    probe.check(layernorm.name, **pair_of(probe, (3, MANY_SLICES)), axes=0)


@layernorm.case
def one_value_in_a_slice(probe: Probe) -> None:
    probe.check(layernorm.name, **pair_of(probe, (5, 1)))


@groupnorm.case
def a_block_for_each_group(probe: Probe) -> None:
    """With enough groups to fill the device, a block takes both passes over one."""
    samples = probe.target.facts["compute_units"] // 2 + 1
    for shape, dtype in [((samples, 6, 37, 37), BF16), ((samples, 22, 14, 14), F32)]:
        slicing, gamma = Slicing.of_groups(shape, 2, 1), normal(probe.rng, (shape[1],))
        hard_data(probe, groupnorm.name, slicing, shape, dtype, groups=2, gamma=gamma)


@softmax.case
def a_block_for_each_row(probe: Probe) -> None:
    shape = (probe.target.facts["compute_units"] + 1, 2101)
    hard_data(probe, softmax.name, Slicing(shape, (1,)), shape, BF16, instance="two_pass")


@softmax.case
def least_normal_dy(probe: Probe) -> None:
    """Its products with the exponentials of a short slice are nearly subnormal."""
    tensors = pair_of(probe, (3, 4001))
    probe.check(softmax.name, x=tensors["x"], dy=tensors["dy"] * limits(F32).tiny, axes=0)


@rmsnorm.case
def dy_near_the_largest_float64(probe: Probe) -> None:
    """dx is far smaller, and nothing on the way to it may overflow."""
    x, dsum = normal(probe.rng, (2, 9, 1031), F64)
    dy = probe.rng.random(x.shape) * (limits(F64).max / 2)
    probe.check(rmsnorm.name, x=x * 64, dy=dy, dsum=dsum, ignore=["dgamma"])


@layernorm.case
def broadcast_gamma(probe: Probe) -> None:
    tensors = pair_of(probe, (6, 5, 40))
    for shape in [(1, 5, 1), (6, 1, 40), (6, 5, 40), (1, 1, 1)]:
        probe.check(layernorm.name, **tensors, gamma=normal(probe.rng, shape), axes=(-1, 1))


@layernorm.case
def infinite_dy(probe: Probe) -> None:
    """A scaled loss overflows, and its caller looks for a gradient that is not finite."""
    tensors, gamma = pair_of(probe, (9, 1031)), normal(probe.rng, (1031,))
    finite = probe.check(layernorm.name, **tensors, gamma=gamma).outputs
    tensors["dy"][0, 0] = np.inf
    for name, values in probe.run(layernorm.name, **tensors, gamma=gamma).outputs.items():
        probe.require(not np.isfinite(values[0]).any(), f"{name} hides an infinite dy")
        probe.same_bits(f"{name} beside an infinite dy", values[1:], finite[name][1:])


@layernorm.case
def views(probe: Probe) -> None:
    t = probe.put(normal(probe.rng, (40, 40)))
    transposed, backwards = t.view(lambda t: t.T), t.view(lambda t: t[::-1, ::-1])
    column = t.view(lambda t: t[:, 5])
    probe.check(layernorm.name, x=transposed, dy=backwards, gamma=column, dsum=t)
    misaligned = t.view(lambda t: t[::2, 1:33])
    of_a_sum = t.view(lambda t: t[:1, :1]).broadcast_to((20, 32))
    probe.check(layernorm.name, x=misaligned, dy=of_a_sum, gamma=t.view(lambda t: t[0, 3:35]))


@groupnorm.case
def permuted(probe: Probe) -> None:
    """PyTorch's channels-last images have their channels on axis 1, and a dy need not be like x."""
    x = probe.put(normal(probe.rng, (2, 9, 7, 30))).view(lambda t: t.transpose(0, 3, 1, 2))
    for dy in (x.view(lambda t: t[::-1]), normal(probe.rng, (2, 30, 9, 7))):
        probe.check(groupnorm.name, x=x, dy=dy, groups=3)


@rmsnorm.case
def expressions(probe: Probe) -> None:
    a, b = (normal(probe.rng, (37, 96)) for _ in range(2))
    probe.check(rmsnorm.name, x=fn("add", a, b), dy=fn("add", b, a[0]), gamma=fn("add", a[1], 1))


@layernorm.case
def batch(probe: Probe) -> None:
    """The gradient of half the sum of y's squares, with nothing but the inputs sent."""
    x, gamma = normal(probe.rng, (9, 1031)), normal(probe.rng, (1031,))
    steps = probe.client.batch()
    y = steps.layernorm(x, gamma)
    dy, *gradients = steps.run(y, *steps.layernorm_backward(probe.put(x).remote, y, gamma))
    alone = probe.check(layernorm.name, x=x, dy=dy, gamma=gamma).outputs
    for name, values in zip(alone, gradients, strict=True):
        probe.same_bits(f"{name} in a batch", values, alone[name])


cases = (*layernorm, *rmsnorm, *groupnorm, *softmax)
