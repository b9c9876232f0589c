"""Random histograms and quantiles against NumPy's own functions. A test's name is its seed."""

import warnings

import numpy as np
import pytest

from kernelserve import InvalidRequest, QuantileRequest
from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.operations import plan_request
from tests.conformance.test_properties import SEEDS, any_slicing, any_spelling, pick
from tests.unit.test_gpu_planner import FACTS


def any_input(seed):
    rng = np.random.default_rng(seed)
    slicing = any_slicing(rng, min_axes=1)
    rows = rng.standard_normal(slicing.shape).round(pick(rng, [0, 2, 20]))
    rows = rows * 10.0 ** rng.integers(-3, 4) + pick(rng, [0, 100])
    rows[rng.random(rows.shape) < pick(rng, [0, 0.001, 0.3])] = np.nan
    return rng, slicing, rows.astype(pick(rng, [np.float32, np.float64]))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_histogram_is_numpy_s(ks, seed):
    rng, slicing, x = any_input(seed)
    rows = x.astype(np.float64).transpose(slicing.kept + slicing.axes).reshape(slicing.rows)
    bins = int(min(65_536, 200_000 / len(rows)) ** rng.random())
    given = pick(rng, [None, np.nanquantile(rows, [0.1, 0.9]).tolist()])
    counts, edges = ks.histogram(x, bins, given, any_spelling(rng, slicing))

    ends = given or (np.nanmin(rows), np.nanmax(rows))
    np.testing.assert_array_equal(edges, np.histogram_bin_edges([], bins, ends), strict=True)
    assert counts.shape == (*slicing.kept_shape, bins)
    for at in rng.permutation(len(rows))[:200]:
        wanted, _ = np.histogram(rows[at], bins, ends)
        np.testing.assert_array_equal(counts.reshape(-1, bins)[at], wanted, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_quantile_is_numpy_s_rounded_once(ks, seed):
    rng, slicing, x = any_input(seed)
    q = pick(rng, [rng.random(), rng.random(3).round(1), rng.random(rng.integers(1, 33))])
    options = {"method": pick(rng, ["linear", "lower", "higher"]), "keepdims": rng.random() < 0.5}
    skips_nan = slicing.rows[0] < 500 and rng.random() < 0.7  # NumPy takes each slice by itself
    y = ks.quantile(x, q, any_spelling(rng, slicing), nan_propagation=int(not skips_nan), **options)

    with warnings.catch_warnings(action="ignore"):  # of slices that are all NaN
        quantile = np.nanquantile if skips_nan else np.quantile
        wanted = quantile(x.astype(np.float64), q, slicing.axes, **options)
    np.testing.assert_array_equal(y, wanted.astype(x.dtype), strict=True)


def test_an_expression_is_not_rounded_before_it_is_read(ks):
    with ks.put(np.float16([1, 1, 3])) as x:
        assert ks.histogram(x + 2**-12, 2, (0, 2 + 2**-12))[0].tolist() == [0, 2]
        assert ks.histogram(x - 2**-13, 2, (0, 2))[0].tolist() == [2, 0]
        assert ks.histogram(x - 2**-30, 2, (0, 2), acc_dtype="float64")[0].tolist() == [2, 0]
        y = ks.quantile(x * 2, 0.75)
    assert (y, y.dtype) == (4, np.float16)


def test_an_expression_is_not_written_out_along_an_axis_that_it_only_repeats(ks):
    request = QuantileRequest(x={"fn": "mul", "args": [{"id": "x"}, 2]}, q=0.5)
    repeated = Descriptor("x", DType.FLOAT16, (2**30, 3), (0, 1))
    assert sum(plan_request(FACTS, request, {"x[0]": repeated}).buffers.values()) < 100
    with ks.put(np.float16([1, 1, 3])) as x:
        assert ks.quantile(x.broadcast_to(1000, 3) * 2, 0.75) == 6


@pytest.mark.parametrize(
    ("operation", "fields", "message"),
    [
        ("histogram", {"bins": 0}, "bins: must be greater than or equal to 1"),
        ("histogram", {"bins": 65_537}, "bins: must be less than or equal to 65536"),
        ("histogram", {"bins": [0, 1]}, "bins: expected an integer"),
        ("histogram", {"bins": 2, "range": [1]}, "range: expected two numbers"),
        ("histogram", {"bins": 2, "range": [1, 0]}, "range: .* 1.0 is above 0.0"),
        ("histogram", {"bins": 2, "range": [0, np.inf]}, "range: must be finite"),
        ("histogram", {"bins": 2, "out_dtype": "int32"}, "gives int64 and float64"),
        ("quantile", {"q": 50}, "q: must be from 0 to 1, got 50"),
        ("quantile", {"q": [0.5, np.nan]}, "q: must be from 0 to 1, got nan"),
        ("quantile", {"q": [0.5] * 33}, "q: 33 quantiles are too many"),
        ("quantile", {"q": 0.5, "method": "nearest"}, "method: must be 'linear', 'lower' or"),
        ("quantile", {"q": 0.5, "out_dtype": "int32"}, "out_dtype is int32"),
        ("quantile", {"q": 0.5, "axes": 1}, "axes"),
    ],
)
def test_a_refusal_names_its_cause(ks, operation, fields, message):
    with pytest.raises(InvalidRequest, match=message):
        getattr(ks, operation)([1.0, 2.0], **fields)
