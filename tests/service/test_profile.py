"""Instances and profiles over HTTP."""

import json
import time
from contextlib import closing

import pytest

from kernelserve import InvalidRequest
from kernelserve_api.requests import ProfileRequest
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.planners.gpu import schedules
from kernelserve_kernels.profiler import Profiler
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


def profile(server, *instances):
    return post(f"{server.url}/v1/profile", json=PROBLEM | {"instances": instances})


def tried(reply):
    return sorted(result["instance"] for result in reply.json()["results"])


@pytest.mark.parametrize(
    "instances",
    [["cpu_rows*"], ["cpu_row?", "*_[q-s]ows_[!x]plit"], ["cpu_rows", "*rows*", "cpu_rows*"]],
)
def test_patterns_run_each_match_once(server, instances):
    assert tried(profile(server, *instances)) == ["cpu_rows", "cpu_rows_split"]


@pytest.mark.parametrize("pattern", ["rows*", "CPU_*", "cpu_[", "[z-a]", "*?" * 30 + "!"])
def test_a_pattern_that_matches_nothing_shows_some_names(server, pattern):
    reply = profile(server, "cpu_rows*", pattern)
    error = assert_error(reply, 422, "invalid_request", pattern[:8], "cpu_rows")
    assert error["field"] == "instances"


@pytest.fixture
def gpu_engine(cache_dir):
    with closing(Engine.open("sim:64", cache_dir)) as engine:
        yield engine


def planned(engine, instances):
    request = ProfileRequest(**PROBLEM | {"shape": [4, 5000], "instances": instances})
    return Profiler(engine, request).total


def test_patterns_match_candidates_and_listed_instances(gpu_engine):
    listed = [instance.name for instance in gpu_engine.instances("reduce")]
    everything = planned(gpu_engine, ["*"])
    assert everything == planned(gpu_engine, ["*", *listed])
    assert everything > max(len(listed), planned(gpu_engine, None))


def test_a_pattern_leaves_out_what_an_exact_name_is_refused_for(gpu_engine, monkeypatch):
    suitable, for_short_slices = planned(gpu_engine, ["*"]), schedules.SlabSchedule(4)
    listed = (*schedules.LISTED_SCHEDULES, for_short_slices)
    monkeypatch.setattr(schedules, "LISTED_SCHEDULES", listed)
    assert planned(gpu_engine, ["*"]) == suitable
    with pytest.raises(InvalidRequest, match="only short slices"):
        planned(gpu_engine, ["*", for_short_slices.name])
    with pytest.raises(InvalidRequest, match="matches no instance that suits"):
        planned(gpu_engine, ["*staged*"])


def test_many_patterns_that_invite_backtracking_are_quick(server):
    patterns = [f"{'*?' * 8}{'*' * 30}[!{number}]" for number in range(1023)]
    start = time.monotonic()
    assert_error(profile(server, *patterns, "*?" * 8 + "!"), 422, "invalid_request", "?!")
    assert time.monotonic() - start < 20


def test_a_kernel_that_hangs_while_the_data_is_made_is_noticed(start_server, tmp_path):
    held = Held(tmp_path)
    server = start_server(prefix=held.prefix, kernel_timeout_s=10)
    with held.device.held() as is_waiting, Wire(server, whole("/v1/profile", PROBLEM)):
        eventually(is_waiting)
        held.clock.advance(11)
        eventually(lambda: "hung" in server.log)
        held.clock.advance(2)
        assert server.wait(60) == 70
