"""Admission, callers that leave, and what is answered while something slow goes on."""

import json
import os
import shlex
import signal
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from kernelserve_kernels.jit.compilers.host import find_toolchain
from tests.held import Held, Hold
from tests.servers import Server
from tests.service.support import (
    JSON,
    MIB,
    SAFETENSORS,
    SUM,
    Wire,
    assert_error,
    assert_serves,
    broadcast,
    children,
    data,
    eventually,
    get,
    head,
    in_progress,
    is_running,
    metric,
    npy,
    post,
    whole,
)

QUEUE = 8
LONG_JOB = {"op": "max", "pre": ["sin", "exp"]}
LARGE_JSON = b'{"op": "sum", "x": [' + b"1," * MIB + b"1]}"


class HeldCompiler(Hold):
    """The real compiler, behind a script that waits at the hold."""

    def __init__(self, folder):
        super().__init__(folder)
        self.path = folder / "c++"
        self.path.write_text(
            f"#!/bin/sh\nwhile [ -e {self.closed} ]; do : > {self.waiting}; sleep 0.02; done\n"
            f'exec {shlex.join(find_toolchain().command)} "$@"\n'
        )
        self.path.chmod(0o700)


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    return HeldCompiler(tmp_path_factory.mktemp("compiler"))


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    return Held(tmp_path_factory.mktemp("held"))


@pytest.fixture(scope="module")
def running(tmp_path_factory, compiler, held):
    with Server(
        prefix=held.prefix,
        device="cpu",
        cache_dir=tmp_path_factory.mktemp("cache"),
        env={"CXX": compiler.path},
        max_queue=QUEUE,
        max_inflight_bytes="256MiB",
    ) as server:
        assert_serves(server)
        yield server


def assert_responsive(server):
    for path in ("/healthz", "/readyz", "/v1/device", "/v1/cache"):
        assert get(server.url + path).status_code == 200
    assert_serves(server)


def test_small_requests_pass_a_compile(node, compiler):
    with compiler.held() as is_waiting:
        wire = Wire(node, whole("/v1/map", {"x": [-2], "steps": ["neg"]}))
        eventually(is_waiting)
        assert_responsive(node)
    with wire:
        reply = wire.reply()
    assert data(reply) == [2]
    assert reply.json()["run"]["cache"] == "compiled"


def test_small_requests_pass_a_large_upload(node):
    body = npy(np.ones(4 * MIB))
    with Wire(node, head("/v1/reduce?op=sum", len(body), accept=JSON) + body[: 16 * MIB]) as wire:
        assert_responsive(node)
        wire.send(body[16 * MIB :])
        assert data(wire.reply()) == [4 * MIB]


@contextmanager
def parsers_stopped(server):
    assert data(post(f"{server.url}/v1/reduce", content=LARGE_JSON)) == [MIB + 1]  # starts one
    parsers = children(server.process.pid, b"node.parsers")
    assert parsers, "this parse took the event loop's GIL"
    with ExitStack() as stack:
        for parser in parsers:
            os.kill(parser, signal.SIGSTOP)
            stack.callback(os.kill, parser, signal.SIGCONT)
        in_progress(server, 0)
        yield


def test_small_requests_pass_a_large_json_parse(node):
    with parsers_stopped(node):
        wire = Wire(node, whole("/v1/reduce", LARGE_JSON))
        eventually(lambda: metric(node, "inflight_bytes") > len(LARGE_JSON))
        assert_responsive(node)
        assert metric(node, "requests_in_progress") == 1
    with wire:
        assert data(wire.reply()) == [MIB + 1]


@contextmanager
def waiting_for_the_device(node, held, jobs):
    with ExitStack() as stack:
        with held.device.held() as is_waiting:
            wires = [stack.enter_context(Wire(node, jobs[0]))]
            eventually(is_waiting)
            wires += [stack.enter_context(Wire(node, job)) for job in jobs[1:]]
            in_progress(node, len(jobs))
            yield lambda job: wires.append(stack.enter_context(Wire(node, job)))
        assert {wire.reply().status_code for wire in wires} == {200}


def upload(nbytes):
    return whole("/v1/reduce?op=sum", npy(np.ones(nbytes // 8)))


def test_a_full_queue_answers_busy(node, held):
    small = whole("/v1/reduce", SUM)
    with waiting_for_the_device(node, held, [upload(9 * MIB)] + [small] * (QUEUE - 1)):
        reply = post(f"{node.url}/v1/reduce", json=SUM)
        assert_error(reply, 503, "busy", "--max-queue")
        assert int(reply.headers["retry-after"]) > 0
        assert get(f"{node.url}/readyz").status_code == 200


@pytest.mark.parametrize(
    ("count", "nbytes", "flag"),
    [(QUEUE, 9 * MIB, "--max-queue"), (2, 127 * MIB, "--max-inflight-bytes")],
)
def test_a_node_full_of_large_jobs_is_busy_only_to_large_ones(node, held, count, nbytes, flag):
    output = {"x": broadcast(16 * MIB), "steps": ["abs"], "encoding": "base64"}
    with waiting_for_the_device(node, held, [upload(nbytes)] * count) as add:
        with Wire(node, head("/v1/tensors", 8 * MIB, expect="100-continue")) as large:
            assert_error(large.reply(), 503, "busy", flag)
        assert_error(post(f"{node.url}/v1/map", json=output), 503, "busy", flag)
        add(upload(3 * MIB))
        in_progress(node, count + 1)


@pytest.mark.parametrize("pipelined", [False, True])
def test_six_queued_jobs_are_dropped_when_their_caller_leaves(node, held, pipelined):
    job = whole("/v1/reduce", SUM | {"keep": True})
    too_large_for_the_loop = SUM | {"x": broadcast(MIB, dtype="float64")}
    runs = metric(node, "runs_total")
    with held.device.held() as is_waiting:
        blocker = Wire(node, whole("/v1/reduce", too_large_for_the_loop))
        eventually(is_waiting)
        assert metric(node, "device_busy") == 1
        wires = [Wire(node, job * 6)] if pipelined else [Wire(node, job) for _ in range(6)]
        in_progress(node, 1 + len(wires))
        assert get(f"{node.url}/readyz").status_code == 200
        for wire in wires:
            wire.close()
        in_progress(node, 1)  # they left the queue while the device was still busy
    with blocker:
        assert data(blocker.reply()) == [MIB]
    in_progress(node, 0)
    assert metric(node, "runs_total") == runs + 1
    assert metric(node, "resident_tensors") == 0


def test_a_caller_that_leaves_in_mid_upload_frees_its_buffer(node):
    body = npy(np.ones(MIB))
    with Wire(node, head("/v1/tensors", len(body)) + body[: 4 * MIB]):
        in_progress(node, 1)
    in_progress(node, 0)
    assert metric(node, "resident_tensors") == 0


@pytest.mark.parametrize("path", ["/v1/reduce", "/v2/models/reduce/infer"])
def test_the_memory_for_parsing_json_counts(node, path):
    body = b'{"x": [' + b"1.5," * (4 * MIB) + b"1]}"
    assert_error(post(node.url + path, content=body), 413, "limit_exceeded", "--max-inflight-bytes")


def test_the_copy_that_reorders_an_npy_counts(start_server):
    url = f"{start_server(max_inflight_bytes='6MiB').url}/v1/reduce?op=sum"
    x = np.ones((1024, 512))
    assert data(post(url, content=npy(x), headers={"accept": JSON})) == [x.size]
    for reordered in (x.astype(">f8"), x.T):
        assert_error(post(url, content=npy(reordered)), 413, "limit_exceeded", "--max-inflight")


def test_a_caller_that_leaves_in_mid_reply_keeps_no_tensor(node):
    job = {"x": broadcast(8 * MIB), "steps": ["sincos"], "keep": ["sin"]}
    gone = metric(node, "requests_total", status="499")
    with Wire(node, whole("/v1/map", job, accept=SAFETENSORS)) as wire:
        assert b"200" in wire.file.readline()
        assert metric(node, "resident_tensors") == 1
    in_progress(node, 0)
    assert metric(node, "resident_tensors") == 0
    assert metric(node, "requests_total", status="499") == gone + 1


def test_sigterm_finishes_what_is_in_flight(start_server, compiler, tmp_path):
    server = start_server(cache_dir=tmp_path, env={"CXX": compiler.path}, drain_timeout_s=300)
    upload = whole("/v1/reduce?op=sum", npy(np.ones(MIB)), accept=JSON)
    with compiler.held() as is_waiting:
        compiling, uploading = Wire(server, whole("/v1/reduce", SUM)), Wire(server, upload[:MIB])
        idle = Wire(server)
        eventually(is_waiting)
        in_progress(server, 2)
        server.process.terminate()
        assert idle.file.read() == b""
    with compiling, uploading, idle:
        uploading.send(upload[MIB:])
        assert data(compiling.reply()) == [6]
        assert data(uploading.reply()) == [MIB]
    assert server.wait() == 0


def test_sigterm_does_not_wait_beyond_the_drain_timeout(start_server):
    server = start_server(drain_timeout_s=0.2)
    with Wire(server, whole("/v1/reduce", LONG_JOB | {"x": broadcast(1 << 33, dtype="float64")})):
        eventually(lambda: metric(server, "device_busy") == 1)
        server.process.terminate()
        assert server.wait(10) == 0


def test_sigterm_does_not_wait_for_a_compile_beyond_the_drain_timeout(
    start_server, compiler, tmp_path
):
    server = start_server(cache_dir=tmp_path, env={"CXX": compiler.path}, drain_timeout_s=0.2)
    with compiler.held() as is_waiting, Wire(server, whole("/v1/reduce", SUM)) as wire:
        eventually(is_waiting)
        server.process.terminate()
        assert_error(wire.reply(), 503, "not_ready", "stopped")
        assert server.wait(10) == 0


def test_a_job_that_hangs_fails_readiness_and_ends_the_process(start_server, tmp_path):
    held = Held(tmp_path)
    server = start_server(kernel_timeout_s=10, prefix=held.prefix)
    with held.device.held() as is_waiting, Wire(server, whole("/v1/reduce", SUM)):
        eventually(is_waiting)
        held.clock.advance(11)
        assert get(f"{server.url}/readyz").status_code == 503
        assert_error(post(f"{server.url}/v1/reduce", json=SUM), 503, "not_ready", "hung")
        eventually(lambda: "critical" in server.log)
        held.clock.advance(2)
        assert server.wait() == 70
    last = json.loads(next(line for line in server.log.splitlines() if "critical" in line))
    assert "hung" in last["message"]


@pytest.mark.skipif(sys.platform != "linux", reason="finds child processes in /proc")
def test_a_killed_parser_process_is_replaced(node):
    assert data(post(f"{node.url}/v1/reduce", content=LARGE_JSON)) == [MIB + 1]
    parsers = children(node.process.pid, b"node.parsers")
    assert parsers
    for parser in parsers:
        os.kill(parser, signal.SIGKILL)
    eventually(lambda: not any(map(is_running, parsers)))
    assert data(post(f"{node.url}/v1/reduce", content=LARGE_JSON)) == [MIB + 1]


@pytest.mark.skipif(sys.platform != "linux", reason="finds child processes in /proc")
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_no_child_process_outlives_the_service(start_server, ending):
    server = start_server()
    body = b'{"op": "sum", "x": [' + b" " * MIB + b"1]}"
    assert data(post(f"{server.url}/v1/reduce", content=body)) == [1]
    started = children(server.process.pid, b"node.parsers")
    assert started
    server.process.send_signal(ending)
    eventually(lambda: not any(map(is_running, started)))


def test_requests_of_many_sizes_leave_a_quarter_of_the_budget_in_the_pool(node):
    with node.client() as ks:
        for mebibytes in range(16, 50, 8):
            ks.layernorm(np.ones((mebibytes * 256, 1024), np.float32))
    in_progress(node, 0)
    assert 0 < metric(node, "device_memory_pooled_bytes") <= 64 * MIB
