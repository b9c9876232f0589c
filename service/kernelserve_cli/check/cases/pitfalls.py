"""Inputs that other libraries have got wrong."""

from typing import Any

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_cli.check.case import Group
from kernelserve_cli.check.data import normal
from kernelserve_cli.check.probe import Probe, Skip
from kernelserve_kernels.reference import expect, softmax  # noqa: F401

cases = Group("pitfalls")


def as_given(probe: Probe, operation: str, values: Any, dtype: str, **fields: Any) -> None:
    probe.check(operation, x=np.array(values, dtype), **fields)


cases.add("large-mean", as_given, "layernorm", range(40_000, 40_004), "float32")
cases.add("constant-row", as_given, "layernorm", [1234] * 256, "float32", stats=True)
cases.add("float16-squares-overflow", as_given, "layernorm", [-300, 300] * 64, "float16")
cases.add("float16-sum-overflows", as_given, "reduce", [1000] * 4096, "float16", op="avg")
cases.add("max-of-minus-infinity", as_given, "reduce", [-np.inf] * 2, "f4", op="max", indices=1)
cases.add("first-tie-wins", as_given, "reduce", [2, 3, 0, 3, 3], "f4", op="max", indices=1)
cases.add("norm2-squares-overflow", as_given, "reduce", [1e20, 1, 1], "float32", op="norm2")
cases.add("sum-of-nothing", as_given, "reduce", [], "float32", op="add")
cases.add("confident-class", as_given, "softmax", [[10, 0], [0, 30]], "float32", log=True)
cases.add("big-endian", as_given, "reduce", range(1000), ">f4", op="add")


@cases.case
def outlier_first(probe: Probe) -> None:
    x = normal(probe.rng, (131_072,))
    x[0] = 10_000
    probe.check("layernorm", x=x, stats=True)


@cases.case
def more_rows_than_16_bits_count(probe: Probe) -> None:
    x = np.tile(np.arange(1, 5, dtype=np.float32), (65_537, 1))
    y = probe.check("layernorm", x=x).outputs["y"]
    probe.same_bits("equal rows", y, np.broadcast_to(y[0], y.shape))


@cases.case
def more_elements_than_32_bits_count(probe: Probe) -> None:
    rows, length = 2**20 + 3, 4096
    needed = 2 * rows * length * DType.FLOAT16.itemsize
    target = probe.target
    if target.shrinks or not target.runs_gpu_kernels or target.facts["memory_bytes"] < needed:
        raise Skip(f"needs a real GPU with {needed / 2**30:.0f} GiB, and full sizes")
    row = probe.put(normal(probe.rng, (1, length), DType.FLOAT16))
    x = row.remote.broadcast_to((rows, length))
    expected = expect("layernorm", x=row.local)["y"]
    y = probe.enter_context(probe.client.layernorm(x, keep=True))
    for index in (0, rows // 2, rows - 1):
        probe.judge(f"row {index:,} of {rows:,}", y[index : index + 1].numpy(), expected)
    # Every row is the same, so one that went unwritten shows in a column's extremes.
    for op in ("min", "max"):
        extremes = probe.client.reduce(y, op, axes=0, keepdims=True)
        probe.judge(f"{op} over {rows:,} rows", extremes, expected)


@cases.case
def misaligned_gamma(probe: Probe) -> None:
    x = normal(probe.rng, (5, 1024), DType.FLOAT16)
    gamma = probe.put(normal(probe.rng, (1025,), DType.FLOAT16)).view(lambda t: t[1:])
    misaligned = probe.check("layernorm", x=x, gamma=gamma).outputs["y"]
    aligned = probe.run("layernorm", x=x, gamma=gamma.local).outputs["y"]
    probe.same_bits("y with gamma 2 bytes into its buffer", misaligned, aligned)


@cases.case
def float32_gamma_on_float16(probe: Probe) -> None:
    x = normal(probe.rng, (5, 1024), DType.FLOAT16)
    probe.check("layernorm", x=x, gamma=normal(probe.rng, (1024,)))


@cases.case
def more_ones_than_float32_counts(probe: Probe) -> None:
    x = np.ones((probe.size(20_000_000, small=200_000), 2), np.float32)
    probe.check("reduce", x=x, op="avg", axes=0)


@cases.case
def min_over_a_tail_of_one(probe: Probe) -> None:
    probe.check("reduce", x=np.ones((2, 16_385, 1), np.float16), op="min", axes=(1, 2))


@cases.case
def nan_modes(probe: Probe) -> None:
    x = np.array([0, np.nan], np.float32)
    for mode in ("PROPAGATE_NAN", "NOT_PROPAGATE_NAN"):
        probe.check("reduce", x=x, op="max", indices=1, nan_propagation=mode)


@cases.case
def narrowing_rounds_once(probe: Probe) -> None:
    """Truncation gets 0.01 wrong. Rounding through float32 gets values beside a tie wrong."""
    for dtype, half_ulp in [("bfloat16", 2.0**-8), ("float16", 2.0**-11)]:
        ties = 1 + half_ulp * np.array([1, 3, 5])
        x = np.concatenate([[0.01, 1e-7, 3e-40, 65_519.9], ties, ties + 2e-12, ties - 2e-12])
        probe.check("reduce", x=x[:, None], op="max", axes=1, out_dtype=dtype)


def float32(**tensors: Any) -> dict[str, Any]:
    return {name: np.array(values, np.float32) for name, values in tensors.items()}


@cases.case
def gradient_of_more_rows_than_16_bits_count(probe: Probe) -> None:
    copies = (70_000, 1, 1)
    pair = float32(x=np.tile([[1, 2], [3, 4]], copies), dy=np.tile([[1, 0], [0, 2]], copies))
    for gamma in (None, np.ones((2, 2), np.float32)):
        probe.check("layernorm_backward", **pair, gamma=gamma, axes=(1, 2))


@cases.case
def gradient_of_alternating_signs(probe: Probe) -> None:
    pair = float32(x=np.tile([1, -1], (256, 64)), dy=np.ones((256, 128)))
    probe.check("layernorm_backward", **pair)


@cases.case
def gradient_with_a_zero_in_gamma(probe: Probe) -> None:
    probe.check("rmsnorm_backward", **float32(x=[1, 2, 3, 4], dy=[1] * 4, gamma=[1, 0, 2, 1]))


@cases.case
def gradient_of_a_class_that_underflows(probe: Probe) -> None:
    probe.check("softmax_backward", **float32(x=[0, 0, -200], dy=[1, 0, 2]), log=True)


@cases.case
def running_variance(probe: Probe) -> None:
    """Of a channel with a large mean, and of one sample, which has no unbiased variance."""
    for x in ([[99_999], [100_000], [100_001], [100_002]], [[3]]):
        probe.check("batchnorm", **float32(x=x, running_mean=[0], running_var=[1]), stats=True)
