"""Layernorm: each slicing on hard data, then each option."""

from typing import Any

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_cli.check import data
from kernelserve_cli.check.case import Group
from kernelserve_cli.check.cases.common import SLICINGS, TALL_COLUMNS, check_repeatable
from kernelserve_cli.check.data import BF16, F16, F32, F64, Slicing, normal
from kernelserve_cli.check.probe import Probe

cases = Group("layernorm")


SLICINGS_BY_TYPE = {
    F32: list(SLICINGS),
    F16: ["rows", "long-rows", "middle-axis"],
    BF16: ["odd-rows", "columns", "split-rows"],
    F64: ["short-rows", "odd-rows", "split-rows", "long-columns"],
}


def hard_data(probe: Probe, operation: str, slicing: Slicing, dtype: DType, **options: Any) -> None:
    fields = {"axes": slicing.axes, "stats": True, **options}
    for kind, rows in data.for_norms(probe.rng, slicing.rows, dtype):
        probe.check(operation, kind, x=slicing.arrange(rows, dtype), **fields)
    for kind, rows in data.for_norms_without_epsilon(probe.rng, slicing.rows, dtype):
        probe.check(operation, kind, x=slicing.arrange(rows, dtype), epsilon=0.0, **fields)
    for kind, rows in data.non_finite(probe.rng, normal(probe.rng, slicing.rows)):
        # Beside an infinity the mean may be that infinity or NaN.
        probe.check(operation, kind, x=slicing.arrange(rows, dtype), ignore=["mean"], **fields)
    check_repeatable(probe, operation, x=normal(probe.rng, slicing.shape, dtype), **fields)


def weighted(probe: Probe, slicing: Slicing, dtype: DType, **types: DType) -> None:
    """`types` has the types of gamma, beta and residual, where they are given, and of results."""
    fields: dict[str, Any] = dict(types)
    for name in ("gamma", "beta", "residual"):
        if name in types:
            shape = slicing.shape if name == "residual" else slicing.slice_shape
            fields[name] = normal(probe.rng, shape, types[name])
    x = normal(probe.rng, slicing.shape, dtype)
    probe.check("layernorm", x=x, axes=slicing.axes, stats="residual" in types, **fields)


def row_by_row(probe: Probe, rows: int, length: int, dtype: DType) -> None:
    """A row's bits depend neither on its neighbours, nor on their number, nor on its address."""
    rows = probe.size(rows, small=min(rows, 19))
    x = normal(probe.rng, (rows, length), dtype)
    x[2] *= 1e30 if dtype is not F16 else 1e4  # may send its neighbours down a slower path
    whole = probe.check("layernorm", x=x, stats=True).outputs
    for part in [*(slice(row, row + 1) for row in range(min(rows, 256))), slice(3, None)]:
        for name, values in probe.run("layernorm", x=x[part], stats=True).outputs.items():
            probe.same_bits(f"{name} of rows {part.start}:{part.stop}", values, whole[name][part])


for dtype, names in SLICINGS_BY_TYPE.items():
    for name in names:
        cases.add(f"{name}-{dtype}", hard_data, "layernorm", SLICINGS[name], dtype)

cases.add("tall-columns-float16", hard_data, "layernorm", TALL_COLUMNS, F16)
cases.add("small-matrices-float16", hard_data, "layernorm", Slicing((75, 17, 4), (1,)), F16)
cases.add("gamma-alone", weighted, SLICINGS["columns"], F32, gamma=BF16)
cases.add("beta-alone", weighted, SLICINGS["odd-rows"], BF16, beta=F64)
cases.add("weights-on-outer-axes", weighted, SLICINGS["outer-axes"], F64, gamma=F16, beta=F32)
cases.add("weights-on-split-rows", weighted, SLICINGS["split-rows"], F16, gamma=F16, beta=F16)
cases.add("wider-output", weighted, SLICINGS["rows"], F16, gamma=F32, out_dtype=F64)
cases.add("narrower-output", weighted, SLICINGS["rows"], F64, out_dtype=BF16)
cases.add("wider-accumulator", weighted, SLICINGS["odd-rows"], F32, acc_dtype=F64, out_dtype=F64)
cases.add("residual-float16", weighted, SLICINGS["rows"], F16, gamma=F16, beta=F16, residual=F16)
cases.add("residual-split-rows", weighted, SLICINGS["split-rows"], BF16, residual=BF16)
cases.add("residual-columns", weighted, SLICINGS["middle-axis"], F32, gamma=F32, residual=F32)

cases.add("row-by-row-bfloat16", row_by_row, 256, 4096, BF16)
cases.add("row-by-row-odd", row_by_row, 3000, 1031, F32)
cases.add("row-by-row-short-odd", row_by_row, 300, 77, BF16)
cases.add("row-by-row-short", row_by_row, 70_000, 3, F32)
cases.add("row-by-row-split", row_by_row, 40, 70_001, F32)


@cases.case
def lengths_around_powers_of_two(probe: Probe) -> None:
    for length in [1, 2, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1023, 1024, 1025, 4097, 32_768]:
        x = normal(probe.rng, (5, length)) + np.float32(3)
        probe.check("layernorm", x=x, stats=True)


@cases.case
def broadcast_weights(probe: Probe) -> None:
    x = normal(probe.rng, (6, 5, 40))
    for gamma, beta in [((1, 5, 1), (6, 1, 40)), ((6, 5, 40), (1, 1, 1))]:
        weights = {"gamma": normal(probe.rng, gamma), "beta": normal(probe.rng, beta)}
        probe.check("layernorm", x=x, axes=(-1, 1), **weights)


@cases.case
def epsilons(probe: Probe) -> None:
    x = normal(probe.rng, (9, 1031))
    for epsilon, scale in [(1.0, 1), (1e-12, 1e-6), (1e-60, 1e-30), (1e60, 1e30), (1e30, 1)]:
        probe.check("layernorm", x=x * np.float32(scale), epsilon=epsilon, stats=True)


@cases.case
def rank_12(probe: Probe) -> None:
    x = normal(probe.rng, (2, 3, 1, 2, 2, 1, 3, 2, 2, 2, 1, 3))
    probe.check("layernorm", x=x, axes=(0, 3, 5, 6, 8, 11), stats=True)


@cases.case
def empty(probe: Probe) -> None:
    for shape in [(0, 8), (3, 0, 8), (3, 0)]:
        probe.check("layernorm", x=np.zeros(shape, np.float32), stats=True)


@cases.case
def fused_post(probe: Probe) -> None:
    x, gamma = normal(probe.rng, (9, 1031)), normal(probe.rng, (1031,))
    probe.check("layernorm", x=x, gamma=gamma, post=["swish", {"fn": "pow", "base": 1.5}])
