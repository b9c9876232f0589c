"""Histograms and quantiles. Only a new type costs a compile, so each is tried in many shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from kernelserve_api.dtypes import DType
from kernelserve_cli.check import data
from kernelserve_cli.check.case import Group
from kernelserve_cli.check.data import BF16, F16, F32, F64, Kinds, Slicing
from kernelserve_cli.check.probe import Probe, Skip
from kernelserve_kernels.reference.estimates import limits

histograms, quantiles = Group("histogram"), Group("quantile")

SHORT_ROWS = Slicing((301, 3), (1,))
ROWS = Slicing((19, 77), (1,))
LONG_ROWS = Slicing((3, 4099), (1,))
SPLIT_ROWS = Slicing((2, 33_001), (1,))
COLUMNS = Slicing((131, 36), (0,))
LONG_COLUMNS = Slicing((1100, 17), (0,))
OUTER_AXES = Slicing((7, 5, 130), (0, 2))


def kinds_of(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    if dtype is DType.BOOL:
        yield "coin tosses", rng.random(shape) < 0.5
    elif not dtype.is_float:
        yield from data.of_integers(rng, shape, dtype)
    else:
        info, noise = limits(dtype), rng.standard_normal(shape)
        yield "normal", noise
        yield "many ties", rng.choice([-2, -1, -0.0, 0, 0, 0, 1], shape)
        yield "constant", np.full(shape, float(info.max) / 3)
        yield "neighbours", -1 - float(info.eps) * rng.integers(300, size=shape)
        yield "subnormal", rng.integers(-100, 100, shape) * float(info.smallest_subnormal)
        yield "widest", data.planted(rng, noise, float(info.max), -float(info.max))
        yield "not finite in some rows", data.planted(rng, noise, np.inf, -np.inf, -np.nan)
        yield "mostly not finite", rng.choice([-np.inf, np.inf, np.nan, 2], shape)
        yield "all NaN", np.full(shape, np.nan)


def count(probe: Probe, slicing: Slicing, dtype: DType, bins: int) -> None:
    for kind, rows in kinds_of(probe.rng, slicing.rows, dtype):
        x = slicing.arrange(rows, dtype)
        probe.check("histogram", kind, x=x, bins=bins, axes=slicing.axes)
        probe.check("histogram", kind, x=x, bins=bins, range=(-1.1, 2), axes=slicing.axes)


def select(probe: Probe, slicing: Slicing, dtype: DType, q: float | Sequence[float]) -> None:
    for kind, rows in kinds_of(probe.rng, slicing.rows, dtype):
        x, method = slicing.arrange(rows, dtype), str(probe.rng.choice(["lower", "higher"]))
        probe.check("quantile", kind, x=x, q=q, axes=slicing.axes, nan_propagation=0)
        probe.check("quantile", kind, x=x, q=q, axes=slicing.axes, method=method)


histograms.add("short-rows-float32", count, SHORT_ROWS, F32, 4)
histograms.add("rows-float64", count, ROWS, F64, 100)
histograms.add("split-rows-float32", count, SPLIT_ROWS, F32, 2048)
histograms.add("columns-bfloat16", count, COLUMNS, BF16, 256)
histograms.add("outer-axes-int64", count, OUTER_AXES, DType.INT64, 7)
histograms.add("rows-uint8", count, ROWS, DType.UINT8, 1)
histograms.add("most-bins", count, Slicing((2, 500), (1,)), F32, 65_536)


@histograms.case
def on_and_beside_edges(probe: Probe) -> None:
    for bins in (3, 10, 1000, 9001):
        for low, high in [(0, 1), (-0.3, 0.7), (1e6, 1e6 + 0.1), (-1e300, 3e299), (1, 1 + 1e-11)]:
            edges = np.linspace(low, high, bins + 1)
            for on in (edges, edges.clip(-1e38, 1e38).astype(np.float32)):
                x = np.concatenate([np.nextafter(on, -np.inf), on, np.nextafter(on, np.inf)])
                outputs = probe.run("histogram", x=x, bins=bins, range=(low, high)).outputs
                wanted = np.histogram(x.astype(np.float64), bins, (low, high))
                for name, values in zip(outputs, wanted, strict=True):
                    what = f"{name} of {x.dtype} in {bins} bins from {low} to {high}"
                    probe.same_bits(what, outputs[name], values)


quantiles.add("short-rows-float32", select, SHORT_ROWS, F32, [0, 0.3, 0.5, 1])
quantiles.add("rows-float64", select, ROWS, F64, 0.37)
quantiles.add("columns-bfloat16", select, COLUMNS, BF16, [0.99, 0.01])
quantiles.add("outer-axes-bool", select, OUTER_AXES, DType.BOOL, [0.2, 0.5, 0.8])
quantiles.add("long-columns-float32", select, LONG_COLUMNS, F32, 0.999)
quantiles.add("split-rows-float32", select, SPLIT_ROWS, F32, [0.5, 0])
quantiles.add("most-quantiles", select, LONG_ROWS, F32, np.linspace(1, 0, 32).tolist())
for _dtype in (F16, F64, DType.FLOAT8_E4M3FNUZ, DType.INT16, DType.UINT32, DType.INT64):
    quantiles.add(f"long-rows-{_dtype}", select, Slicing((2, 1601), (1,)), _dtype, [0, 0.4, 1])


@quantiles.case
def beside_infinity(probe: Probe) -> None:
    for x, q, wanted in [
        ([1, 3, np.inf], [0.25, 0.5, 0.75], [2, 3, np.inf]),
        ([-np.inf, 3, 5], [0, 0.25, 0.5], [-np.inf, -np.inf, 3]),
        ([-1.5e308, 1.5e308], [0.5], [0]),
        ([-0.0] * 2000, [0.5], [-0.0]),
    ]:
        y = probe.run("quantile", x=np.array(x, np.float64), q=q).outputs["y"]
        probe.same_bits(f"quantiles {q} of {x[:3]}", y, np.array(wanted, np.float64))


def empty_and_tiny(probe: Probe, operation: str, **fields: Any) -> None:
    for shape, axes in [((0,), 0), ((3, 0), 1), ((3, 0), 0), ((), None), ((2, 3), ())]:
        x = data.normal(probe.rng, shape)
        probe.check(operation, x=x, axes=axes, keepdims=axes == 1, **fields)


def views(probe: Probe, operation: str, **fields: Any) -> None:
    x = probe.put(data.normal(probe.rng, (3, 1, 1400)))
    repeated = x.broadcast_to((2, 3, 5, 1400))
    for view, axes in [
        (x.view(lambda t: t[::-1, :, 1:-2]), 2),
        (x.view(lambda t: t.T), None),
        (repeated, (0, 2, 3)),
        (repeated, (1, 3)),
        (repeated, 2),
    ]:
        probe.check(operation, x=view, axes=axes, **fields)


for _name, _case in [("empty-and-tiny", empty_and_tiny), ("views", views)]:
    histograms.add(_name, _case, "histogram", bins=5, range=(-1, 1))
    quantiles.add(_name, _case, "quantile", q=[0.1, 0.75])
histograms.add("range-of-little", empty_and_tiny, "histogram", bins=3)


def check_counts_of(probe: Probe, x: object, zeros: int, ones: int) -> None:
    counts = probe.run("histogram", x=x, bins=2, range=(0, 1)).outputs["counts"]
    probe.same_bits("counts", counts, np.array([zeros, ones]))
    beside_the_step = [(zeros + offset) / (zeros + ones - 1) for offset in (-0.5, 0.5)]
    y = probe.run("quantile", x=x, q=beside_the_step, method="lower").outputs["y"]
    probe.same_bits("the last zero and the first one", y, np.array([0, 1], np.float32))


@quantiles.case
def broadcast_past_32_bits(probe: Probe) -> None:
    row = probe.put(np.arange(2000, dtype=np.float32).clip(0, 1))
    check_counts_of(probe, row.remote.broadcast_to((2**22, 2000)), 2**22, 1999 * 2**22)


@quantiles.case
def more_elements_than_32_bits_count(probe: Probe) -> None:
    zeros, target = 2**32 + 5, probe.target
    if target.shrinks or not target.runs_gpu_kernels or target.facts["memory_bytes"] < 2 * zeros:
        raise Skip("needs a real GPU with 8 GiB, and full sizes")
    check_counts_of(probe, probe.put(np.ones(3, np.uint8)).remote.pad([(zeros, 0)], 0), zeros, 3)


cases = [*histograms, *quantiles]
