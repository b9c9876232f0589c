"""The fields of the statistics and distributions, as callers come by them."""

import httpx
import numpy as np
import pytest

from kernelserve import Client, InvalidRequest
from kernelserve_api.fields import MAX_RANK
from kernelserve_api.requests import ProfileRequest

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def ks(cpu_url):
    with Client(cpu_url) as client:
        yield client


@pytest.mark.parametrize(
    ("shape", "cause"), [((1,) * MAX_RANK, "highest rank"), ((0, 2**58, 1), "64-bit sizes")]
)
def test_a_result_that_no_tensor_could_hold_is_refused(ks, shape, cause):
    x = np.empty(shape, np.float32)
    with pytest.raises(InvalidRequest, match=f"bins adds an axis.*{cause}"):
        ks.histogram(x, 32, axes=-1, keepdims=True)
    with pytest.raises(InvalidRequest, match=f"q adds an axis.*{cause}"):
        ks.quantile(x, [0.5] * 32, axes=-1, keepdims=True)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_one_calls_results_are_the_next_ones_numbers(ks, library):
    tensor = pytest.importorskip(library).asarray
    x = tensor(X)
    found = ks.describe(x)
    counts, edges = ks.histogram(x, found.finite_count, (found.min, found.max), tensor([0, 1]))
    assert (counts.tolist(), edges[-1]) == ([1] * 6, 5)
    assert ks.quantile(x, tensor([0.0, 1.0]), tensor(1)).tolist() == [[0, 3], [2, 5]]
    with pytest.raises(InvalidRequest, match="atol: expected a number"):
        ks.compare(x, x, atol=tensor(True))


def test_a_query_gives_a_list_one_item_at_a_time(cpu_url):
    def outputs(operation, **query):
        x = {"x": {"dtype": "float32", "data": [1, 2, 3]}}
        return httpx.post(f"{cpu_url}/v1/{operation}", params=query, json=x).json()["outputs"]

    assert outputs("quantile", q=[1, 0, 0.5])["y"]["data"] == [3, 1, 2]
    assert outputs("quantile", q=0.5)["y"]["shape"] == []
    assert outputs("histogram", bins=2, range=[0, 4])["edges"]["data"] == [0, 2, 4]


def test_a_profile_makes_the_scales_within_quantize_too(ks):
    def fields(scale):
        return {"quantize": {"out_dtype": "int8", "scale": scale}}

    profile = ProfileRequest(operation="rmsnorm", shape=(4, 8), fields=fields(True))
    assert profile.generated == tuple(profile.request().operands()) == ("x", "gamma", "scale")
    with pytest.raises(InvalidRequest, match="the node makes scale"):
        ks.profile("rmsnorm", shape=(4, 8), **fields(0.5))
