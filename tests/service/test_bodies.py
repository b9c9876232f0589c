"""Formats, negotiation, errors, and each way in which a body can arrive."""

import base64
import gzip
import json
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from tests.service.support import (
    JSON,
    MIB,
    NPY,
    SAFETENSORS,
    SUM,
    Wire,
    assert_error,
    data,
    from_npy,
    get,
    head,
    npy,
    post,
    request,
    whole,
)

X = np.array([[1, 5, 2], [7, 0, 7]], np.float32)
BODIES = {
    JSON: json.dumps({"x": {"dtype": "float32", "data": X.tolist()}}).encode(),
    NPY: npy(X),
    SAFETENSORS: safetensors.numpy.save({"x": X}),
}
READERS = {
    JSON: lambda reply: data(reply),
    NPY: lambda reply: from_npy(reply.content).tolist(),
    SAFETENSORS: lambda reply: safetensors.numpy.load(reply.content)["y"].tolist(),
}


@pytest.fixture
def reduce(cpu_url):
    return lambda query="", **options: post(f"{cpu_url}/v1/reduce?{query}", **options)


def test_the_reply_has_outputs_and_a_run(reduce):
    reply = reduce(json={"x": X.tolist(), "op": "MAX", "axes": [1], "indices": "FLATTENED_INDICES"})
    body = reply.json()
    assert body["outputs"] == {
        "y": {"dtype": "float64", "shape": [2], "data": [5.0, 7.0]},
        "indices": {"dtype": "int32", "shape": [2], "data": [1, 0]},
    }
    assert body["run"].keys() == {"device", "instance", "cache", "kernel_ms"}
    assert json.loads(reply.headers["kernelserve-run"]) == body["run"]


@pytest.mark.parametrize("sent", BODIES)
@pytest.mark.parametrize("wanted", [*BODIES, "*/*", "text/html"])
def test_the_reply_has_the_request_s_format_unless_accept_names_another(reduce, sent, wanted):
    headers = {"content-type": sent, "accept": wanted}
    reply = reduce("op=max&axes=1", content=BODIES[sent], headers=headers)
    expected = wanted if wanted in BODIES else sent
    assert reply.headers["content-type"] == expected
    assert READERS[expected](reply) == [5, 7]


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        (f"{NPY};q=0.5, {SAFETENSORS}", SAFETENSORS),
        (f"text/plain, {NPY.upper()} ; q=0.2, */*;q=0.1", NPY),
        (f"{NPY};q=0", JSON),
        (f"{NPY};q=much", NPY),
    ],
)
def test_accept_is_weighed(reduce, accept, expected):
    assert reduce(json=SUM, headers={"accept": accept}).headers["content-type"] == expected


@pytest.mark.parametrize("sent", BODIES)
@pytest.mark.parametrize(
    "label", [None, "application/octet-stream", "application/x-www-form-urlencoded"]
)
def test_an_unlabelled_body_is_recognised(reduce, sent, label):
    headers = {"content-type": label} if label else {}
    assert READERS[sent](reduce("op=max&axes=1", content=BODIES[sent], headers=headers)) == [5, 7]


@pytest.mark.parametrize("label", [JSON, f"{JSON}; charset=utf-8", "application/octet-stream"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_as_editors_save_it(reduce, label, encoding):
    text = "\r\n" + json.dumps(SUM, indent="\t").replace("\n", "\r\n") + "\r\n"
    assert data(reduce(content=text.encode(encoding), headers={"content-type": label})) == [6]


def test_what_npy_cannot_hold_comes_as_safetensors(reduce):
    reply = reduce("op=max&axes=1&indices=1", content=npy(X))
    assert reply.headers["content-type"] == SAFETENSORS
    assert safetensors.numpy.load(reply.content)["indices"].tolist() == [1, 0]
    reply = reduce("op=max&out_dtype=bfloat16", content=npy(X))
    assert reply.headers["content-type"] == SAFETENSORS
    assert np.frombuffer(reply.content[-2:], ml_dtypes.bfloat16) == 7


def test_npy_in_either_byte_order_and_memory_order(reduce):
    assert from_npy(reduce("op=add", content=npy(np.arange(1000, dtype=">f4"))).content) == 499500
    reply = reduce("op=max&axes=-1&keepdims=true", content=npy(np.asfortranarray(X)))
    assert from_npy(reply.content).tolist() == [[5], [7]]


def test_safetensors_fields_and_run_are_in_the_metadata(reduce):
    fields = json.dumps({"op": "min", "axes": [0]})
    content = reduce(content=safetensors.numpy.save({"x": X}, {"request": fields})).content
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    assert json.loads(header["__metadata__"]["run"])["device"] == "cpu"
    assert safetensors.numpy.load(content)["y"].tolist() == [1, 0, 2]


def test_base64_outputs(reduce):
    y = reduce(json=SUM | {"encoding": "base64"}).json()["outputs"]["y"]
    assert np.frombuffer(base64.b64decode(y["base64"]), "<f8") == 6


def test_non_finite_results_stay_distinct(reduce):
    body = '{"x": [NaN, Infinity, "-Infinity"], "op": "sum", "axes": []}'
    assert data(reduce(content=body)) == ["NaN", "Infinity", "-Infinity"]


def test_a_long_json_reply(reduce):
    x = np.arange(100_000.0)
    assert data(reduce("op=sum&axes=[]", content=npy(x), headers={"accept": JSON})) == x.tolist()


@pytest.mark.parametrize("padding", [0, 100_000, 2 * MIB], ids=["loop", "thread", "process"])
def test_an_error_keeps_its_field_and_step_wherever_json_is_parsed(cpu_url, padding):
    body = '{"steps": [{"name": "s", "operation": "reduce", "x": [Infinity], "op": NaN}]}'
    reply = post(f"{cpu_url}/v1/batch", content=body + " " * padding)
    error = assert_error(reply, 422, "invalid_request")
    assert (error["step"], error["field"]) == ("s", "op")


@pytest.mark.parametrize(
    ("query", "body", "field"),
    [
        ("", SUM | {"axis": 0}, "axis"),
        ("", SUM | {"axes": [3]}, "axes"),
        ("", {"op": "sum"}, "x"),
        ("", {"x": {"ref": "a"}, "op": "sum"}, "x"),
        ("", SUM | {"\ud800": 0}, "\\ud800"),
        ("axis=0", SUM, "axis"),
        ("keepdims=perhaps", SUM, "keepdims"),
        ("op=max", SUM, "op"),
        ("alpha=1&alpha=2", SUM, "alpha"),
    ],
)
def test_a_mistake_names_its_field(reduce, query, body, field):
    error = assert_error(reduce(query, content=json.dumps(body)), 422, "invalid_request")
    assert error["field"] == field


@pytest.mark.parametrize(
    ("content", "headers", "status", "code"),
    [
        (b"", {"content-type": JSON}, 400, "unreadable_body"),
        (b'{"x": [1', {}, 400, "unreadable_body"),
        (npy(X)[:-1], {}, 400, "unreadable_body"),
        (BODIES[SAFETENSORS][:-1], {}, 400, "unreadable_body"),
        (npy(X), {"content-type": JSON}, 400, "unreadable_body"),
        (b"\xff" * 32, {"content-type": SAFETENSORS}, 400, "unreadable_body"),
        (b"not gzip", {"content-encoding": "gzip"}, 400, "unreadable_body"),
        (gzip.compress(npy(X))[:-6], {"content-encoding": "gzip"}, 400, "unreadable_body"),
        (b"\x89PNG\r\n\x1a\n", {}, 415, "unsupported_format"),
        (b"1,2", {"content-type": "text/csv"}, 415, "unsupported_format"),
        (npy(X), {"content-encoding": "br"}, 415, "unsupported_format"),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_bodies_that_cannot_be_read(reduce, content, headers, status, code):
    assert_error(reduce("op=sum", content=content, headers=headers), status, code)


def test_unknown_routes_and_methods_have_the_error_shape(server):
    assert_error(get(f"{server.url}/v1/conv"), 404, "not_found", "/v1/conv")
    assert_error(get(f"{server.url}/v1/reduce"), 405, "invalid_request", "POST")
    reply = request("PUT", f"{server.url}/v1/tensors/0")
    assert_error(reply, 405, "invalid_request")
    assert set(reply.headers["allow"].split(", ")) == {"GET", "HEAD", "DELETE"}
    with Wire(server, b"this is not HTTP\r\n\r\n") as wire:
        assert_error(wire.reply(), 400, "unreadable_body")


def bare_deflate(body):
    return zlib.compress(body, 1, wbits=-15)


def gzip_in_two_members(body):
    return gzip.compress(body[:5], 1) + gzip.compress(body[5:], 1)


@pytest.mark.parametrize(
    ("name", "compress"),
    [("gzip", gzip_in_two_members), ("deflate", zlib.compress), ("deflate", bare_deflate)],
)
def test_compressed_requests(reduce, name, compress):
    headers = {"content-encoding": name}
    assert data(reduce(content=compress(json.dumps(SUM).encode()), headers=headers)) == [6]
    x = np.random.default_rng(0).random(100_000)
    reply = reduce("op=max&axes=[]", content=compress(npy(x)), headers=headers)
    assert np.array_equal(from_npy(reply.content), x)


ECHO = "/v1/map?steps=abs"


def positive(seed, count):
    return np.random.default_rng(seed).random(count, np.float32)


def test_chunked_bodies(cpu_url):
    body = npy(x := positive(0, MIB))
    reply = post(cpu_url + ECHO, content=iter([body[:3], body[3:1000], body[1000:]]))
    assert np.array_equal(from_npy(reply.content), x)


def test_expect_100_continue(server):
    body = npy(x := positive(1, MIB))
    with Wire(server, head(ECHO, len(body), expect="100-continue")) as wire:
        assert wire.reply().status_code == 100
        wire.send(body)
        assert np.array_equal(from_npy(wire.reply().content), x)


def test_an_offer_to_upgrade_is_ignored(server):
    """`curl --http2` and Java's client make one."""
    with Wire(server, whole("/v1/reduce", SUM, connection="Upgrade", upgrade="h2c") * 2) as wire:
        assert data(wire.reply()) == data(wire.reply()) == [6]


@pytest.mark.parametrize("seed", range(4))
def test_pipelined_requests_of_any_size_cut_anywhere(server, seed):
    rng = random.Random(seed)
    arrays = [positive(at, int(2 ** rng.uniform(0, 20))) for at in range(12)]
    refused = whole("/v1/nowhere", b" " * 5000)
    sent = memoryview(b"".join(whole(ECHO, npy(x)) + refused for x in arrays))

    def send_in_pieces():
        at = 0
        while at < len(sent):
            wire.send(sent[at : (at := at + int(2 ** rng.uniform(0, 20)))])

    with Wire(server) as wire, ThreadPoolExecutor(1) as sender:
        sender.submit(send_in_pieces)
        for x in arrays:
            assert np.array_equal(from_npy(wire.reply().content), x)
            assert wire.reply().status_code == 404


def test_a_reply_that_is_read_late_keeps_its_bytes(server):
    first, others = positive(0, 4 * MIB), positive(1, 4 * MIB)
    with Wire(server, whole(ECHO, npy(first))) as slow:
        slow.file.peek(1)
        for _ in range(3):
            assert np.array_equal(
                from_npy(post(server.url + ECHO, content=npy(others)).content), others
            )
        assert np.array_equal(from_npy(slow.reply().content), first)


def test_a_connection_serves_again_after_a_small_body_that_was_refused_halfway(server):
    with Wire(server, head("/v1/nowhere", 3) + b"1") as wire:
        assert wire.reply().status_code == 404
        wire.send(b"2")
        get(f"{server.url}/healthz")  # by now that byte has been read, alone
        wire.send(b"3" + whole("/v1/reduce", SUM))
        assert data(wire.reply()) == [6]
