import ml_dtypes
import numpy as np
import pytest

from kernelserve_api.functions import FUNCTION_NAMES, MAX_CHAIN_LENGTH
from tests.conformance.engine.checks import assert_same_bits, check

UNSIGNED = {np.float32: np.uint32, np.float64: np.uint64}


def whole_range(dtype):
    """Any bits at all, and many values around where the exponential leaves the type's range."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    bits = rng.integers(0, 2**info.bits, 20_000, dtype=UNSIGNED[dtype])
    edges = np.array([0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal], dtype)
    exponents = rng.uniform(-1, 1, 20_000) * 0.9 * info.maxexp
    parts = [bits.view(dtype), edges, -edges, exponents, rng.normal(0, 3, 20_000)]
    return np.concatenate(parts, dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "step", ["exp", "sigmoid", "swish", "sqrt_rd", "sqrt_ru", {"fn": "pow", "base": 0.1}], ids=str
)
def test_functions_that_no_library_gives_hold_over_the_whole_range(node, dtype, step):
    check(node, "map", x=whole_range(dtype), steps=[step])


@pytest.mark.parametrize("fast", [False, True])
def test_every_function_in_one_chain(node, fast):
    steps = [
        *("exp", "log", "exp10", "log10", "square", "sqrt", "neg", "abs", "rsqrt", "sqrt_rd"),
        *("sqrt_ru", "sqrt_rz", {"fn": "pow", "base": 2}, "log2", "sin", "tan", "sincos", "cos"),
        *("sigmoid", "swish", "silu", "tanh", "erf", "gelu", "gelu_tanh", "log1p", "expm1", "relu"),
        "reciprocal",
    ]
    unused = {*FUNCTION_NAMES} - {step if isinstance(step, str) else step["fn"] for step in steps}
    assert unused == {"round", "floor", "ceil", "sign"}, "only these would hide the others' errors"
    check(node, "map", x=np.linspace(1, 2, 5000, dtype=np.float32), steps=steps, fast=fast)


def test_the_longest_chain(cpu_ks):
    x = np.linspace(0, 1, 9)
    check(cpu_ks, "map", x=x, steps=["cos", "sin"] * (MAX_CHAIN_LENGTH // 2))


def test_constants_are_arguments_and_keep_all_their_digits(node):
    x = np.array([1e-30, 0.5, 8, 1e30, -8, 0], np.float32)
    check(node, "map", x=x, steps=[{"fn": "pow", "exponent": 2}])
    again = check(node, "map", x=x, steps=[{"fn": "pow", "exponent": 1 / 3}])
    assert again.run.cache == "memory"


def test_bases_that_have_no_logarithm(cpu_ks):
    x = np.array([-np.inf, -3, -0.5, 0, 2, 3, np.inf, np.nan], np.float32)
    for base in (-2, 0, 1):
        check(cpu_ks, "map", x=x, steps=[{"fn": "pow", "base": base}])


def test_types_change_with_one_rounding(node):
    # Just above a tie of bfloat16, by less than float32 can hold.
    x = np.full(5001, 1 + 2**-8 + 2**-40)
    assert_same_bits(
        node.map(x, [], out_dtype="bfloat16"), np.full(5001, 1 + 2**-7, ml_dtypes.bfloat16)
    )
    halves = np.linspace(-9, 9, 5001).astype(np.float16)
    check(node, "map", x=halves, steps=["exp"], acc_dtype="float64", out_dtype="float64")


def test_every_length_around_the_edges_of_tiles_and_tasks(node):
    x = np.random.default_rng(0).random(2**13 + 2, np.float32)
    with node.put(x) as tensor:
        for length in (1, 63, 64, 65, 4095, 4096, 4097, 2**13 + 1):
            for start in (0, 1):
                part = slice(start, start + length)
                check(node, "map", {"x": tensor[part]}, x=x[part], steps=["exp"])
