"""The shipped HAProxy configuration, before three replicas."""

import re
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from kernelserve import Client, KernelServeError, NotFound, Unauthorized, Unavailable
from kernelserve._client import senders
from kernelserve._transport import pool
from kernelserve_cli.replicas import haproxy
from tests.service.support import Wire, broadcast, eventually, whole
from tests.system.cluster.balancer import CONFIGURATION, balancer, fragile_cluster
from tests.system.cluster.callers import TIMEOUT_S, TLS, Caller, assert_right, npy

call_once = partial(httpx.request, verify=TLS, timeout=TIMEOUT_S)  # on a connection of its own

CALLERS = 8
SDK_CALLS = (Caller.layernorm, Caller.large, Caller.search, Caller.batch)


def one_tensor_on_each(cluster, ks):
    """Idle replicas take turns, so a few uploads reach them all."""
    rng, tensors = np.random.default_rng(0), {}
    for _ in range(30):
        x = rng.standard_normal((20, 256), np.float32)
        remote = ks.put(x)
        tensors[remote.replica] = remote, x
    assert sorted(tensors) == list(cluster.names)
    return tensors


def serving_replicas(cluster, count=12):
    return Counter(cluster.get("/v1/device").headers["kernelserve-replica"] for _ in range(count))


def test_a_tensor_is_reached_on_its_own_replica(cluster):
    with cluster.client() as ks:
        for remote, x in one_tensor_on_each(cluster, ks).values():
            for _ in range(4):
                kept = ks.layernorm(remote, keep=True)
                assert_right(kept.numpy(), "layernorm", x=x)


def test_tensors_can_be_put_side_by_side(cluster):
    with cluster.client() as ks:
        tensors = one_tensor_on_each(cluster, ks)
        for remote, x in tensors.values():
            gamma = ks.put(x[0], near=remote)
            assert_right(ks.layernorm(remote, gamma), "layernorm", x=x, gamma=x[0])
        (first, _), (second, _), _ = tensors.values()
        with pytest.raises(KernelServeError, match="replica"):
            ks.layernorm(first, second[0])


def test_a_prepared_batch_is_sent_once_to_each_replica_that_needs_it(cluster):
    sent = []
    hooks = {"request": [lambda request: sent.append(request.method)]}
    with (
        httpx.Client(event_hooks=hooks, timeout=TIMEOUT_S) as http,
        Client(cluster.url, cluster.token, http_client=http) as ks,
    ):
        tensors, batch = one_tensor_on_each(cluster, ks).values(), ks.batch()
        step = batch.prepare(batch.layernorm(batch.input((20, 256))))
        for remote, x in tensors:
            for given in (x, x, x, remote):
                assert_right(*step(given), "layernorm", x=x)
    assert sent.count("PUT") == len(cluster.names)


def test_a_busy_replica_is_passed_over(cluster):
    assert set(serving_replicas(cluster)) == set(cluster.names)
    busy, address = cluster.names[0], httpx.URL(cluster.url)
    body = npy(np.zeros(2**18, np.float32))
    head = (
        f"POST /v1/tensors HTTP/1.1\r\nHost: localhost\r\nKernelserve-Replica: {busy}\r\n"
        f"Authorization: Bearer {cluster.token}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection((address.host, address.port), 30) as slow_upload:
        slow_upload.sendall(head.encode() + body[:-1])
        eventually(lambda: cluster.in_progress(busy) == 1)
        assert set(serving_replicas(cluster)) == set(cluster.names[1:])
        slow_upload.sendall(body[-1:])
        assert slow_upload.recv(100).startswith(b"HTTP/1.1 20")


def test_refusals_pass_through_in_the_usual_shape(cluster):
    with cluster.client(token="wrong") as ks, pytest.raises(Unauthorized):
        ks.layernorm(np.zeros((2048, 2048), np.float32))
    reply = cluster.get("/v1/device", replica='no"such')
    assert (reply.status_code, reply.json()["code"]) == (421, "wrong_replica")
    assert 'no"such' in reply.json()["error"]


@pytest.mark.parametrize("signal", ["kill", "terminate"])
def test_losing_a_replica_under_load_loses_only_its_tensors(cluster, signal):
    stop, finished = threading.Event(), threading.Semaphore(0)

    def load(seed):
        with Caller(cluster.url, cluster.token, seed) as caller:
            while not stop.is_set():
                caller.pick(SDK_CALLS)(caller)
                finished.release()

    def await_calls(count):
        for _ in range(count):
            assert finished.acquire(timeout=60)

    lost = cluster.names[1]
    victim = cluster.replicas[lost].process
    # The others know its device only once the balancer has checked it.
    eventually(lambda: "unknown" not in cluster.get("/v1/replicas", cluster.names[0]).text)
    with cluster.client() as ks, ThreadPoolExecutor(CALLERS) as threads:
        tensors = one_tensor_on_each(cluster, ks)
        loads = [threads.submit(load, seed) for seed in range(CALLERS)]
        try:
            await_calls(100)
            getattr(victim, signal)()
            assert victim.wait(30) == (0 if signal == "terminate" else -9)
            while finished.acquire(blocking=False):
                pass
            await_calls(100)
        finally:
            stop.set()
            for result in loads:
                result.result()

        listed = [{"name": n, "device": "cpu", "ready": n != lost} for n in cluster.names]
        eventually(lambda: ks.replicas()["replicas"] == listed)
        orphan, _ = tensors.pop(lost)
        with pytest.raises(NotFound, match=f"{lost} is down"):
            ks.layernorm(orphan)
        for remote, x in tensors.values():
            assert_right(ks.layernorm(remote), "layernorm", x=x)

        cluster.restore()
        assert set(serving_replicas(cluster)) == set(cluster.names)
        with pytest.raises(NotFound, match="restart"):
            orphan.numpy()


@pytest.mark.parametrize("size", [4, 1 << 16], ids=["small", "past the balancer's buffer"])
@pytest.mark.parametrize("is_reused", [False, True], ids=["new connection", "reused connection"])
@pytest.mark.parametrize("call", [Client.softmax, Client.put])
def test_a_call_that_ends_its_replica_ends_two_at_most(call, is_reused, size, monkeypatch):
    monkeypatch.setattr(senders, "sleep", lambda seconds: None)
    with fragile_cluster() as (url, ended), Client(url, retries=20) as ks:
        if is_reused:
            ks.device()
        with pytest.raises(Unavailable):
            call(ks, np.ones(size))
        assert len(ended) == 2
        assert all(ks.device() == {} for _ in range(8))


def test_this_sdk_keeps_its_connection_to_the_balancer(monkeypatch):
    with fragile_cluster() as (url, _), Client(url) as ks:
        ks.device()
        monkeypatch.delattr(pool, "_connect")
        assert ks.device() == {}


def test_other_callers_are_told_of_a_lost_replica_and_do_not_notice_one_that_is_down():
    with fragile_cluster() as (url, ended):
        for count in range(1, 4):
            reply = call_once("POST", f"{url}/v1/softmax", content=b"{}")
            assert (reply.status_code, reply.json()["code"]) == (503, "replica_lost")
            assert (len(ended), reply.headers["retry-after"]) == (count, "1")
        assert {call_once("GET", f"{url}/v1/device").status_code for _ in range(8)} == {200}


def test_the_balancer_names_every_replica_to_a_caller_that_abandons_a_call():
    with fragile_cluster() as (url, _):
        named = call_once("DELETE", f"{url}/v1/calls/a").headers["kernelserve-replicas"]
    assert named.split() == re.findall(r"^ +server (\S+)", CONFIGURATION.read_text(), re.M)


@pytest.mark.parametrize(("variables", "absent"), [({}, 15), ({"ELASTIC": "1"}, 0)])
def test_a_replica_that_has_never_answered_is_listed_unless_elastic(
    cluster, tmp_path, variables, absent
):
    """With more replicas than the file has lines for, as `serve` would run it."""
    (longer := tmp_path / "haproxy.cfg").write_text(haproxy.configuration(18))
    nowhere = SimpleNamespace(url=f"unix@{tmp_path}/none")
    expected = [{"name": name, "device": "cpu", "ready": True} for name in cluster.names] + [
        {"name": f"kernelserve-{3 + n}", "device": "unknown", "ready": False} for n in range(absent)
    ]
    with (
        balancer([*cluster.replicas.values(), *[nowhere] * 15], longer, **variables) as url,
        Client(url, cluster.token) as ks,
    ):
        eventually(lambda: ks.replicas()["replicas"] == expected)


def test_a_replica_drops_the_work_of_a_caller_that_left(cluster):
    name, address = cluster.names[0], httpx.URL(cluster.url)
    headers = {"authorization": f"Bearer {cluster.token}", "kernelserve_replica": name}
    large = whole("/v1/reduce", {"x": broadcast(1 << 26), "op": "sum"}, **headers)
    with cluster.held.device.held() as is_waiting, Wire(address, large):
        eventually(is_waiting)
        with Wire(address, large):
            eventually(lambda: cluster.in_progress(name) == 2)
        eventually(lambda: cluster.in_progress(name) == 1)
    eventually(lambda: cluster.in_progress(name) == 0)


def test_with_no_replica_left_callers_are_told_to_retry(cluster):
    for replica in cluster.replicas.values():
        replica.process.kill()
        replica.wait()
    for _ in range(3):
        reply = cluster.get("/v1/device")
        assert (reply.status_code, reply.json()["code"]) == (503, "not_ready")
        assert reply.headers["retry-after"] == "1"
