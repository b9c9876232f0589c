"""`Description.merge` and `Comparison.ok`."""

from functools import reduce

import numpy as np
import pytest

from kernelserve import Comparison, Description, InvalidRequest
from kernelserve_kernels.reference import compare, expect

LARGEST = np.finfo(np.float64).max
NOISE = np.random.default_rng(0).standard_normal((600, 3))


def described(x):
    """The true description, rounded as a reply's is."""
    outputs = expect("describe", x=x, axes=0).values()
    return Description(*(each.value.astype(each.dtype.numpy) for each in outputs))


@pytest.mark.parametrize(
    "x",
    [
        NOISE,
        NOISE + 1e4,
        NOISE * 1e-300,
        np.sign(NOISE) * LARGEST * 0.999,
        NOISE * np.logspace(-300, 300, 600)[:, None],
        np.full((600, 3), 0.1),
        np.where(NOISE > 0, NOISE, np.inf),
        np.where(np.arange(600)[:, None] < [0, 400, 600], np.nan, NOISE),
    ],
    ids=["normal", "offset", "tiny", "huge", "growing", "constant", "infinite", "late or never"],
)
def test_merged_batches_describe_the_whole(x):
    batches = np.split(x, [0, 1, 1, 7, 300, 301, 599, 600])
    for ordered in (batches, batches[::-1]):
        merged = reduce(Description.merge, map(described, ordered))
        for name, expected in expect("describe", x=x, axes=0).items():
            assert compare(getattr(merged, name), expected).fault is None, name


def test_whole_tensors_merge_into_arrays_of_rank_0():
    merged = described(np.array([1.0, 2.0])).merge(described(np.array([6.0, np.nan])))
    assert all(isinstance(field, np.ndarray) and field.shape == () for field in merged)
    assert merged == pytest.approx((3, 1, 0, 1, 6, 3, np.std([1, 2, 6])))


def test_descriptions_of_different_shapes_are_not_broadcast():
    with pytest.raises(InvalidRequest, match=r"\[3\] and \[1\]"):
        described(NOISE).merge(described(NOISE[:, :1]))


@pytest.mark.parametrize(("mismatches", "ok"), [(0, True), (2, False), ([0, 1], False), ([], True)])
def test_a_comparison_is_ok_if_no_slice_has_a_mismatch(mismatches, ok):
    assert Comparison(np.array(mismatches), *[None] * 4).ok is ok
