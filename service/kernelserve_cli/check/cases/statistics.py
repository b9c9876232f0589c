"""Describe, logsumexp and compare: each on every traversal, with the types spread among them."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from kernelserve_api.dtypes import DType
from kernelserve_cli.check import data
from kernelserve_cli.check.case import Group
from kernelserve_cli.check.cases.common import SLICINGS, check_repeatable
from kernelserve_cli.check.data import BF16, F16, F32, F64, Kinds, Slicing, normal, planted
from kernelserve_cli.check.probe import Probe
from kernelserve_kernels.reference.estimates import Array, limits

describe, logsumexp, compare = Group("describe"), Group("logsumexp"), Group("compare")


def for_describe(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    if dtype not in data.FLOATS:
        yield from data.of_type(rng, shape, dtype)
        return
    info, noise = limits(dtype), rng.standard_normal(shape)
    yield from data.for_norms(rng, shape, dtype)
    yield from data.for_norms_without_epsilon(rng, shape, dtype)
    yield from data.non_finite(rng, noise + 0.1 / float(info.eps))
    yield "one differs by an ulp", planted(rng, np.ones(shape), 1 + float(info.eps))
    yield "only the limits", rng.choice([-1, 1], shape) * float(info.max)
    yield "growing", noise * 2.0 ** np.linspace(info.minexp, info.maxexp - 4, shape[1])
    yield "mostly not finite", rng.choice([np.nan, np.inf, -np.inf, 1e4, 10_008], shape)
    yield "a number among NaN", planted(rng, np.full(shape, np.nan), -2)


def for_logsumexp(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    if dtype not in data.FLOATS:
        yield from data.of_type(rng, shape, dtype)
        return
    noise = rng.standard_normal(shape)
    yield from data.for_softmax(rng, shape, dtype)
    yield from data.non_finite(rng, noise)
    yield "several infinities", planted(rng, noise, np.inf, np.inf, np.inf)
    yield "NaN and infinity", planted(rng, noise, np.inf, np.nan)
    yield "only the limits", rng.choice([-1, 1], shape) * float(limits(dtype).max)
    yield "creeping up to 0", np.zeros(shape) + np.linspace(-0.01, 0, shape[1]) - np.log(shape[1])


def for_compare(
    rng: Generator, shape: tuple[int, int], dtype: DType
) -> Iterator[tuple[str, Array, Array]]:
    if dtype not in data.FLOATS:
        for kind, rows in data.of_type(rng, shape, dtype):
            yield kind, rows, rng.permuted(rows, axis=1)
        return
    info, noise = limits(dtype), rng.standard_normal(shape)
    near = noise * (1 + 8 * float(info.eps) * rng.standard_normal(shape))
    yield "near", near, noise
    yield "equal", noise, noise
    yield "one is off", noise + planted(rng, np.zeros(shape), 1), noise
    yield "ties", planted(rng, np.zeros(shape), 3, -3, 3), np.zeros(shape)
    yield "unrelated", rng.standard_normal(shape), noise
    yield "huge", rng.uniform(0, 0.5, shape) * float(info.max), np.full(shape, info.max / -2)
    yield "differences overflow", np.full(shape, info.max), np.full(shape, -info.max)
    yield "tiny", near * float(info.smallest_normal), noise * float(info.smallest_normal)
    far = np.sqrt(float(info.max)) / 1000
    lone = planted(rng, np.zeros(shape), far)
    yield "tiny errors beside a huge value", np.where(lone, lone, noise / far), lone
    yield "a huge error among tiny values", lone, noise / far
    odd = rng.choice([np.nan, np.inf, -np.inf, 0, 0], (2, *shape))
    yield "alike where not finite", near + odd[0], noise + odd[0]
    yield "unlike where not finite", near + odd[0], noise + odd[1]
    yield "nothing finite", np.full(shape, np.nan), noise


def hard_tensors(
    rng: Generator, operation: str, slicing: Slicing, dtype: DType
) -> Iterator[tuple[str, dict[str, Array]]]:
    """Each kind of data, as a request's tensors."""
    if operation == "compare":
        for kind, x, expected in for_compare(rng, slicing.rows, dtype):
            yield (
                kind,
                {"x": slicing.arrange(x, dtype), "expected": slicing.arrange(expected, dtype)},
            )
    else:
        kinds = for_describe if operation == "describe" else for_logsumexp
        for kind, x in kinds(rng, slicing.rows, dtype):
            yield kind, {"x": slicing.arrange(x, dtype)}


def hard_data(probe: Probe, operation: str, slicing: Slicing, dtype: DType) -> None:
    kinds = dict(hard_tensors(probe.rng, operation, slicing, dtype))
    for kind, tensors in kinds.items():
        probe.check(operation, kind, axes=slicing.axes, **tensors)
    check_repeatable(probe, operation, axes=slicing.axes, **next(iter(kinds.values())))


def add_hard_data(group: Group, types: dict[str, DType]) -> None:
    for slicing, dtype in types.items():
        group.add(f"{slicing}-{dtype}", hard_data, group.name, SLICINGS[slicing], dtype)


add_hard_data(
    describe,
    {
        "short-rows": F16,
        "rows": DType.INT64,
        "odd-rows": F64,
        "split-rows": F32,
        "columns": BF16,
        "long-columns": F64,
    },
)
add_hard_data(logsumexp, {"short-rows": F32, "odd-rows": BF16, "split-rows": F32, "columns": F64})
add_hard_data(
    compare,
    {"rows": DType.INT64, "odd-rows": F64, "split-rows": F32, "narrow-columns": BF16},
)


@describe.case
def known_values(probe: Probe) -> None:
    result = probe.check("describe", x=np.array([1e30, 3e30], np.float32))
    std = float(result.outputs["std"])
    probe.require(abs(std / 1e30 - 1) < 2e-5, f"the std of [1e30, 3e30] is {std}")
    probe.check("describe", "empty slices", x=np.zeros((3, 0), np.float32), axes=1, keepdims=True)


@describe.case
def expression_of_views(probe: Probe) -> None:
    x, mask = probe.put(normal(probe.rng, (40, 70))), probe.rng.random(40) < 0.7
    masked = {"fn": "where", "args": [mask, x.view(lambda t: t[:, 3::2].T), float("nan")]}
    probe.check("describe", x=masked, axes=1)


@logsumexp.case
def beyond_exp(probe: Probe) -> None:
    result = probe.check("logsumexp", x=np.array([[90, 90], [-110, -110]], np.float32), axes=1)
    y = np.asarray(result.outputs["y"])
    probe.require(np.allclose(y, [90.693146, -109.306854], rtol=2e-5), f"y is {y}")
    probe.check("logsumexp", "empty slices", x=np.zeros((3, 0), np.float32), axes=1)


@compare.case
def signed_against_unsigned(probe: Probe) -> None:
    x = np.array([-1, 2**63 - 1, 2**63 - 1, -(2**63), 5], np.int64)
    expected = np.array([2**64 - 1, 2**63, 2**63 - 1, 2**63, 7], np.uint64)
    for atol in (None, 1, 2):
        probe.check("compare", x=x, expected=expected, atol=atol)


@compare.case
def broadcast_and_tolerances(probe: Probe) -> None:
    expected = normal(probe.rng, (136,), F16)
    x = expected + normal(probe.rng, (131, 136)) / 1000
    for rtol, atol in [(None, None), (0, 0), (1e-2, None), (None, 2e-3)]:
        probe.check("compare", x=x, expected=expected, axes=0, rtol=rtol, atol=atol)
    probe.check_refusal("compare", "does not broadcast", x=expected, expected=x)
    probe.check("compare", "empty slices", x=x[:0], expected=expected, axes=0)


cases = (*describe, *logsumexp, *compare)
