"""Device functions, each on its own domain, with the error that was measured."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from kernelserve_api.dtypes import DType
from kernelserve_cli.check.case import Group
from kernelserve_cli.check.data import F32, F64, normal
from kernelserve_cli.check.probe import Probe
from kernelserve_kernels.reference import expect
from kernelserve_kernels.reference.estimates import Array, limits, ulp
from kernelserve_kernels.reference.functions import Step

cases = Group("map")

Domain: TypeAlias = Callable[[Generator], Array]

COUNT = 512


def between(low: float, high: float) -> Domain:
    return lambda rng: rng.uniform(low, high, COUNT)


def positive(rng: Generator) -> Array:
    """Twelve orders of magnitude, and the perfect squares that directed roots must leave alone."""
    return np.concatenate([10 ** rng.uniform(-6, 6, COUNT - 32), np.arange(2, 34) ** 2])


FUNCTIONS: dict[str, tuple[Step, Domain]] = {
    **{name: (name, between(-100, 100)) for name in ("abs", "neg", "square")},
    **{name: (name, between(-20, 20)) for name in ("exp", "exp10", "sigmoid", "swish")},
    **{name: (name, between(-np.pi, np.pi)) for name in ("sin", "cos", "sincos")},
    **{name: (name, between(-15, 15)) for name in ("gelu", "gelu_tanh")},
    **{name: (name, between(-3, 3)) for name in ("tanh", "erf", "expm1")},
    "log1p": ("log1p", positive),
    "tan": ("tan", between(-1.5, 1.5)),
    **{name: (name, positive) for name in ("log", "log2", "log10", "rsqrt")},
    **{name: (name, positive) for name in ("sqrt", "sqrt_rd", "sqrt_ru", "sqrt_rz")},
    "pow-base": ({"fn": "pow", "base": 2}, between(-20, 20)),
    "pow-exponent": ({"fn": "pow", "exponent": 2.5}, positive),
}
HIP_TEST_CHAIN: list[Step] = [
    *("cos", "exp10", "exp", "rsqrt", "sqrt_rd", "sqrt", "sqrt_ru", "sqrt_rz", "log10", "log2"),
    *("log", {"fn": "pow", "base": 2}, "sincos", "sin", "cos", "tan"),
]


def whole_range(rng: Generator, dtype: DType) -> Array:
    info = limits(dtype)
    edges = [0, 1, np.inf, np.nan, info.max, info.smallest_normal, info.smallest_subnormal]
    any_exponent = 2 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 1, COUNT)
    near_overflow = rng.uniform(0, info.maxexp, COUNT)
    values = np.concatenate([np.array(edges, np.float64), any_exponent, near_overflow])
    return np.concatenate([values, -values]).astype(dtype.numpy)


def measure(probe: Probe, step: Step, x: Array, fast: bool) -> tuple[float, float]:
    """Check a function, and return its largest error in ulp and as a number."""
    outputs = probe.check("map", x=x, steps=[step], fast=fast).outputs
    ulps = absolute = 0.0
    for name, expected in expect("map", x=x, steps=[step]).items():
        errors = np.abs(outputs[name] - expected.value)
        ulps = max(ulps, float((errors / ulp(expected.value, expected.dtype)).max()))
        absolute = max(absolute, float(errors.max()))
    return ulps, absolute


def function(probe: Probe, step: Step, domain: Domain) -> None:
    x = domain(probe.rng)
    for dtype in (F32, F64):
        ulps, _ = measure(probe, step, x.astype(dtype.numpy), fast=False)
        probe.findings.notes.append(f"{dtype} {ulps:.2f} ulp")
        probe.check("map", "whole range", x=whole_range(probe.rng, dtype), steps=[step])
    ulps, absolute = measure(probe, step, x.astype(np.float32), fast=True)
    # Beside a zero of the function, a tiny absolute error is very many ulp.
    probe.findings.notes.append(
        f"fast {ulps:.2f} ulp" if ulps < 100 else f"fast {absolute:.1e} abs"
    )


for name, (step, domain) in FUNCTIONS.items():
    cases.add(name, function, step, domain)


@cases.case
def fast_chain(probe: Probe) -> None:
    """HIP's own test. Nearly every input ends as NaN, and the rest are badly conditioned."""
    x = probe.rng.uniform(0, 2 * np.pi, COUNT).astype(np.float32)
    outputs = probe.run("map", x=x, steps=HIP_TEST_CHAIN, fast=True).outputs
    for name, expected in expect("map", x=x, steps=HIP_TEST_CHAIN).items():
        wrong = np.isnan(outputs[name]) != np.isnan(expected.value)
        probe.require(not wrong.any(), f"{name} has NaN in other places, at x = {x[wrong][:5]}")


@cases.case
def chain_with_two_outputs(probe: Probe) -> None:
    steps = ["square", {"fn": "pow", "base": 0.5}, "sincos", {"fn": "pow", "exponent": -3}, "log"]
    probe.check("map", x=normal(probe.rng, (7, 331)), steps=steps)


@cases.case
def exact_steps(probe: Probe) -> None:
    x = np.concatenate([np.arange(-40, 40) / 4, [np.nan, np.inf]]).astype(np.float32)
    probe.check("map", x=x, steps=["round", "relu", "reciprocal", "silu"])
    probe.check("map", x=x, steps=["floor", "neg", "ceil", "sign"])


@cases.case
def narrow_types_round_once(probe: Probe) -> None:
    for dtype in (DType.FLOAT16, DType.BFLOAT16):
        every_value = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
        probe.check("map", x=every_value, steps=["square", "sqrt", "neg"])


@cases.case
def shapes(probe: Probe) -> None:
    for shape in [(), (0, 3), (1,), (3, 5, 7), (probe.size(3_000_001, small=30_001),)]:
        probe.check("map", x=normal(probe.rng, shape), steps=["exp"])
