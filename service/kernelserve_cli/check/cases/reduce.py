"""Reductions: each operation in each type, spread over the slicings, then each option."""

from itertools import combinations, cycle, product
from typing import Any

import numpy as np

from kernelserve import IndicesType, NanPropagation, ReduceTensorIndices
from kernelserve import ReduceTensorOp as Op
from kernelserve_api.dtypes import DType
from kernelserve_cli.check import data
from kernelserve_cli.check.case import Group
from kernelserve_cli.check.cases.common import SLICINGS, check_repeatable
from kernelserve_cli.check.data import F32, Slicing, normal
from kernelserve_cli.check.probe import Probe

cases = Group("reduce")

EXTREMES = (Op.MIN, Op.MAX, Op.AMAX)
INDEXED: dict[str, Any] = {"indices": ReduceTensorIndices.FLATTENED_INDICES}
SKIPPING_NAN: dict[str, Any] = {"nan_propagation": NanPropagation.NOT_PROPAGATE_NAN}

FLOAT_KINDS = {
    **dict.fromkeys([Op.ADD, Op.NORM1], data.for_sums),
    **dict.fromkeys([Op.MUL, Op.MUL_NO_ZEROS], data.for_products),
    **dict.fromkeys(EXTREMES, data.for_extremes),
    Op.AVG: data.for_means,
    Op.NORM2: data.for_norm2,
}


def hard_data(probe: Probe, op: Op, slicing: Slicing, dtype: DType, **options: Any) -> None:
    kinds = FLOAT_KINDS[op] if dtype.is_float else data.of_integers
    fields = {"op": op, "axes": slicing.axes, **options}
    tensors = {k: slicing.arrange(rows, dtype) for k, rows in kinds(probe.rng, slicing.rows, dtype)}
    for kind, x in tensors.items():
        probe.check("reduce", kind, x=x, **fields)
    check_repeatable(probe, "reduce", x=next(iter(tensors.values())), **fields)


def add_hard_data(op: Op, slicing: str, dtype: DType, **options: Any) -> None:
    name = f"{op.name.lower().replace('_', '-')}-{slicing}-{dtype}"
    cases.add(name, hard_data, op, SLICINGS[slicing], dtype, **options)


def add_pairs() -> None:
    """A sum and an indexed search in every slicing; every other operation and type in one."""
    for slicing in SLICINGS:
        add_hard_data(Op.ADD, slicing, F32)
        add_hard_data(Op.MAX, slicing, F32, **INDEXED)
    slicings = cycle(SLICINGS)
    searches = cycle([INDEXED | SKIPPING_NAN, {}, SKIPPING_NAN, INDEXED, INDEXED | SKIPPING_NAN])
    others = cycle([{}, SKIPPING_NAN, {"keepdims": True}])
    for op, dtype in product(Op, data.FLOATS + data.INTEGERS):
        if (op, dtype) not in [(Op.ADD, F32), (Op.MAX, F32)]:
            add_hard_data(op, next(slicings), dtype, **next(searches if op in EXTREMES else others))


def large(probe: Probe, op: Op, full: Slicing, small: tuple[int, ...]) -> None:
    """Composable Kernel's problems. Their small integers make ties everywhere."""
    x = probe.rng.integers(-5, 5, probe.size(full.shape, small=small), np.int8).astype(np.float32)
    probe.check("reduce", x=x, op=op, axes=full.axes, **(INDEXED if op is Op.MAX else {}))


def add_large() -> None:
    problems: list[tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]] = [
        *(
            ((64, 4, 280, 82), (8, 4, 35, 82), axes)
            for count in (4, 3, 1)
            for axes in combinations(range(4), count)
        ),
        *(((256, 22_960), (32, 2870), (axis,)) for axis in (0, 1)),
        *(((4, 1_469_440), (4, 45_920), (axis,)) for axis in (0, 1)),
        ((256, 14, 14, 1024), (2, 14, 14, 1024), (0, 1, 2)),
    ]
    for (shape, small, axes), op in zip(problems, cycle([Op.ADD, Op.MAX])):
        name = f"{'x'.join(map(str, shape))}-over-{''.join(map(str, axes))}"
        cases.add(name, large, op, Slicing(shape, axes), small)


add_pairs()
add_large()


@cases.case
def index_widths(probe: Probe) -> None:
    """The last index is the largest that the type holds. One more element is refused."""
    for width, length in [
        (IndicesType.INDICES_8BIT, 2**7),
        (IndicesType.INDICES_16BIT, 2**15),
        (IndicesType.INDICES_64BIT, 1031),
    ]:
        fields = {"op": Op.MIN, "axes": 1, "indices_type": width, **INDEXED}
        x = normal(probe.rng, (3, length + 1))
        x[0, length - 1] = -9
        probe.check("reduce", x=x[:, :length], **fields)
        if width is not IndicesType.INDICES_64BIT:
            probe.check_refusal("reduce", f"last index is {length}", x=x, **fields)


@cases.case
def lengths_around_powers_of_two(probe: Probe) -> None:
    for length in [1, 2, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1023, 1024, 1025, 4097]:
        x = probe.rng.integers(1, 9, (5, length)).astype(np.float32)
        probe.check("reduce", x=x, op=Op.ADD, axes=1)
        probe.check("reduce", x=x.T, op=Op.ADD, axes=0)


@cases.case
def avg_of_the_limits(probe: Probe) -> None:
    """The bound alone would let the mean of the very largest values be infinite."""
    lowest = float(np.finfo(np.float32).min)
    for x, mean in [([0, 0, lowest, lowest], -1.7014117e38), ([lowest] * 1000, lowest)]:
        y = float(probe.check("reduce", x=np.array(x, np.float32), op=Op.AVG).outputs["y"])
        probe.require(abs(y / mean - 1) < 1e-5, f"the mean is {y}, and not {mean}")


@cases.case
def scaled_with_prior(probe: Probe) -> None:
    x, prior = normal(probe.rng, (37, 96)), normal(probe.rng, (37,))
    probe.check("reduce", x=x, op=Op.AVG, axes=1, alpha=-2.5, beta=0.75, prior=prior)


@cases.case
def scaled_once_when_split(probe: Probe) -> None:
    x, prior = (normal(probe.rng, shape, DType.FLOAT16) for shape in [(2, 70_001), (2, 1)])
    fields: dict[str, Any] = {"axes": 1, "keepdims": True, "alpha": -0.5, "beta": 2.0}
    probe.check("reduce", x=x, op=Op.AMAX, **fields, prior=prior, **INDEXED)


@cases.case
def prior_unread_without_beta(probe: Probe) -> None:
    x, prior = normal(probe.rng, (37, 96)), np.full(96, np.nan, np.float32)
    probe.check("reduce", x=x, op=Op.ADD, axes=0, alpha=3.0, beta=0.0, prior=prior)


@cases.case
def fused_pre_and_post(probe: Probe) -> None:
    """Padding that went through `pre` would count, and so would `post` of a partial result."""
    for name in ("odd-rows", "narrow-columns"):
        shape, axes = SLICINGS[name]
        x = normal(probe.rng, shape)
        probe.check("reduce", x=x, op=Op.ADD, axes=axes, pre=["exp"], post=["log"])
    x = probe.rng.integers(1, 50, (9, 1031)).astype(np.float32)
    probe.check("reduce", x=x, op=Op.MAX, axes=1, pre=["neg"], post=["square"], **INDEXED)


@cases.case
def output_and_accumulator_types(probe: Probe) -> None:
    x = np.full((37, 96), 60_000, np.float16)
    probe.check("reduce", "beyond float16", x=x, op=Op.ADD, axes=1, out_dtype="float32")
    x = normal(probe.rng, (131, 136))
    probe.check("reduce", x=x, op=Op.ADD, axes=0, acc_dtype="float64", out_dtype="float64")


@cases.case
def rank_0(probe: Probe) -> None:
    x = np.array(-2.5, np.float32)
    probe.check("reduce", x=x, op=Op.ADD)
    probe.check("reduce", x=x, op=Op.AMAX, **INDEXED)


@cases.case
def rank_12(probe: Probe) -> None:
    x = normal(probe.rng, (2, 3, 2, 2, 2, 2, 3, 2, 2, 2, 2, 3))
    probe.check("reduce", x=x, op=Op.MAX, axes=(-1, 1, 9, 3, 7, 5), keepdims=True, **INDEXED)


@cases.case
def no_axes(probe: Probe) -> None:
    probe.check("reduce", x=normal(probe.rng, (7, 45)), op=Op.NORM1, axes=())


@cases.case
def empty(probe: Probe) -> None:
    x = np.zeros((3, 0), np.float32)
    for op in Op:
        probe.check("reduce", "no slices", x=x, op=op, axes=0)
        if op in EXTREMES:
            probe.check_refusal("reduce", "empty", x=x, op=op, axes=1)
        else:
            probe.check("reduce", "empty slices", x=x, op=op, axes=1)
