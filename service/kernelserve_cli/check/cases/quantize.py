"""Quantization, by itself and within the norms."""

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
from kernelserve_kernels.reference.estimates import limits

cases = Group("quantize")

INT8, E4M3, E5M2 = DType.INT8, DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2
E4M3UZ, E5M2UZ = DType.FLOAT8_E4M3FNUZ, DType.FLOAT8_E5M2FNUZ
QUANTIZED = (INT8, E4M3, E5M2, E4M3UZ, E5M2UZ)


def hard_values(rng: Generator, shape: tuple[int, int], dtype: DType) -> data.Kinds:
    info, noise = limits(dtype), rng.standard_normal(shape)
    yield "normal", noise
    yield "an outlier", data.planted(rng, noise, -1e3)
    yield "some rows of zeros", noise * (np.arange(shape[0]) % 2)[:, None]
    # 127 and 448 make the scale 1, for int8 and for float8_e4m3fn.
    for peak in (127, 448):
        yield "ties", data.planted(rng, rng.integers(-254, 255, shape) / 2, peak)
    yield "every scale", noise * 2.0 ** rng.integers(info.minexp, info.maxexp - 3, (shape[0], 1))
    yield "huge", rng.uniform(-1, 1, shape) * float(info.max)
    yield "a reciprocal overflows", noise * float(info.smallest_normal)
    yield "subnormal", rng.integers(-100, 100, shape) * float(info.smallest_subnormal)
    yield from data.non_finite(rng, noise)


def computed(probe: Probe, slicing: Slicing, dtype: DType, to: DType, **options: Any) -> None:
    fields = {"out_dtype": to, "axes": slicing.axes, **options}
    for kind, rows in hard_values(probe.rng, slicing.rows, dtype):
        probe.check("quantize", kind, x=slicing.arrange(rows, dtype), **fields)
    x = normal(probe.rng, slicing.shape, dtype)
    for qmax in (7, 100.5):
        probe.check("quantize", x=x, qmax=qmax, **fields)
    check_repeatable(probe, "quantize", x=x, **fields)


def smoothed(probe: Probe, slicing: Slicing, dtype: DType, to: DType, **options: Any) -> None:
    smooth = probe.rng.uniform(-1, 1, slicing.slice_shape).astype(np.float32)
    computed(probe, slicing, dtype, to, smooth_scale=smooth, **options)


def fused(
    probe: Probe, operation: str, slicing: Slicing, dtype: DType, quantize: Any, **options: Any
) -> None:
    gamma = normal(probe.rng, slicing.slice_shape, dtype)
    fields = {"axes": slicing.axes, "gamma": gamma, "quantize": quantize, **options}
    noise = normal(probe.rng, slicing.rows, F64)
    for kind, rows in (
        *data.for_norms(probe.rng, slicing.rows, dtype),
        *data.non_finite(probe.rng, noise),
    ):
        probe.check(operation, kind, x=slicing.arrange(rows, dtype), ignore=["mean"], **fields)
    check_repeatable(probe, operation, x=slicing.arrange(noise, dtype), **fields)


for name, dtype, to in [
    ("rows", BF16, E4M3),
    ("odd-rows", F32, INT8),
    ("split-rows", F32, E5M2),
    ("columns", F16, INT8),
    ("outer-axes", F64, E5M2UZ),
]:
    cases.add(f"{name}-{dtype}", computed, SLICINGS[name], dtype, to)

cases.add("one-scale", computed, Slicing((2, 70_001), (0, 1)), F32, E5M2)
cases.add("groups", computed, Slicing((9, 960), (1,)), BF16, E4M3, group_size=96)
cases.add("smoothed-short-last-group", smoothed, SLICINGS["rows"], F32, E4M3UZ, group_size=64)
cases.add("smoothed-long-columns", smoothed, SLICINGS["long-columns"], F32, INT8)

cases.add("rmsnorm-rows", fused, "rmsnorm", Slicing((11, 768), (1,)), BF16, E4M3)
cases.add(
    "rmsnorm-other-axes", fused, "rmsnorm", SLICINGS["rows"], F32, {"out_dtype": INT8, "axes": 0}
)


@cases.case
def layernorm_with_everything(probe: Probe) -> None:
    slicing = SLICINGS["odd-rows"]
    beta, smooth = (normal(probe.rng, slicing.slice_shape) for _ in range(2))
    residual = normal(probe.rng, slicing.shape) * (np.arange(9) % 3 == 0)[:, None]
    quantize = {"out_dtype": INT8, "smooth_scale": smooth, "qmax": 100}
    options = {"beta": beta, "residual": residual, "stats": True, "post": ["swish"]}
    fused(probe, "layernorm", slicing, F32, quantize, **options)


@cases.case
def rmsnorm_groups(probe: Probe) -> None:
    """The last group is short, and the longer rows are shared among blocks or tasks."""
    for shape in [(7, 1000), (2, 40_008)]:
        slicing = Slicing(shape, (1,))
        fused(probe, "rmsnorm", slicing, BF16, {"out_dtype": E4M3, "group_size": 128})


@cases.case
def rmsnorm_given_scales(probe: Probe) -> None:
    slicing = SLICINGS["rows"]
    for more in [
        {"scale": np.array(0.02, np.float32), "axes": (0, 1)},
        {"scale": probe.rng.uniform(0.01, 0.1, (37, 3)).astype(np.float32), "group_size": 32},
    ]:
        fused(probe, "rmsnorm", slicing, F32, {"out_dtype": INT8, **more})


@cases.case
def given_scales(probe: Probe) -> None:
    extremes = [0, 1e-45, 3e-39, 2**-127, 1e-30, 0.25, -0.3, 1e30, 3e38, np.inf, np.nan]
    scale = np.array(extremes, np.float32)
    x = (normal(probe.rng, (11, 96)) * 2.0 ** probe.rng.integers(-8, 8, 96)).astype(np.float32)
    with np.errstate(all="ignore"):
        x *= np.nan_to_num(scale, nan=1, posinf=1)[:, None]
    x[:, :6] = 0, -0.0, 1e-45, np.inf, -np.inf, np.nan
    for to in (INT8, E4M3):
        for qmax in (None, 6.5):
            probe.check("quantize", x=x, out_dtype=to, scale=scale, qmax=qmax)
    for shape in [(), (1,), (1, 1)]:
        probe.check("quantize", x=x, out_dtype=INT8, scale=np.full(shape, 0.1))
    steps = probe.rng.integers(-100, 100, x.shape)
    for unit, beyond in [(2.0**-149, 2.0**-151), (2.0**121, 2.0**128), (2.0**-149, 2e-45)]:
        values = (steps * unit).astype(np.float32)  # which cannot hold the scale
        probe.check("quantize", x=values, out_dtype=INT8, scale=np.array(beyond))
    probe.check_refusal("quantize", "must broadcast", x=x, out_dtype=INT8, scale=scale[:, None])


@cases.case
def known_codes(probe: Probe) -> None:
    def check(to: DType, codes: str, rows: list[list[float]], **fields: Any) -> None:
        x = np.array(rows, np.float32)
        y = probe.check("quantize", x=x, out_dtype=to, **fields).outputs["y"]
        wanted = np.frombuffer(bytes.fromhex(codes), to.numpy).reshape(y.shape)
        probe.same_bits(f"{rows} as {to}", y, wanted)

    check(E4M3, "7e c0 30 00  00 00 00 00", [[448, -2, 0.5, 0], [0, 0, 0, 0]])
    row, one = [1, -0.0, -1e-6, 240, 17, 19], np.ones((), np.float32)
    check(E4M3UZ, "40 00 00 7f 60 62", [row], scale=one)
    check(E4M3, "38 80 80 77 58 5a", [row], scale=one)


@cases.case
def views_and_integers(probe: Probe) -> None:
    x = probe.put(probe.rng.integers(-30_000, 30_000, (40, 50), np.int16))
    probe.check("quantize", x=x.view(lambda t: t[::-2, 3:].T), out_dtype=INT8)


@cases.case
def expressions(probe: Probe) -> None:
    x, row = normal(probe.rng, SLICINGS["rows"].shape), normal(probe.rng, (96,))
    shifted, smooth, scale = fn("add", x, 2), fn("add", row, 1), fn("add", row[:37], 9)
    probe.check("quantize", x=shifted, out_dtype=E4M3UZ, smooth_scale=smooth, group_size=64)
    probe.check("rmsnorm", x=x, gamma=smooth, residual=shifted, quantize=INT8, scale=scale)


@cases.case
def empty(probe: Probe) -> None:
    options: list[dict[str, Any]] = [{}, {"group_size": 4}, {"scale": np.array(2, np.float32)}]
    for shape in [(0, 8), (3, 0)]:
        x = np.zeros(shape, np.float32)
        for more in options:
            probe.check("quantize", x=x, out_dtype=INT8, **more)
            probe.check("rmsnorm", x=x, quantize={"out_dtype": INT8, **more}, stats=True)
