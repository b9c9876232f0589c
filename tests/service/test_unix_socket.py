"""Callers on the service's host: the socket, and the memory that they share."""

import asyncio
import fcntl
import gc
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from kernelserve import AsyncClient, Client, InvalidRequest, Unauthorized, Unavailable, lazy
from kernelserve._transport import transports, waiting
from kernelserve_api.formats import safetensors
from kernelserve_api.formats.shared import ACCEPTED, HEADER, LINK_MARK, REFUSED
from tests.held import Held
from tests.servers import Server, ServerFailed
from tests.service.support import KIB, MIB, assert_error, eventually, in_progress, metric, post
from tests.system.cluster.soak import open_files

X = np.random.default_rng(0).normal(size=(256, 1024)).astype(np.float32)
BUDGET = 64 * MIB


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name:  # pytest's own are too long for a socket
        yield Path(name)


@pytest.fixture(scope="module")
def held(folder):
    return Held(folder)


@pytest.fixture(scope="module")
def running(folder, held, cache_dir):
    flags = {"unix_socket": folder / "socket", "max_inflight_bytes": BUDGET, "cache_dir": cache_dir}
    with Server(device="cpu", prefix=held.prefix, **flags) as server:
        server.unix_url = f"unix://{folder}/socket"
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def local(running):
    """A client. Once it has closed, the service must hold nothing of any caller's."""
    with Client(running.unix_url, retries=0) as client:
        yield client
    eventually(lambda: metric(running, "inflight_bytes") == 0)
    maps = Path(f"/proc/{running.process.pid}/maps")  # The budget returns before the unmapping.
    eventually(lambda: "kernelserve-shared" not in maps.read_text())
    eventually(lambda: not any("memfd:" in it and "shared" in it for it in open_files(running)))


def through_the_socket(running, work):
    moved = {}
    with Client(running.unix_url, progress=lambda it: moved.update({it.direction: it.total})) as ks:
        work(ks)
    return sum(moved.values())


def test_large_tensors_do_not_go_through_the_socket(running, local):
    def operation(ks):
        x = ks.empty(X.shape)
        x[:] = X
        y, total = ks.rmsnorm(x[1:], residual=X[1:])
        assert np.array_equal(total, 2 * X[1:])
        assert np.array_equal(y, running.client().rmsnorm(X[1:], residual=X[1:])[0])

    def resident(ks):
        with ks.put(X) as remote:
            assert np.array_equal(remote.T.numpy(), X.T)

    def batches(ks):
        batch = ks.batch()
        y, peak = batch.run(batch.map(lazy(X) + X[0]), batch.reduce(X, "max"))
        step = batch.prepare(batch.map(batch.input(X.shape), "neg"))
        assert (np.array_equal(step(y)[0], -(X + X[0])), peak) == (True, X.max())

    for work in (operation, resident, batches):
        assert through_the_socket(running, work) < 8 * KIB


def test_a_caller_stays_awake_for_slower_replies_than_over_tcp(running, local, monkeypatch):
    clock, was_awake = itertools.count(1, 0.005), []  # so that every reply takes 5 ms

    def noting(work, awake_until=0):
        was_awake.append(awake_until > 0)
        return waiting.run(work)

    monkeypatch.setattr(transports, "perf_counter", lambda: next(clock))
    monkeypatch.setattr(transports, "run", noting)
    with running.client() as remote:
        for ks in (remote, local):
            was_awake.clear()
            for _ in range(10):
                ks.reduce(np.ones(3), "add")
            assert any(was_awake) is (ks is local)


def test_an_empty_array_is_read_where_it_lies(running, local):
    x = local.empty(X.shape, "bfloat16")
    x[:] = 3
    for _ in range(3):
        assert local.reduce(x, "max") == 3
    assert metric(running, "shared_bytes") == metric(running, "inflight_bytes") == x.nbytes


@pytest.mark.parametrize("shape", [5, (), (0, 3), (np.int64(512), 512)], ids=str)
def test_an_empty_array_is_numpy_s_on_any_transport(running, local, shape):
    for ks in (local, running.client()):
        x = ks.empty(shape, np.int16)
        assert (type(x), x.shape, x.dtype) == (np.ndarray, np.empty(shape).shape, np.int16)
        x[...] = 7
        assert ks.reduce(x, "add") == 7 * x.size
    with pytest.raises(InvalidRequest, match="negative"):
        local.empty(-1)


def test_results_stay_valid_however_many_are_held_and_after_the_client(running, local):
    x = X[:32]  # More of these than a client may share, from threads and tasks.
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda n: local.map(lazy(x) + n), range(150)))
    local.close()

    async def more():
        async with AsyncClient(running.unix_url) as ks:
            return await asyncio.gather(*(ks.map(lazy(x) + n) for n in range(150, 170)))

    assert np.array_equal(results + asyncio.run(more()), [x + n for n in range(170)])


def test_what_the_budget_has_no_room_for_goes_through_the_socket(running, local):
    held = [local.empty(10 * MIB, "uint8") for _ in range(5)]
    for value, x in enumerate(held):
        x[:] = value
        assert local.reduce(x, "max") == value
    assert metric(running, "shared_bytes") == 30 * MIB
    large = np.zeros(40 * MIB, np.uint8)
    with pytest.raises(Unavailable, match="--max-inflight-bytes"):
        running.client(retries=0).reduce(large, "max")
    del held, x
    local.close()
    eventually(lambda: metric(running, "shared_bytes") == 0)
    assert running.client().reduce(large, "max") == 0


def test_an_input_counts_once_if_its_result_finds_no_room(local):
    x = np.ones(BUDGET * 3 // 8 // 4, np.float32)
    assert (local.map(x, "neg") == -1).all()


def test_a_loop_over_new_ids_and_numbers_learns_its_landings_once(running, local):
    before = metric(running, "requests_total", status="409")
    for scale in range(4):
        with local.put(X) as remote:
            assert np.array_equal(local.map(remote * scale), remote.numpy() * scale)
    assert metric(running, "requests_total", status="409") == before + 2


def test_many_clients_results_leave_a_process_its_open_files(running, local):
    before, results = len(os.listdir("/proc/self/fd")), []
    for _ in range(150):
        with Client(running.unix_url) as ks:
            results.append(ks.map(X[:32], "neg"))
    assert len(os.listdir("/proc/self/fd")) <= before + 256


def test_a_cancelled_call_cannot_write_into_a_later_array(running, held, local):
    async def main():
        async with AsyncClient(running.unix_url) as ks:
            await ks.map(X, "neg")
            with held.device.held() as is_waiting:
                call = asyncio.create_task(ks.map(X, "neg"))
                await asyncio.to_thread(eventually, is_waiting)
                call.cancel()
                await asyncio.wait([call])
                del call
                gc.collect()
                later = [ks.empty(X.shape) for _ in range(3)]
                for each in later:
                    each[:] = 1
            in_progress(running, 0)
            return later

    assert (np.array(asyncio.run(main())) == 1).all()


CALLER = """
import os, sys, numpy as np, kernelserve
ks = kernelserve.Client(sys.argv[1])
x = np.ones(1 << 18, "f4")
y = ks.map(x, "neg")
"""


def test_a_caller_that_is_killed_during_a_call_leaves_nothing(running, held, local):
    # Too large to run on the event loop, where holding it would hold up the metrics too.
    script = f"{CALLER}\nprint(flush=True); input(); ks.map(np.tile(x, 8), 'neg')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, running.unix_url], **pipes) as caller:
        caller.stdout.readline()
        with held.device.held() as is_waiting:
            os.write(caller.stdin.fileno(), b"\n")
            eventually(is_waiting)
            caller.kill()
            caller.wait()
            assert metric(running, "shared_bytes") >= 16 * MIB
    assert np.array_equal(local.map(X, "neg"), -X)


def test_after_a_fork_neither_process_spoils_the_other_s_results(running, local):
    script = f"""{CALLER}
read, write = os.pipe()
if child := os.fork():
    del y
    results = [ks.map(x * 2, "neg") for _ in range(3)]
    os.write(write, b".")
    sys.exit(os.waitpid(child, 0)[1] != 0 or bool((np.array(results) != -2).any()))
os.read(read, 1)
assert (ks.map(x * 3, "neg") == -3).all() and (y == -1).all()
"""
    subprocess.run([sys.executable, "-c", script, running.unix_url], check=True, timeout=60)


def test_an_input_that_changes_during_a_call_harms_only_its_answer(local):
    x, is_over = local.empty((4, 1 << 16)), threading.Event()

    def scribble():
        while not is_over.is_set():
            for value in (np.nan, -1e30, X.reshape(x.shape), np.inf, 0):
                x[:] = value

    with ThreadPoolExecutor(1) as thread:
        thread.submit(scribble)
        try:
            for _ in range(20):
                assert local.quantile(x, [0.1, 0.9], axes=1).shape == (2, 4)
                assert local.histogram(x, 64, axes=1)[0].sum() <= x.size
        finally:
            is_over.set()


def memfd(size, seals=fcntl.F_SEAL_SHRINK, flags=0):
    descriptor = os.memfd_create("kernelserve-shared", os.MFD_ALLOW_SEALING | flags)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
    return descriptor


@pytest.fixture
def link(folder, local):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        connection.connect(str(folder / "socket"))
        yield connection


def offer(link, *descriptors, name=b"a" * 32):
    socket.send_fds(link, [LINK_MARK + name], descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    return link.recv(1)


def test_only_sealed_plain_memory_within_the_budget_is_taken(link, folder):
    wrong = [
        memfd(MIB, seals=fcntl.F_SEAL_GROW),
        memfd(MIB, seals=fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE),
        memfd(0),
        memfd(BUDGET // 2 + 1),
        memfd(1 << 60),
        os.open(folder / "file", os.O_RDWR | os.O_CREAT),
        os.open(folder, os.O_RDONLY),
        *os.pipe(),
    ]
    with suppress(OSError):  # Not every kernel has huge pages.
        wrong.append(memfd(2 * MIB, flags=os.MFD_HUGETLB))
    assert [offer(link, each) for each in wrong] == [REFUSED] * len(wrong)
    assert offer(link, memfd(MIB), memfd(MIB), memfd(MIB)) == ACCEPTED
    socket.send_fds(link, [LINK_MARK + b"half a message"], [descriptor := memfd(MIB)])
    os.close(descriptor)
    assert link.recv(1) == b""


@pytest.mark.skipif(not shutil.which("prlimit"), reason="needs util-linux's prlimit")
def test_segments_take_a_sixteenth_of_the_service_s_open_files(start_server, folder):
    server = start_server(unix_socket=(path := folder / "few"), prefix=["prlimit", "--nofile=128"])
    names = [b"%032d" % number for number in range(20)]
    with socket.socket(socket.AF_UNIX) as link, Client(f"unix://{path}", retries=0) as ks:
        link.settimeout(30)
        link.connect(str(path))
        answers = [offer(link, memfd(4 * KIB), name=name) for name in names]
        assert answers == [ACCEPTED] * 8 + [REFUSED] * 12
        eventually(lambda: sum("kernelserve-shared" in name for name in open_files(server)) == 8)
        assert np.array_equal(ks.map(X, "neg"), -X)  # through the socket itself
        link.sendall(LINK_MARK + names[0])
        assert [offer(link, memfd(4 * KIB), name=name) for name in names[8:10]] == [
            ACCEPTED,
            REFUSED,
        ]


def test_a_tensor_must_lie_within_a_shared_segment(running, link):
    def summing(*place):
        headers = {HEADER: json.dumps({"tensors": {"x": place}}), "accept": "application/json"}
        body = b"".join(safetensors.write({}, {"request": '{"op": "add"}'}))
        return post(f"{running.url}/v1/reduce", content=body, headers=headers)

    assert summing("a" * 32, 0, "int32", [4]).json()["code"] == "not_shared"
    assert offer(link, memfd(MIB)) == ACCEPTED
    assert summing("a" * 32, MIB - 16, "int32", [4]).json()["outputs"]["y"]["data"] == [0]
    for place in [
        (MIB - 12, "int32", [4]),
        (1, "int32", [4]),
        (-4, "int32", [1]),
        (0, "O", [1]),
        (),
    ]:
        assert_error(summing("a" * 32, *place), 422, "invalid_request")


def test_the_socket_is_its_owner_s_and_callers_survive_a_restart(start_server, folder):
    flags = {"unix_socket": (path := folder / "another"), "token": "secret"}
    server = start_server(**flags)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(Unauthorized):
        Client(f"unix://{path}", token="").device()
    with Client(f"unix://{path}", token="secret") as ks:
        before = ks.map(X, "neg")
        with pytest.raises(ServerFailed, match="already in use"):
            start_server(**flags)
        server.process.kill()  # which leaves the socket's file
        server.wait()
        server = start_server(**flags)
        assert np.array_equal(ks.map(before, "neg"), X)
        assert "kernelserve-shared" in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert (server.stop(), path.exists()) == (0, False)
    with pytest.raises(Unavailable, match=f"cannot connect to unix://{path}"):
        Client(f"unix://{path}", retries=0).map(X, "neg")
    path.write_text("precious")
    with pytest.raises(ServerFailed, match="--unix-socket"):
        start_server(**flags)
    assert path.read_text() == "precious"
