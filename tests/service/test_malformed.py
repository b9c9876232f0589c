"""Valid requests with one part swapped for a hostile value. A mistake is never a 500."""

import copy
import json

import pytest

from kernelserve_api.requests import BatchRequest, ProfileRequest, PutRequest
from kernelserve_api.requests.profile import ExplainRequest
from tests.service.support import SUM, Wire, head, post, strict_json, whole

HOSTILE = [None, True, -1, 2**64, 10**300, 1.5, float("nan"), "", "\ud800", [], [[]], {}, {"": 0}]
INFERENCE = {
    "id": "a",
    "inputs": [{"name": "x", "shape": [2], "datatype": "FP64", "data": [1, 2], "parameters": {}}],
    "outputs": [{"name": "y", "parameters": {"binary_data": False}}],
    "parameters": {"op": "sum", "axes": "0", "binary_data_output": False},
}
SIZED = {"name": "x", "shape": [0], "datatype": "FP64", "parameters": {"binary_data_size": 0}}


def variations(value):
    """The value with each of its parts, and each of its keys, replaced in turn."""
    yield from HOSTILE
    if isinstance(value, dict):
        yield from (value | {key: 0} for key in ("", "\ud800", "self"))
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 2)):
            for variation in variations(value[key]):
                changed = copy.copy(value)
                changed[key] = variation
                yield changed


def assert_answered(reply, sent):
    assert reply.status_code < 500, (sent, reply.text)
    if reply.headers["content-type"] == "application/json":
        assert ("code" in strict_json(reply.content)) == (reply.status_code != 200)


@pytest.mark.parametrize(
    ("path", "valid"),
    [
        ("/v1/reduce", SUM | {"axes": [0], "keep": [], "instance": None, "encoding": "data"}),
        ("/v1/reduce", SUM | {"x": {"id": "a", "shape": [1]}}),
        ("/v1/tensors", PutRequest.example),
        ("/v1/batch", BatchRequest.example),
        ("/v1/profile", ProfileRequest.example | {"instances": ["none"]}),
        ("/v1/explain", ExplainRequest.example | {"fields": {"log": False}, "arch": "x"}),
        ("/v2/models/reduce/infer", INFERENCE),
        ("/v2/models/layernorm/infer", {"inputs": [SIZED]}),
    ],
)
def test_bodies(server, path, valid):
    with Wire(server) as wire:
        for body in variations(valid):
            wire.send(whole(path, body))
            assert_answered(wire.reply(), body)


TEXTS = [
    "",
    "%00",
    "%ff",
    "%ed%a0%80",
    "-1",
    "1e999",
    "9" * 5000,
    "[",
    "{}",
    '["\\ud800"]',
    "%C2%B2",
]


def test_paths_and_queries(server):
    tensor = "/v1/tensors/" + post(f"{server.url}/v1/tensors", json={"x": [1]}).json()["id"]
    gets = ["/", "/v1/tensors/", "/v2/models/", "/v2/models/map/versions/", "/v1/instances?"]
    gets += ["/v1/instances?operation=", f"{tensor}?encoding=", f"{tensor}?view="]
    with Wire(server) as wire:
        for text in TEXTS:
            for start in gets:
                wire.send(f"GET {start}{text} HTTP/1.1\r\n\r\n".encode())
                assert_answered(wire.reply(), start + text)
            for field in ("", "axes=", "keep=", "instance=", "alpha=", "prior="):
                wire.send(whole(f"/v1/reduce?{field}{text}", SUM))
                assert_answered(wire.reply(), field + text)


@pytest.mark.parametrize(
    "name",
    [
        "accept",
        "content_type",
        "content_encoding",
        "content_length",
        "transfer_encoding",
        "kernelserve_replica",
        "x_request_id",
        "inference_header_content_length",
    ],
)
def test_headers(server, name):
    for path, body in (("/v1/reduce", SUM), ("/v2/models/reduce/infer", INFERENCE)):
        content = json.dumps(body).encode()
        for text in ("é²", "-1", "9" * 5000, ";q=nan,,*/*;q=inf"):
            with Wire(server, head(path, len(content), **{name: text}) + content) as wire:
                assert_answered(wire.reply(), text)


def test_a_length_with_thousands_of_leading_zeros(server):
    content = json.dumps(SUM).encode()
    with Wire(server, head("/v1/reduce", f"{len(content):05000}") + content) as wire:
        assert wire.reply().status_code == 200
