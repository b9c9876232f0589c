"""The judge is judged: by known answers, by exact arithmetic, and by results that it must fail."""

from decimal import Decimal, localcontext
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from kernelserve_api.dtypes import DType
from kernelserve_cli.check import data
from kernelserve_kernels.reference import Expected, compare, expect
from kernelserve_kernels.reference.estimates import Estimate

NAN, INF = np.nan, np.inf


def f32(*values):
    return np.array(values, np.float32)


def accepts(expected, *values):
    actual = np.array(values).astype(expected.dtype.numpy).reshape(expected.value.shape)
    return compare(actual, expected).ok


def test_layernorm_of_known_rows():
    y = expect("layernorm", x=40_000 + f32(0, 1, 2, 3))["y"]
    assert y.value == pytest.approx([-1.341635, -0.447212, 0.447212, 1.341635], abs=1e-6)
    constant = expect("layernorm", x=np.full(256, 1234, np.float32), stats=True)
    assert not constant["y"].value.any()
    assert constant["mean"].value == 1234
    assert constant["inv_std"].value == pytest.approx(316.228, abs=1e-3)


@pytest.mark.parametrize(
    ("x", "fields", "y", "index"),
    [
        ([-INF, -INF], {"op": "max"}, -INF, 0),
        ([2, 3, 0, 3, 3], {"op": "max"}, 3, 1),
        ([1, -4, 4], {"op": "amax"}, 4, 1),
        ([0, NAN, NAN], {"op": "max"}, NAN, 1),
        ([0, NAN], {"op": "max", "nan_propagation": 0}, 0, 0),
        ([NAN, INF], {"op": "min", "nan_propagation": 0}, INF, 1),
        ([NAN, NAN], {"op": "min", "nan_propagation": 0}, NAN, 0),
    ],
)
def test_known_extremes(x, fields, y, index):
    expected = expect("reduce", x=f32(*x), indices=1, **fields)
    np.testing.assert_equal([expected["y"].value, expected["indices"].value], [y, index])


@pytest.mark.parametrize(
    ("op", "of_values", "of_nothing"),
    [
        ("add", -1, 0),
        ("avg", -1 / 3, NAN),
        ("norm1", 7, 0),
        ("norm2", 5, 0),
        ("mul", 0, 1),
        ("mul_no_zeros", -12, 1),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_known_arithmetic(op, of_values, of_nothing, dtype):
    assert accepts(expect("reduce", x=np.array([3, 0, -4], dtype), op=op)["y"], of_values)
    assert accepts(expect("reduce", x=np.array([], dtype), op=op)["y"], of_nothing)


def test_float64_layernorm_is_far_more_precise_than_its_bound():
    for kind, rows in data.for_norms(np.random.default_rng(0), (1, 50), DType.FLOAT64):
        with localcontext(prec=400):
            row = [Decimal(value) for value in rows[0]]
            mean = sum(row) / len(row)
            variance = sum((value - mean) ** 2 for value in row) / len(row)
            exact = [float((value - mean) / (variance + Decimal("1e-5")).sqrt()) for value in row]
        assert expect("layernorm", x=rows[0])["y"].value == pytest.approx(exact, abs=2e-15), kind


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_directed_roots_are_the_neighbours_of_the_exact_root(dtype):
    roots = np.random.default_rng(0).uniform(1, 9, 200).astype(dtype)
    x = np.concatenate([roots, roots * roots, np.array([4, 9, 1e-40], dtype)])
    down, up = (expect("map", x=x, steps=[f"sqrt_{way}"])["y"].value for way in ("rd", "ru"))
    for value, low, high in zip(x, down.astype(dtype), up.astype(dtype), strict=True):
        square, below, above = (Fraction(float(number)) for number in (value, low, high))
        assert below**2 <= square <= above**2
        assert high == (low if below**2 == square else np.nextafter(low, dtype(INF)))


@pytest.mark.parametrize(
    ("operation", "fields", "value", "bound"),
    [
        ("reduce", {"x": f32(1, -1), "op": "add"}, 0, 2e-5),
        ("reduce", {"x": np.array([1.0, -1]), "op": "add"}, 0, 2e-12),
        ("reduce", {"x": f32(3, 4), "op": "norm2"}, 5, 5e-5),
        ("reduce", {"x": np.ones(1000, np.float32), "op": "mul"}, 1, 1000 * 2**-23),
        ("layernorm", {"x": f32(7)}, 0, 2e-5),
        ("rmsnorm", {"x": np.array([7.0]), "epsilon": 0}, 1, 2e-11),
        ("softmax", {"x": f32(7)}, 1, 2e-5),
        ("map", {"x": f32(1.5), "steps": ["square"]}, 2.25, 4 * 2**-22),
    ],
)
def test_the_bounds_are_the_documented_ones(operation, fields, value, bound):
    y = expect(operation, **fields)["y"]
    assert accepts(y, value + 0.98 * bound)
    assert not accepts(y, value + 1.2 * bound)
    assert not accepts(y, value - 1.2 * bound)


@pytest.mark.parametrize(
    ("x", "mean", "variance"),
    [(99_999 + f32(0, 1, 2, 3), 10_000.05, 1.0666667), (f32(5), 0.5, 1), (f32(), 0, 1)],
)
def test_known_running_statistics(x, mean, variance):
    new = expect("batchnorm", x=x[:, None], running_mean=f32(0), running_var=f32(1))
    assert new["running_mean"].value == pytest.approx([mean])
    assert new["running_var"].value == pytest.approx([variance])


def test_known_gradients():
    x, dy = f32([1, 2], [3, 4]), f32([1, 0], [0, 2])
    dgamma = expect("layernorm_backward", x=x, dy=dy, axes=(0, 1))["dgamma"]
    assert accepts(dgamma, -1.3416354, 0, 0, 2.6832708)
    dx = expect("rmsnorm_backward", x=x.ravel(), dy=f32(1, 1, 1, 1), gamma=f32(1, 0, 2, 1))["dx"]
    assert accepts(dx, 0.2312607, -0.2677749, 0.3286339, -0.1704017)
    dx = expect("softmax_backward", x=f32(0, 0, -200), dy=f32(1, 0, 2), log=True)["dx"]
    assert accepts(dx, -0.5, -1.5, 2)


PAIR = {"x": f32(-2, 2), "dy": f32(3, 3), "epsilon": 0}
CHANNEL = {**PAIR, "channel_axis": 0, "x": f32([-2, 2]), "dy": f32([3, 3])}


@pytest.mark.parametrize(
    ("operation", "fields", "output", "value", "bound"),
    [
        ("layernorm_backward", PAIR, "dx", [0, 0], 4e-5 * 0.5 * 2 * 3),
        ("layernorm_backward", PAIR | {"x": np.array([-2.0, 2])}, "dx", [0, 0], 2e-11 * 3),
        ("batchnorm_backward", CHANNEL, "dgamma", [0], 4e-5 * 12),
        ("batchnorm_backward", CHANNEL, "dbeta", [6], 4e-5 * 6),
        ("softmax_backward", {"x": f32(0, 0), "dy": f32(3, 3)}, "dx", [0, 0], 4e-5 * 0.5 * 6),
        ("softmax_backward", {"x": f32(0, 0), "dy": f32(3, 3), "log": True}, "dx", [0, 0], 24e-5),
    ],
)
def test_the_bounds_of_gradients_are_the_documented_ones(operation, fields, output, value, bound):
    expected = expect(operation, **fields)[output]
    assert accepts(expected, np.add(value, 0.98 * bound))
    assert not accepts(expected, np.add(value, 1.2 * bound))


@pytest.mark.parametrize(
    ("lead", "loss"), [(10, 4.539890e-5), (30, 9.357623e-14), (60, 8.756511e-27)]
)
def test_a_confident_class_is_held_to_the_relative_bound(lead, loss):
    y = expect("softmax", x=f32(lead, 0), log=True)["y"]
    assert accepts(y, -loss, -lead - loss)
    assert not accepts(y, -loss * 1.001, -lead - loss)


@pytest.mark.parametrize("tolerance", [0.0, 1e-3])
def test_an_8_bit_float_must_saturate(tolerance):
    y = Estimate(np.array([1e6, -INF]), tolerance).stored(DType.FLOAT8_E5M2, DType.FLOAT32)
    assert accepts(y, 57344, -57344)
    for wrong in [(INF, -57344), (57344, -INF), (49152, -57344), (NAN, -57344)]:
        assert not accepts(y, *wrong)


def test_a_narrow_type_gets_one_rounding_and_no_more():
    y = expect("reduce", x=np.array([0.01]), op="add", out_dtype="bfloat16")["y"]
    right, truncated = np.array([0x3C24, 0x3C23], np.uint16).view(ml_dtypes.bfloat16)
    assert accepts(y, right)
    assert not accepts(y, truncated)
    beside_a_tie = np.array([1 + 2**-8 + 2**-40])
    assert expect("reduce", x=beside_a_tie, op="max", out_dtype="bfloat16")["y"].value == 1 + 2**-7


@pytest.mark.parametrize("tolerance", [0.0, 1e-3, INF, NAN])
@pytest.mark.parametrize(
    ("got", "wanted"), [(NAN, 1), (1, NAN), (INF, 1), (1, INF), (-INF, INF), (NAN, INF), (5, 1)]
)
def test_no_tolerance_lets_a_wrong_special_value_pass(got, wanted, tolerance):
    comparison = compare(f32(got), Expected(DType.FLOAT32, np.array([float(wanted)]), tolerance))
    assert not comparison.ok
    assert comparison.bound_share > 1


@pytest.mark.parametrize(("value", "right"), [(0.0, [INF, -INF]), (1e40, [INF]), (-1e40, [-INF])])
def test_a_result_may_overflow_only_where_its_bound_reaches(value, right):
    expected = Expected(DType.FLOAT32, np.array([value]), 1e39)
    assert [got for got in (INF, -INF, NAN) if accepts(expected, got)] == right


def test_type_shape_last_bit_and_sign_of_zero_count():
    expected = expect("reduce", x=f32([-0.0, 0.0]), op="max", axes=1, indices=1)["y"]
    assert compare(f32(-0.0), expected).ok
    for wrong in (f32(0.0), f32(-1e-45), f32([-0.0]), np.array([-0.0])):
        assert not compare(wrong, expected).ok
    assert not accepts(expect("reduce", x=np.array([2**62, 1]), op="add")["y"], 2**62)


def test_a_failure_shows_its_first_wrong_elements():
    comparison = compare(f32([0, 0], [0, 7]), Expected(DType.FLOAT32, np.zeros((2, 2)), 0.5))
    assert comparison.fault == "1 of 4 elements are wrong\n  [1, 1]: got 7.0, expected 0.0 +/- 0.5"
    assert (comparison.max_error, comparison.bound_share) == (7, 14)


@pytest.mark.parametrize("op", ["max", "amax"])
def test_a_signalling_nan_is_skipped_like_any_other(op):
    x = np.tile(np.linspace(2, 0.1, 16, dtype=np.float16), (3, 1))
    x.view(np.uint16)[:, 14] = 0x7C01
    expected = expect("reduce", x=x, op=op, axes=1, nan_propagation="NOT_PROPAGATE_NAN")
    assert expected["y"].value.tolist() == [2, 2, 2]
