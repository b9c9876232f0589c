"""Every instance runs every layout, and touches nothing outside its buffers."""

import numpy as np
import pytest

from kernelserve_kernels.ir.normalizations import Norm, Normalization
from kernelserve_kernels.ir.problems import Reduction
from kernelserve_kernels.planners.registry import planner_for
from tests.conformance.cpu.checks import normalize, random, reduce, swish
from tests.conformance.cpu.machines import FACTS

NORMALIZATIONS = list(planner_for(Normalization, FACTS).instances())
REDUCTIONS = list(planner_for(Reduction, FACTS).instances())

# Lengths on both sides of a vector, a packed row, a block and a part.
ROWS = [
    (37, 1),
    (37, 3),
    (19, 8),
    (19, 33),
    (19, 48),
    (9, 256),
    (9, 257),
    (3, 4096),
    (2, 4099),
    (2, 70001),
]
DENSE = [
    *((shape, (1,)) for shape in ROWS),
    ((3, 2500), (0,)),
    ((131, 150), (0,)),
    ((40001, 3), (0,)),
    ((3, 700, 5), (1,)),
    # A last axis too short for a vector, kept and reduced.
    ((37, 2, 3), (1,)),
    ((5, 127, 4), (1,)),
    ((5, 131, 3), (1,)),
    ((3, 2100, 3), (1,)),
    ((2, 45, 3), (0, 2)),
    ((150, 3, 2, 2), (0, 2)),
    ((300, 41, 82), (0, 2)),
    ((9001, 2, 3), (0, 2)),
    ((3, 5, 301), (0, 2)),
    ((2, 3, 2, 3, 2, 3, 2, 3, 2, 1, 2, 3), (0, 2, 4, 6, 8, 10)),
    ((3, 2, 3, 2, 5), (1, 3, 4)),
]
VIEWS = [
    lambda x: x[::-1, :, ::-1],
    lambda x: x[1::2, ::3, 1::2],
    lambda x: x[:, 1:, 3:-2],
    lambda x: x.transpose(2, 0, 1),
]


def layouts(dtype, views=VIEWS):
    for shape, axes in DENSE:
        yield random(shape, dtype, mean=3), axes
    for view in views:
        for axes in [(0,), (2,), (0, 2), (0, 1, 2)]:
            yield view(random((11, 9, 70), dtype)), axes


@pytest.mark.parametrize("instance", [None, *NORMALIZATIONS])
def test_layernorm(native, instance):
    # Streaming changes only how contiguous output is stored, so strided input adds nothing to it.
    for x, axes in layouts("float32", [] if "streaming" in str(instance) else VIEWS):
        normalize(native, x, axes, instance)


@pytest.mark.parametrize("instance", ["cpu_packed", "cpu_split", "cpu_columns"])
def test_softmax_with_masked_stretches(native, instance):
    for shape in ROWS:
        x = random(shape)
        x[0] = x[1, : shape[1] * 2 // 3] = -np.inf
        normalize(native, x, (1,), instance, Norm.SOFTMAX)


@pytest.mark.parametrize("plan", ["packed", "split", "columns"])
def test_residual_and_affine_in_mixed_types(native, plan):
    for shape in [(5, 3, 37), (5, 3, 23001)]:
        x, residual = random(shape, "bfloat16"), random(shape, "bfloat16", mean=1)[::-1]
        gamma, beta = random((1, 3, 1), "float16"), random((1, 1, shape[2]), "float64")
        instance = f"cpu_{plan}_streaming"
        normalize(native, x, (1, 2), instance, residual=residual, gamma=gamma, beta=beta)


@pytest.mark.parametrize("norm", [Norm.LAYER, Norm.SOFTMAX])
def test_a_short_last_axis_joins_the_columns(native, norm):
    options = {"stats": False} if norm is Norm.LAYER else {}
    for shape in [(2, 130, 67, 2), (3, 9, 5, 37), (1, 40000, 2, 3), (50, 5, 3, 64), (2, 16, 45, 3)]:
        normalize(native, random(shape, mean=3), (1, 3), None, norm, **options)
    normalize(native, random((2, 130, 9, 4))[:, ::-1, 1:], (1, 3), None, norm, **options)


def test_large_transposed_views(native):
    x = random((40, 41, 42)).transpose(2, 1, 0)
    for axes in [(0,), (1,), (2,), (0, 1, 2)]:
        normalize(native, x, axes)
        reduce(native, x, axes)
        reduce(native, np.rint(x), axes, op="MAX", indices=True)
    normalize(native, x, (2,), residual=random((42, 40, 41)).transpose(0, 2, 1))


@pytest.mark.parametrize("instance", [None, *REDUCTIONS])
def test_sum(native, instance):
    for x, axes in layouts("float32"):
        reduce(native, x, axes, instance)
    reduce(native, random((5, 37)), (), instance)
    reduce(native, random((5, 0, 3)), (1, 2), instance)
    for axes in [(0,), (1,), (0, 1)]:
        reduce(native, np.broadcast_to(random((300,)), (70, 300)), axes, instance)


@pytest.mark.parametrize("instance", [None, *REDUCTIONS])
def test_first_of_many_equal_maxima(native, instance):
    for x, axes in layouts("float16"):
        np.minimum(np.rint(x), 5, out=x)
        reduce(native, x, axes, instance, "MAX", indices=True)


@pytest.mark.parametrize("instance", ["cpu_rows", "cpu_interleaved", "cpu_columns"])
def test_index_beyond_the_first_run(native, instance):
    x = np.zeros((2_200_000, 1), "float16")
    x[[2_150_001, 2_150_002]] = 1
    reduce(native, x, (0,), instance, "MAX", indices=True)


def test_random_problems_on_random_instances(native):
    choose = np.random.default_rng(0)
    for rank in choose.integers(1, 5, 120):
        shape = tuple((2 ** (choose.dirichlet([1] * rank) * 17)).astype(int).tolist())
        axes = tuple(sorted(choose.permutation(rank)[: choose.integers(1, rank + 1)].tolist()))
        x = random(shape, mean=1)
        normalize(native, x, axes, str(choose.choice(NORMALIZATIONS)))
        for instance in (None, str(choose.choice(REDUCTIONS))):
            reduce(native, x, axes, instance)
            reduce(native, np.rint(x).astype("float16"), axes, instance, "MAX", indices=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_streamed_map_writes_every_length_at_every_alignment(native, dtype):
    for length in (1, 7, 8, 9, 64, 1021, 2**13, 2**13 + 3, 2**14 + 16):
        swish(native, random((length,), dtype))
        swish(native, random((2 * length,), dtype)[::-2])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("length", [16, 32, 48, 64])
def test_16_bit_rows_of_an_odd_or_even_number_of_vectors(native, length, dtype):
    normalize(native, random((37, length), dtype), (1,), "cpu_packed_streaming")
