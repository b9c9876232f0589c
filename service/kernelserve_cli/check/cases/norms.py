"""Rmsnorm, groupnorm and softmax."""

from typing import Any

from kernelserve_api.dtypes import DType
from kernelserve_cli.check import data
from kernelserve_cli.check.case import Group
from kernelserve_cli.check.cases.common import SLICINGS, TALL_COLUMNS, check_repeatable
from kernelserve_cli.check.cases.layernorm import hard_data
from kernelserve_cli.check.data import BF16, F16, F32, F64, Slicing, normal
from kernelserve_cli.check.probe import Probe

rmsnorm, groupnorm, softmax = Group("rmsnorm"), Group("groupnorm"), Group("softmax")


@rmsnorm.case
def residual_and_gamma(probe: Probe) -> None:
    x, residual = (normal(probe.rng, (7, 4096), BF16) for _ in range(2))
    probe.check("rmsnorm", x=x, residual=residual, gamma=normal(probe.rng, (4096,)))


def groups(probe: Probe, shape: tuple[int, ...], count: int, axis: int, dtype: DType) -> None:
    gamma, beta = (normal(probe.rng, (shape[axis],), dtype) for _ in range(2))
    fields: dict[str, Any] = {"groups": count, "channel_axis": axis, "gamma": gamma, "beta": beta}
    slicing = Slicing.of_groups(shape, count, axis)

    def check(kinds: data.Kinds, **more: Any) -> None:
        for kind, rows in kinds:
            x = slicing.arrange(rows, dtype).reshape(shape)
            probe.check("groupnorm", kind, x=x, **fields, **more)

    check(data.for_norms(probe.rng, slicing.rows, dtype))
    check(data.for_norms_without_epsilon(probe.rng, slicing.rows, dtype), epsilon=0.0)
    check(data.non_finite(probe.rng, normal(probe.rng, slicing.rows)))
    check_repeatable(probe, "groupnorm", x=normal(probe.rng, shape, dtype), **fields)


@groupnorm.case
def sample_by_sample(probe: Probe) -> None:
    """A sample's bits do not depend on those sent with it, though a tile may span several."""
    x = normal(probe.rng, (3, 17, 17, 20), F16)
    fields: dict[str, Any] = {"groups": 4, "channel_axis": -1}
    whole = probe.check("groupnorm", x=x, **fields).outputs["y"]
    for part in (slice(1, 2), slice(1, None)):
        y = probe.run("groupnorm", x=x[part], **fields).outputs["y"]
        probe.same_bits(f"samples {part.start}:{part.stop}", y, whole[part])


@groupnorm.case
def without_weights(probe: Probe) -> None:
    x = normal(probe.rng, (3, 6, 11))
    for count in (1, 6):
        probe.check("groupnorm", x=x, groups=count, epsilon=1e-2)


def masks_and_ranges(probe: Probe, slicing: Slicing, dtype: DType, **options: Any) -> None:
    for kind, rows in data.for_softmax(probe.rng, slicing.rows, dtype):
        probe.check("softmax", kind, x=slicing.arrange(rows, dtype), axes=slicing.axes, **options)
    x = normal(probe.rng, slicing.shape, dtype)
    check_repeatable(probe, "softmax", x=x, axes=slicing.axes, **options)


for name, dtype in [("odd-rows", F32), ("split-rows", BF16), ("columns", F64), ("rows", F16)]:
    rmsnorm.add(f"{name}-{dtype}", hard_data, "rmsnorm", SLICINGS[name], dtype)

groupnorm.add("channels-first", groups, (2, 12, 9, 7), 4, 1, F32)
groupnorm.add("channels-last", groups, (2, 9, 7, 24), 3, -1, BF16)
groupnorm.add("channels-last-in-parts", groups, (2, 17, 17, 20), 4, -1, F16)
groupnorm.add("large-groups", groups, (1, 20, 64, 64), 2, 1, F16)
groupnorm.add("no-spatial-axes", groups, (5, 32), 8, 1, F64)

for name, dtype, log in [
    ("odd-rows", F32, False),
    ("split-rows", F32, False),
    ("long-columns", F32, False),
    ("rows", F16, False),
    ("outer-axes", F64, False),
    ("short-rows", F32, True),
    ("split-rows", BF16, True),
    ("middle-axis", F64, True),
]:
    softmax.add(f"{'log-' * log}{name}-{dtype}", masks_and_ranges, SLICINGS[name], dtype, log=log)
softmax.add("tall-columns-bfloat16", masks_and_ranges, TALL_COLUMNS, BF16)

cases = (*rmsnorm, *groupnorm, *softmax)
