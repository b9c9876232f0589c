"""Hard values in each kernel, and the promise that a row's bits depend on the row alone."""

import numpy as np
import pytest

from kernelserve_kernels.ir.normalizations import Norm
from kernelserve_kernels.planners.cpu import tasks
from tests.conformance.cpu.checks import normalize, random, reduce

# Each is a length and an instance: packed, one block, several blocks, several parts, columns.
PATHS = [
    (48, "cpu_packed"),
    (255, "cpu_packed"),
    (4000, "cpu_rows"),
    (9000, "cpu_rows"),
    (70001, "cpu_split"),
    (100, "cpu_columns"),
    (33000, "cpu_columns"),
]


def hard_rows(length, dtype):
    limits = np.finfo(dtype)
    noise, at = random((length,), "float64"), np.arange(length)
    rows = [
        noise,
        noise + 0.3 / limits.eps,
        noise / 8 * limits.max,
        np.where(at < length / 2, limits.max, -limits.max),
        noise * limits.max**0.5,
        noise * limits.tiny**0.5,
        noise * limits.tiny / 100,
        np.full(length, 1234.5),
        np.full(length, limits.max),
        np.where(at == length - 1, 1 + limits.eps, 1),
        at * 0.1,
        np.where(at < 32, 1e3, noise),  # misleads the first guess at the mean
        *(np.where(at == spike, 1e4 / 3, 0) for spike in (0, 5, length - 1)),
        np.where(at == 3, 0.9, 0) + np.where(at == 40, 5, 0),  # a mean far below the spread
        np.where(at == 3, 1e12 * limits.tiny, 0),
        *(np.where(at == length // 2, special, noise) for special in (np.nan, np.inf)),
        noise,
    ]
    return np.array(rows).astype(dtype)


@pytest.mark.parametrize(("length", "instance"), PATHS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_hard_rows(native, dtype, length, instance):
    x, axes = hard_rows(length, dtype), (1,)
    if instance == "cpu_columns":
        x, axes = x.T.copy(), (0,)
    for epsilon in (1e-5, 0.0, 1e-60):
        normalize(native, x, axes, instance, epsilon=epsilon)


@pytest.mark.parametrize("instance", ["cpu_rows", "cpu_columns"])
@pytest.mark.parametrize("norm", [Norm.LAYER, Norm.RMS])
def test_hard_rows_that_are_too_long_for_one_task(native, monkeypatch, instance, norm):
    x, axes = hard_rows(70001, "float32"), (1,)
    if instance == "cpu_columns":
        x, axes = x.T.copy(), (0,)
    whole = normalize(native, x, axes, instance, norm)["y"]
    monkeypatch.setattr(tasks, "MOST_EFFORT", 2**16 if instance == "cpu_rows" else 2**23)
    shared = normalize(native, x, axes, instance, norm)["y"]
    unrepaired = [0, 1, 10, 11, 19]
    assert np.array_equal(*(y.take(unrepaired, 1 - axes[0]) for y in (shared, whole)))


def test_hard_groups_that_are_too_long_for_one_task(native, monkeypatch):
    monkeypatch.setattr(tasks, "MOST_EFFORT", 1)
    x = hard_rows(300 * 3, "float32").reshape(2, -1, 300, 3).transpose(0, 2, 1, 3).copy()
    normalize(native, x, (1, 3), "cpu_columns", gamma=random((1, 1, *x.shape[2:])), stats=False)


@pytest.mark.parametrize("instance", ["cpu_rows", "cpu_interleaved", "cpu_columns"])
@pytest.mark.parametrize("shape", [(5000, 2), (3000, 100), (700, 40, 3)])
def test_reductions_that_are_too_long_for_one_task(native, monkeypatch, instance, shape):
    monkeypatch.setattr(tasks, "MOST_EFFORT", 2**11)
    reduce(native, random(shape), (0, 2)[: len(shape) - 1], instance, "MAX", indices=True)


@pytest.mark.parametrize("norm", [Norm.LAYER, Norm.RMS])
def test_no_epsilon_is_so_large_that_it_hides_a_nan(native, norm):
    x = np.zeros((1, 300), "float32")
    x[0, 7] = np.nan
    assert np.isnan(normalize(native, x, (1,), norm=norm, epsilon=1e15)["inv_std"]).all()


@pytest.mark.parametrize(("members", "dtype"), [(3, "float32"), (10, "float32"), (64, "float64")])
def test_hard_groups_of_neighbouring_columns(native, members, dtype):
    for positions in (100, 300):
        rows = hard_rows(positions * members, dtype)
        x = rows.reshape(2, -1, positions, members).transpose(0, 2, 1, 3).copy()
        gamma = random((1, 1, *x.shape[2:]), dtype)
        for epsilon in (1e-5, 0.0):
            normalize(native, x, (1, 3), "cpu_columns", gamma=gamma, epsilon=epsilon, stats=False)


def test_asking_for_statistics_changes_no_bit_of_a_row(native):
    for length in (48, 4000, 70001):
        x = hard_rows(length, "float32")
        alone = normalize(native, x, (1,), stats=False)["y"]
        np.testing.assert_array_equal(alone, normalize(native, x, (1,))["y"])


def test_hard_rows_in_the_other_norms(native):
    for length in (300, 9000):
        normalize(native, hard_rows(length, "float32"), (1,), norm=Norm.RMS, epsilon=0.0)
        for norm in (Norm.SOFTMAX, Norm.LOG_SOFTMAX):
            x = random((4, length), "float64") * [[1], [30], [300], [1e300]]
            normalize(native, x, (1,), norm=norm)


@pytest.mark.parametrize("length", [5, 32, 250, 1023, 9000, 70001])
def test_a_row_has_the_same_bits_in_any_company(native, length):
    x, gamma = hard_rows(length, "float32"), random((1, length))
    whole = normalize(native, x, (1,), gamma=gamma)
    by_row = "cpu_packed" if length <= 256 else "cpu_rows"
    for instance in (f"{by_row}_streaming", by_row if length <= 256 else "cpu_split"):
        for rows in (slice(1, 2), slice(10, None)):
            some = normalize(native, x[rows], (1,), instance, gamma=gamma)
            for name, output in some.items():
                np.testing.assert_array_equal(output, whole[name][rows], err_msg=name)


@pytest.mark.parametrize("instance", ["cpu_rows", "cpu_interleaved", "cpu_columns"])
def test_a_long_sum_of_equal_terms_does_not_drift(native, instance):
    reduce(native, np.full((3_000_001, 1), 0.1, "float32"), (0,), instance)


@pytest.mark.parametrize(
    ("instance", "length"),
    [("cpu_rows", 2**29), ("cpu_interleaved", 2**27), ("cpu_columns", 2**25)],
)
def test_nor_does_one_in_float64(cpu_ks, instance, length):
    with cpu_ks.put(np.array([0.1])) as term:
        mean = cpu_ks.reduce(term.broadcast_to((length,)), "avg", instance=instance)
    assert mean == pytest.approx(0.1, rel=1e-12, abs=0)


def test_a_first_outlier_costs_batchnorm_no_more_than_its_share_of_the_bound(cpu_ks):
    """The error grows with the length, and the bound is promised up to 2**28."""
    length, (usual, first) = 2**25, np.float32([0.7, 6049.382]).tolist()
    rows = cpu_ks.put(np.full((1, 2), usual, np.float32)).broadcast_to((length - 1, 2))
    x = rows.pad([(1, 0), (0, 0)], first)
    *_, inv_std = cpu_ks.batchnorm(x, epsilon=0, stats=True, out_dtype="float16", keep=["y"])
    std = (first - usual) * (length - 1) ** 0.5 / length
    np.testing.assert_allclose(inv_std, 1 / std, rtol=2e-5 * length / 2**28)
