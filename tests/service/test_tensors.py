"""Resident tensors, `keep`, batches and replicas, as HTTP shows them."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tests.held import Held
from tests.servers import Server
from tests.service.support import (
    JSON,
    KIB,
    NPY,
    SAFETENSORS,
    assert_error,
    broadcast,
    data,
    eventually,
    from_npy,
    get,
    metric,
    npy,
    post,
    request,
)

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    return Held(tmp_path_factory.mktemp("held"))


@pytest.fixture(scope="module")
def small(cache_dir, held):
    flags = {"max_resident_bytes": "64KiB", "tensor_ttl_s": 10, "replica": "gpu-3"}
    with Server(device="cpu", cache_dir=cache_dir, prefix=held.prefix, **flags) as server:
        yield server


def put(server, array=X):
    reply = post(f"{server.url}/v1/tensors", content=npy(array))
    assert reply.status_code == 200, reply.text
    return reply.json()


def url_of(server, tensor):
    return f"{server.url}/v1/tensors/{tensor['id']}"


def test_put_use_fetch_and_free(server):
    tensor = put(server)
    url = url_of(server, tensor)
    assert tensor == {"id": tensor["id"], "dtype": "float32", "shape": [2, 3]}
    assert data(post(f"{server.url}/v1/reduce", json={"x": tensor, "op": "sum"})) == [15]
    assert get(url).json() == {"dtype": "float32", "shape": [2, 3], "data": [0, 1, 2, 3, 4, 5]}
    assert "base64" in get(url, params={"encoding": "base64"}).json()
    fetched = get(url, headers={"accept": SAFETENSORS}).content
    assert np.array_equal(safetensors.numpy.load(fetched)["x"], X)
    assert request("DELETE", url).status_code == 204
    for reply in (get(url), get(f"{url}/summary"), request("DELETE", url)):
        assert_error(reply, 404, "not_found", "freed")


def test_fetch_and_summary_take_a_view(server):
    url = url_of(server, put(server))
    view = {"view": json.dumps([{"permute": [1, 0]}, {"slice": [{"start": 1}]}])}
    assert np.array_equal(from_npy(get(url, params=view, headers={"accept": NPY}).content), X.T[1:])
    summary = get(f"{url}/summary", params=view).json()
    assert [summary[key] for key in ("min", "max", "mean", "nan_count")] == [1, 5, 3, 0]
    for bad in ("[", '[{"permute": [0]}]'):
        assert get(url, params={"view": bad}).json()["field"] == "view"


def test_a_stored_tensor_does_not_share_its_request_s_buffer(server):
    first = put(server, x := np.arange(300_000.0))
    put(server, -x)
    assert np.array_equal(from_npy(get(url_of(server, first), headers={"accept": NPY}).content), x)


def test_keep_some_outputs(server):
    fields = {"x": X.tolist(), "op": "max", "axes": 1, "indices": 1, "keep": ["y"]}
    reply = post(f"{server.url}/v1/reduce", json=fields)
    kept = reply.json()["outputs"]["y"]
    assert kept.keys() == {"id", "dtype", "shape"}
    assert data(reply, "indices") == [2, 2]
    assert get(url_of(server, kept)).json()["data"] == [2, 5]


def test_kept_outputs_in_binary_formats(server):
    url = f"{server.url}/v1/reduce?op=sum&keep=true"
    assert post(url, content=npy(X)).headers["content-type"] == JSON
    content = post(url, content=safetensors.numpy.save({"x": X})).content
    kept = json.loads(json.loads(content[8:])["__metadata__"]["outputs"])["y"]
    assert get(url_of(server, kept)).json()["data"] == [15]


STEPS = [
    {"name": "n", "operation": "map", "x": {"ref": "a"}, "steps": ["neg"]},
    {"name": "m", "operation": "reduce", "x": {"ref": "n.y"}, "op": "min", "axes": 0},
]


def test_a_batch_returns_and_keeps_what_it_is_asked_to(server):
    batch = {"inputs": {"a": put(server)}, "steps": STEPS, "outputs": ["m.y"], "keep": ["n.y"]}
    reply = post(f"{server.url}/v1/batch", json=batch)
    assert data(reply, "m.y") == [-3, -4, -5]
    assert reply.json()["runs"].keys() == {"n", "m"}
    assert get(url_of(server, reply.json()["outputs"]["n.y"])).json()["data"][-1] == -5


def test_a_long_batch_in_safetensors(server):
    steps = [{"operation": "map", "x": {"ref": "a"}, "steps": ["neg"]}]
    steps += [steps[0] | {"x": {"ref": f"{at}.y"}} for at in range(100)]
    body = safetensors.numpy.save({"a": X}, {"request": json.dumps({"steps": steps})})
    outputs = safetensors.numpy.load(post(f"{server.url}/v1/batch", content=body).content)
    assert outputs.keys() == {"100.y"}
    assert np.array_equal(outputs["100.y"], -X)


def test_a_bad_step_is_named_and_nothing_runs(server):
    before = metric(server, "runs_total"), metric(server, "resident_tensors")
    steps = [STEPS[0], STEPS[1] | {"x": {"id": "lost"}}]
    batch = {"inputs": {"a": [1]}, "steps": steps, "keep": ["n.y"]}
    error = assert_error(post(f"{server.url}/v1/batch", json=batch), 404, "not_found")
    assert (error["step"], error["field"]) == ("m", "x")
    assert (metric(server, "runs_total"), metric(server, "resident_tensors")) == before


def test_a_full_store_evicts_nothing_and_unused_tensors_expire(small, held):
    kept = {"x": broadcast(1 << 33), "steps": ["abs"], "keep": True}
    tensor = put(small, np.ones(48 * KIB, np.uint8))
    for reply in (
        post(f"{small.url}/v1/tensors", content=npy(np.ones(17 * KIB, np.uint8))),
        post(f"{small.url}/v1/map", json=kept),
    ):
        assert_error(reply, 507, "out_of_memory", "--max-resident-bytes")
    assert get(url_of(small, tensor)).status_code == 200
    held.clock.advance(11)
    eventually(lambda: metric(small, "resident_bytes") == 0)
    assert_error(get(url_of(small, tensor)), 404, "not_found", "expired")


def test_the_metrics_follow_the_memory_in_use(small):
    """The device's thread may let go of a job's memory only after the reply has gone."""

    def in_use(nbytes):
        eventually(lambda: metric(small, "device_memory_used_bytes") == nbytes)

    in_use(0)
    tensor = post(f"{small.url}/v1/tensors", json={"x": broadcast(8 * KIB)}).json()
    in_use(32 * KIB)
    assert request("DELETE", url_of(small, tensor)).status_code == 204
    in_use(0)


def test_another_process_s_id_says_so(server, small):
    assert_error(get(url_of(small, put(server))), 404, "not_found", "restart")


def test_the_wrong_replica_answers_421(server, small):
    reply = post(f"{server.url}/v1/tensors", json={"x": [1]})
    assert reply.headers["kernelserve-replica"].endswith(f"-{server.port}")
    header = {"kernelserve-replica": reply.headers["kernelserve-replica"]}
    assert get(url_of(server, reply.json()), headers=header).status_code == 200
    assert_error(get(url_of(small, reply.json()), headers=header), 421, "wrong_replica", "gpu-3")


def test_an_npy_request_that_keeps_some_outputs_gets_json(server):
    reply = post(f"{server.url}/v1/reduce?op=max&axes=1&indices=1&keep=y", content=npy(X))
    assert data(reply, "indices") == [2, 2]
    kept = reply.json()["outputs"]["y"]["id"]
    assert request("DELETE", f"{server.url}/v1/tensors/{kept}").status_code == 204


def test_the_census_groups_by_type_and_shape_and_names_no_id(start_server):
    with start_server().client() as ks:
        assert ks.tensors() == {"count": 0, "bytes": 0, "tensors": []}
        for x in (np.ones(3, "int8"), np.ones((2, 3)), np.zeros((2, 3)), np.ones((3, 2))):
            last = ks.put(x)
        last.free()
        assert ks.tensors() == {
            "count": 3,
            "bytes": 99,
            "tensors": [
                {"dtype": "float64", "shape": [2, 3], "count": 2, "bytes": 96},
                {"dtype": "int8", "shape": [3], "count": 1, "bytes": 3},
            ],
        }
