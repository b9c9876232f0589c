"""Metrics, logs and Server-Timing."""

import json
import re
import subprocess
import sys

from tests.servers import clean_environment
from tests.service.support import SUM, Wire, assert_serves, eventually, get, metric, post


def test_server_timing_has_the_phases_and_their_total(server):
    reply = post(f"{server.url}/v1/reduce", json=SUM)
    spent = dict(re.findall(r"(\w+);dur=([\d.]+)", reply.headers["server-timing"]))
    spent = {phase: float(ms) for phase, ms in spent.items()}
    total = spent.pop("total")
    assert spent.keys() >= {"receive", "decode", "queue", "transfer", "kernel", "encode"}
    assert abs(spent["kernel"] - reply.json()["run"]["kernel_ms"]) <= 0.001
    assert 0 < sum(spent.values()) <= total + 0.01


def test_metrics_count_requests_phases_and_cache_hits(server):
    assert_serves(server)
    series = [
        ("requests_total", {"route": "/v1/reduce", "status": "200"}),
        ("request_seconds_count", {"route": "/v1/reduce"}),
        ("runs_total", {"cache": "memory"}),
        *(("phase_seconds_count", {"phase": phase}) for phase in ("queue", "transfer", "kernel")),
    ]
    before = [metric(server, name, **labels) for name, labels in series]
    assert_serves(server)
    assert [metric(server, name, **labels) - 1 for name, labels in series] == before
    assert metric(server, "phase_seconds_sum", phase="compile") > 0


def test_no_caller_s_text_becomes_a_label(server):
    for path in ("/marker", "/v1/tensors/marker", "/v2/models/marker", "/v1/instances?marker=1"):
        get(server.url + path)
    text = get(f"{server.url}/metrics").text
    assert "marker" not in text
    assert 'route="/v1/tensors/{id}"' in text


def test_a_wrong_method_counts_against_no_route(server):
    before = metric(server, "requests_total", route="other", status="405")
    assert get(f"{server.url}/v1/reduce").status_code == 405
    assert metric(server, "requests_total", route="other", status="405") == before + 1


def logged(server, request_id):
    eventually(lambda: request_id in server.log)
    (line,) = (line for line in server.log.splitlines() if request_id in line)
    return json.loads(line)


def test_each_request_has_a_log_line_with_its_id(server):
    reply = get(f"{server.url}/v1/tensors/private-id", headers={"x-request-id": "trace-17"})
    assert reply.headers["x-request-id"] == "trace-17"
    entry = logged(server, "trace-17")
    assert (entry["route"], entry["status"], entry["code"]) == (
        "/v1/tensors/{id}",
        404,
        "not_found",
    )
    assert "private-id" not in server.log

    reply = post(f"{server.url}/v1/reduce", json=SUM, headers={"x-request-id": 'odd "id"'})
    assert re.fullmatch("[0-9a-f]{16}", made := reply.headers["x-request-id"])
    assert logged(server, made)["status"] == 200


def test_a_log_that_nobody_reads_stalls_nothing(cache_dir):
    command = [sys.executable, "-m", "kernelserve_service", "serve"]
    settings = {
        "KERNELSERVE_PORT": 0,
        "KERNELSERVE_DEVICE": "cpu",
        "KERNELSERVE_CACHE_DIR": cache_dir,
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=clean_environment(settings), **pipes) as process:
        try:
            process.port = int(process.stdout.readline().rpartition(b":")[2])
            with Wire(process) as wire:
                for _ in range(1000):  # a pipe holds about 300 lines
                    wire.send(b"GET /v2 HTTP/1.1\r\n\r\n")
                    assert wire.reply().status_code == 200
            process.terminate()
            assert process.wait(20) == 0
        finally:
            process.kill()
