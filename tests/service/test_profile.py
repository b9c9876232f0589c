"""Instances and profiles over HTTP."""

import json

from tests.held import Held
from tests.service.support import (
    Wire,
    assert_error,
    assert_serves,
    eventually,
    get,
    post,
    stream,
    strict_json,
    whole,
)

STREAM = {"accept": "application/x-ndjson"}
PROBLEM = {"operation": "reduce", "shape": [64, 64], "fields": {"op": "sum", "axes": 1}}


def two_instances(server):
    listed = get(f"{server.url}/v1/instances?operation=reduce").json()["instances"]
    assert {instance["operation"] for instance in listed} == {"reduce"}
    return [instance["name"] for instance in listed[:2]]


def test_instances_of_an_unknown_operation(server):
    reply = get(f"{server.url}/v1/instances?operation=conv")
    assert assert_error(reply, 422, "invalid_request", "conv")["field"] == "operation"


def test_a_stream_has_each_result_and_then_the_report(server):
    problem = PROBLEM | {"instances": two_instances(server)}
    with stream("POST", f"{server.url}/v1/profile", json=problem, headers=STREAM) as reply:
        assert reply.headers["content-type"] == STREAM["accept"]
        lines = []
        for line in reply.iter_lines():
            lines.append(strict_json(line))
            assert_serves(server)
    *progress, report = lines
    assert [(line["done"], line["total"]) for line in progress] == [(1, 2), (2, 2)]
    assert report["complete"]
    assert [result["ok"] for result in report["results"]] == [True, True]
    assert [r["kernel_ms"] for r in report["results"]] == sorted(p["kernel_ms"] for p in progress)


def test_a_mistake_has_its_status_even_when_a_stream_is_asked_for(server):
    body = json.dumps(PROBLEM | {"instances": ["no-such"]})
    reply = post(f"{server.url}/v1/profile", content=body, headers=STREAM)
    assert_error(reply, 422, "invalid_request", "no-such")


def test_a_kernel_that_hangs_while_the_data_is_made_is_noticed(start_server, tmp_path):
    held = Held(tmp_path)
    server = start_server(prefix=held.prefix, kernel_timeout_s=10)
    with held.device.held() as is_waiting, Wire(server, whole("/v1/profile", PROBLEM)):
        eventually(is_waiting)
        held.clock.advance(11)
        eventually(lambda: "hung" in server.log)
        held.clock.advance(2)
        assert server.wait(60) == 70
