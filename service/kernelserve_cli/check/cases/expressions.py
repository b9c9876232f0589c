"""Expressions. A formula costs a compile, so each of these has many functions."""

from typing import Any

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.formulas import COMPARISONS, MAX_FUNCTIONS, MAX_TENSORS
from kernelserve_cli.check.case import Group
from kernelserve_cli.check.cases.common import SLICINGS
from kernelserve_cli.check.data import BF16, F16, F32, F64, normal
from kernelserve_cli.check.probe import Probe
from kernelserve_kernels.reference.estimates import Array

cases = Group("expression")

Call = dict[str, Any]


def fn(name: str, *args: Any) -> Call:
    return {"fn": name, "args": list(args)}


def cast(x: Any, dtype: str) -> Call:
    return {"fn": "cast", "args": [x], "dtype": dtype}


def any_of(*choices: Any) -> Call:
    """Every choice in one tensor, along a new first axis. They may have two axes of their own."""
    which = np.arange(len(choices), dtype=np.uint8).reshape(-1, 1, 1)
    chosen = choices[0]
    for at, choice in enumerate(choices[1:], 1):
        chosen = fn("where", fn("eq", which, at), choice, chosen)
    return dict(chosen)


def edges(dtype: DType) -> Array:
    """The values at which arithmetic, comparison and rounding tend to go wrong."""
    if not dtype.is_float:
        low, high = (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
        values = (low, low + 1, -3, -1, 0, 1, 2, 7, high // 2, high // 2 + 1, high - 1, high)
        return np.array([value for value in values if value >= low], dtype.numpy)
    sizes = np.array([0, 1e-40, 0.1, 0.5, 1, 1.5, 2.5, 127.5, 255.9, 2**31, 2**63, 2.0**64, np.inf])
    with np.errstate(over="ignore"):
        return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype.numpy)


def exact_functions(probe: Probe, first: DType, second: DType) -> None:
    """Each function on every pair of edge values."""
    a, b = edges(first)[:, None], edges(second)
    unary = ("abs", "neg", "square", "relu", "sign", "round", "floor", "ceil")
    binary = ("add", "sub", "mul", "minimum", "maximum", "div" if first.is_float else "pow")
    results = [*(fn(name, a) for name in unary), *(fn(name, a, b) for name in binary)]
    results += [fn("clamp", a, -1, b), fn("add", fn("mul", a, b), a)]
    results += [*(fn(name, a, b) for name in (*COMPARISONS, "and", "or"))]
    results += [fn(name, a) for name in ("isnan", "isinf", "isfinite", "not")]
    probe.check("map", x=any_of(*results))


for first, second in ((F32, F32), (F64, F16), (DType.INT8, DType.INT8), (DType.INT64, DType.INT32)):
    cases.add(f"exact-{first}-{second}", exact_functions, first, second)


@cases.case
def integers_compare_exactly(probe: Probe) -> None:
    signed, unsigned, small = (edges(DType(name)) for name in ("int64", "uint64", "uint8"))
    pairs: list[tuple[Any, Any]] = [(signed[:, None], unsigned), (unsigned, signed[:, None])]
    pairs += [(unsigned, 2**64 - 2), (unsigned, -1), (2**63, signed[:, None])]
    pairs += [(small, 300), (small, -1), (small, 2**70)]
    probe.check("map", x=any_of(*(fn(name, *pair) for pair in pairs for name in ("lt", "eq"))))


@cases.case
def casts(probe: Probe) -> None:
    """Integers saturate, and floats round."""
    sources = [edges(F32)[:, None], edges(F64)[:, None], edges(DType.INT64)]
    signed = ("int8", "uint8", "int16", "int32", "uint32", "int64", "bool")
    probe.check("map", x=any_of(*(cast(x, dtype) for x in sources for dtype in signed)))
    probe.check("map", x=any_of(*(cast(x, "uint64") for x in sources)))
    floats = ("float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2fnuz")
    probe.check("map", x=any_of(*(cast(x, dtype) for x in sources for dtype in floats)))


@cases.case
def only_a_cast_rounds(probe: Probe) -> None:
    a, b = (normal(probe.rng, (5, 1001), BF16) for _ in range(2))
    product = fn("mul", a, b)
    probe.check("map", x=fn("sub", product, cast(product, "bfloat16")))
    probe.check("reduce", x=fn("add", fn("mul", a, 0.1), b), op="max", acc_dtype="float64")


@cases.case
def inexact_functions(probe: Probe) -> None:
    gate, up = (normal(probe.rng, (9, 1032), F16) for _ in range(2))
    counts = probe.rng.integers(0, 100, 1032, np.int16)
    probe.check("map", x=fn("mul", fn("silu", gate), up), steps=["sincos"])
    probe.check("reduce", x=fn("add", fn("pow", fn("abs", gate), up), fn("log", counts)), op="min")


@cases.case
def new_numbers_and_shapes_cost_no_compile(probe: Probe) -> None:
    for at, (number, rows) in enumerate([(2, 40), (0.5, 41), (-1, 57), (np.inf, 63)]):
        a, b = (normal(probe.rng, (rows, 256)) for _ in range(2))
        x = fn("where", fn("gt", a, number), fn("pow", b, number), fn("pow", number, a))
        cache = probe.check("map", x=x).run.cache
        probe.require(at == 0 or cache == "memory", f"the kernel for {number} came from {cache}")


@cases.case
def views(probe: Probe) -> None:
    """Each tensor lies otherwise in memory, and one needs more than strides."""
    stored = probe.put(normal(probe.rng, (41, 41)))
    a, b = stored.view(lambda t: t[1:, 1:]), stored.view(lambda t: t.T[:40, ::-1][:, 1:])
    padded = stored.view(lambda t: t[:38, :38]).pad([(1, 1), (2, 0)], 3)
    folded = stored.view(lambda t: t[:20, :40].T.reshape(20, 40)[7:9].reshape(2, 1, 40))
    x = fn("add", fn("mul", a, b), fn("sub", padded, folded))
    probe.check("map", x=x)
    probe.check("reduce", x=x, op="max", axes=(0, 2), indices=1)


def reduction(probe: Probe, name: str, dtype: DType, **fields: Any) -> None:
    """Two whole tensors, one for each slice, and one that all slices share."""
    shape, axes = SLICINGS[name]
    own = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    shared = tuple(length if axis in axes else 1 for axis, length in enumerate(shape))
    a, b = (normal(probe.rng, shape, dtype) for _ in range(2))
    centred = fn("sub", fn("mul", a, b), normal(probe.rng, own))
    x = fn("where", probe.rng.random(shared) < 0.8, centred, 0)
    probe.check("reduce", x=x, axes=axes, **fields)


FIELDS: list[Call] = [{"op": "add"}, {"op": "amax", "indices": 1}, {"op": "norm2", "pre": ["neg"]}]
for at, name in enumerate(SLICINGS):
    cases.add(f"reduce-{name}", reduction, name, (F32, BF16)[at % 2], **FIELDS[at % 3])


@cases.case
def counts_of_a_pair(probe: Probe) -> None:
    """Tensors that lie alike share the layouts that join rows. One of these starts elsewhere."""
    for shape, axes in (((20_011, 3), (0,)), ((300, 4, 5), (0, 2)), ((9, 1031), (1,))):
        a, stored = (
            normal(probe.rng, shape),
            probe.put(normal(probe.rng, (shape[0] + 1, *shape[1:]))),
        )
        probe.check("reduce", x=fn("gt", a, stored.view(lambda t: t[1:])), op="add", axes=axes)


@cases.case
def largest(probe: Probe) -> None:
    tensors = [normal(probe.rng, (3, 333)) for _ in range(MAX_TENSORS)]
    steps = [("mul", 0.75), *(("add", tensor) for tensor in tensors)] * MAX_FUNCTIONS
    x: Any = tensors[0]
    for name, argument in steps[:MAX_FUNCTIONS]:
        x = fn(name, x, argument)
    probe.check("map", x=x)
    probe.check("reduce", x=x, op="max", axes=1)


@cases.case
def in_other_operations(probe: Probe) -> None:
    x, gamma = normal(probe.rng, (37, 96)), normal(probe.rng, (96,))
    probe.check("rmsnorm", x=x, gamma=fn("add", gamma, 1))
    probe.check("softmax", x=fn("add", x, -3))
    probe.check("reduce", x=x, op="add", axes=0, beta=1, prior=fn("add", gamma, 2))
    for shape in [(), (0, 3)]:
        probe.check("map", x=fn("add", normal(probe.rng, shape), 1))


@cases.case
def refusals(probe: Probe) -> None:
    a, b, mask = np.ones((2, 3), np.float32), np.ones(2, np.uint8), np.ones(3, bool)
    for saying, x in {
        "x.args[1]: sub has the shapes [2, 3] and [2]": fn("mul", 2, fn("sub", a, b)),
        "x.args[0]: add works in uint8, which cannot hold 300": fn("abs", fn("add", b, 300)),
        "x: neg is not defined for bool": fn("neg", mask),
        "x: int8 has no negative powers": fn("pow", b.astype(np.int8), -1),
    }.items():
        probe.check_refusal("map", saying, x=x)
