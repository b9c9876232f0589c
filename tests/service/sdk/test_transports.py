"""Sending and receiving, against loopback servers that behave and misbehave."""

import asyncio
import gzip
import os
import queue
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import numpy as np
import pytest

import kernelserve
from kernelserve import AsyncClient, Client, InvalidRequest, KernelServeError, NotFound, Unavailable
from kernelserve._client import janitor, senders
from kernelserve._client.memory import MAX_IDLE_BYTES, ReplyMemory
from kernelserve._transport import round_trip, transports, waiting
from tests.service.sdk.scripted import echo, refuse, reply_with_x, stored, vanish

X = np.arange(4.0)
LARGE = np.arange(1 << 22, dtype=np.float64)
"""More than the sockets' buffers hold."""


def test_arrays_of_every_size_share_one_connection(serve, connect):
    server = serve(echo)
    ks = connect(server.url, token="secret")
    for size in (0, 1, 2030, 2048, 8180, 8192, 1 << 20):
        y = ks.softmax(LARGE[:size])
        np.testing.assert_array_equal(y, LARGE[:size])
        assert y.flags.writeable
    assert len(server.connections) == 1
    assert server.requests[0].headers["authorization"] == "Bearer secret"


def test_a_connection_that_the_server_closed_is_not_used(serve, connect):
    server = serve(stored("a"))
    ks = connect(server.url, retries=0)
    ks.put(X)
    server.hang_up()
    assert ks.put(X).shape == (1,)
    assert len(server.connections) == 2


def test_a_caller_stays_awake_only_after_a_run_of_quick_replies(serve, monkeypatch):
    clock, is_waiting, was_awake = [1.0], threading.Semaphore(0), []
    is_ready, caller = waiting.is_ready, threading.current_thread()

    def noting(wait, awake_until):
        if threading.current_thread() is caller:  # An earlier test's janitor may be waiting too.
            was_awake.append(awake_until > clock[0])
            is_waiting.release()
        return is_ready(wait, awake_until)

    def taking(seconds):
        def answer(peer):
            assert is_waiting.acquire(timeout=60)
            clock[0] += seconds
            echo(peer)

        return answer

    for module in (transports, waiting):
        monkeypatch.setattr(module, "perf_counter", lambda: clock[0])
    server = serve(echo, *[taking(0.001)] * 9, taking(1), taking(0.001))
    with Client(server.url) as ks:
        ks.softmax(X)
        monkeypatch.setattr(waiting, "is_ready", noting)
        for _ in range(11):
            np.testing.assert_array_equal(ks.softmax(X), X)
    assert was_awake == [False] * 7 + [True] * 3 + [False]


def chunked(peer):
    body = reply_with_x(peer)
    peer.connection.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    for part in (body[:5], body[5:], b""):
        peer.connection.sendall(b"%x\r\n%s\r\n" % (len(part), part))


def until_closed(peer):
    peer.connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + reply_with_x(peer))
    peer.hang_up()


def compressed(peer):
    peer.send(200, gzip.compress(reply_with_x(peer), 1), ["Content-Encoding: gzip"])


def after_an_interim_reply(peer):
    peer.connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
    echo(peer)


@pytest.mark.parametrize("framing", [chunked, until_closed, compressed, after_an_interim_reply])
def test_replies_as_proxies_frame_them(serve, connect, framing):
    ks = connect(serve(framing).url, retries=0)
    for x in (X, LARGE[:100_000]):
        np.testing.assert_array_equal(ks.softmax(x), x)


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (400, "unreadable_body", "InvalidRequest"),
        (401, "unauthorized", "Unauthorized"),
        (403, "forbidden_origin", "Unauthorized"),
        (421, "wrong_replica", "NotFound"),
        (413, "limit_exceeded", "LimitExceeded"),
        (507, "out_of_memory", "OutOfMemory"),
        (500, "compile_failed", "DeviceError"),
        (422, "added_in_a_later_release", "InvalidRequest"),
    ],
)
def test_a_refusal_is_raised_as_its_class_and_not_retried(serve, status, code, kind):
    server = serve(refuse(status, code))
    with Client(server.url) as ks, pytest.raises(getattr(kernelserve, kind)) as refusal:
        ks.softmax(X)
    assert (refusal.value.status, refusal.value.code, len(server.requests)) == (status, code, 1)


@pytest.mark.parametrize(
    ("status", "code"), [(401, "unauthorized"), (413, "limit_exceeded"), (503, "busy")]
)
@pytest.mark.parametrize("then", ["hangs up", "stops reading"])
@pytest.mark.parametrize("sending", ["direct", "async direct"])
def test_an_early_refusal_is_not_a_broken_pipe(serve, connect, status, code, then):
    def answer(peer):
        refuse(status, code, early=True)(peer)
        if then == "stops reading":
            server.released.wait()
        peer.hang_up()

    server = serve(answer, echo)
    ks = connect(server.url, retries=0, timeout=10)
    with pytest.raises(KernelServeError) as refusal:
        ks.softmax(LARGE)
    assert (refusal.value.status, refusal.value.code) == (status, code)
    np.testing.assert_array_equal(ks.softmax(X), X)


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nshort",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nshort\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Le",
        b"not http at all\r\n\r\n",
    ],
)
def test_a_broken_reply_is_never_a_result(serve, connect, reply):
    def answer(peer):
        peer.body()
        peer.connection.sendall(reply)
        peer.hang_up()

    with pytest.raises(Unavailable, match="lost the connection"):
        connect(serve(answer).url, retries=0).softmax(X)


def test_two_replies_to_one_request_are_no_result(serve):
    def twice(peer):
        peer.body()
        peer.connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n" * 2)

    with Client(serve(twice).url, retries=0) as ks, pytest.raises(Unavailable, match="second"):
        ks.softmax(X)


@pytest.mark.parametrize("raised", [KeyboardInterrupt, TimeoutError])
def test_what_a_signal_raises_within_the_parser_ends_the_call(serve, monkeypatch, raised):
    def interrupted(*_):
        raise raised

    server = serve(echo)
    with Client(server.url) as ks:
        monkeypatch.setattr(round_trip._Response, "on_header", interrupted)
        with pytest.raises(raised):
            ks.softmax(-X)
        monkeypatch.undo()
        np.testing.assert_array_equal(ks.softmax(X), X)
    assert len(server.requests) == 2


@pytest.mark.parametrize("status", [200, 302, 404])
def test_another_kind_of_server(serve, status):
    def answer(peer):
        peer.body()
        peer.send(status, b"<html>hello</html>")

    with Client(serve(answer).url) as ks:
        for call in (lambda: ks.softmax(X), ks.device, lambda: ks.profile("softmax", [2])):
            with pytest.raises(KernelServeError, match="hello") as failure:
                call()
            assert (failure.value.status, failure.value.code) == (status, "unexpected_reply")


@pytest.mark.parametrize("x", [X, LARGE], ids=["reading", "writing"])
def test_a_silent_server_times_out_once(serve, connect, x):
    server = serve(lambda peer: server.released.wait() and peer.hang_up())
    with pytest.raises(Unavailable) as failure:
        connect(server.url, timeout=httpx.Timeout(0.2, connect=60)).softmax(x)
    assert (failure.value.code, failure.value.status) == ("timeout", None)
    assert server.count_connections() == 1


def test_every_call_is_retried_on_503(serve, connect):
    server = serve(refuse(503, "busy"), refuse(503, "not_ready"), stored("a"))
    assert connect(server.url).put(X).id == "on-a"
    assert len(server.requests) == 3


LOSSES = [
    vanish,
    refuse(502, "no_connection"),
    refuse(503, "replica_lost"),
    refuse(503, "not_ready", "Server-Timing: queue;dur=1, transfer;dur=9, total;dur=10"),
]


@pytest.mark.parametrize("loss", LOSSES)
def test_a_call_that_loses_its_replica_is_sent_only_once_more(serve, connect, loss):
    not_started = refuse(503, "not_ready", "Server-Timing: queue;dur=1, total;dur=1")
    server = serve(not_started, loss, not_started, echo, vanish, not_started, loss)
    ks = connect(server.url, retries=9)
    np.testing.assert_array_equal(ks.softmax(X), X)
    with pytest.raises(Unavailable):
        ks.put(X)
    assert len(server.requests) == 7


def test_only_an_attempt_that_may_have_kept_a_tensor_is_abandoned(serve, connect, monkeypatch):
    monkeypatch.setattr(janitor, "PATIENCE_S", 60)
    server = serve(vanish, echo, refuse(503, "busy"), vanish, stored("a"), refuse(404, "not_found"))
    ks = connect(server.url)
    ks.softmax(X)
    ks.put(X)
    with pytest.raises(NotFound):
        ks.put(X)
    ks.close()
    ids = [request.headers.get("kernelserve-call") for request in server.requests]
    assert ids[:2] == [None, None]
    assert len(set(ids[2:])) == 4
    assert [request.target for request in server.abandonments] == [f"/v1/calls/{ids[3]}"]


def test_pauses_grow_and_respect_retry_after(serve, monkeypatch):
    pauses = []
    monkeypatch.setattr(senders, "sleep", pauses.append)
    with socket.socket() as unopened:
        unopened.bind(("127.0.0.1", 0))
        ks = Client(f"127.0.0.1:{unopened.getsockname()[1]}", retries=3)
        with pytest.raises(Unavailable, match="cannot connect") as failure:
            ks.put(X)
    assert (failure.value.code, failure.value.status) == ("no_connection", None)
    assert pauses[0] * 1.5 < pauses[1] < pauses[2] / 1.5
    with pytest.raises(Unavailable, match="refused"):
        Client(serve(refuse(503, "busy", "Retry-After: 2")).url, retries=1).softmax(X)
    assert len(pauses) == 4
    assert 2 <= pauses[3] <= 2.5


def test_the_replica_is_sent_back(serve, connect):
    server = serve(stored("a"), stored("b"), stored("a"), echo)
    ks = connect(server.url)
    a, b = ks.put(X), ks.put(X)
    ks.layernorm(a[::-1], ks.put(X, near=a))
    ks.softmax(X)
    sent = [request.headers.get("kernelserve-replica") for request in server.requests]
    assert sent == [None, None, "a", "a", None]
    with pytest.raises(NotFound, match=r"\['a', 'b'\].*near="):
        ks.layernorm(a, b)


def test_progress(serve, connect):
    events, downloads = [], queue.SimpleQueue()

    def note(event):
        events.append(event)
        if event.direction == "download":
            downloads.put(event.done)

    def in_thirds(peer):
        """One read could take the whole reply, if this kept ahead of it."""
        body = memoryview(reply_with_x(peer))
        peer.connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body))
        for start, end in pairwise(len(body) * third // 3 for third in range(4)):
            peer.connection.sendall(body[start:end])
            while downloads.get(timeout=60) < end:
                pass

    connect(serve(in_thirds).url, progress=note).softmax(LARGE)
    for direction in ("upload", "download"):
        done = [event.done for event in events if event.direction == direction]
        (total,) = {event.total for event in events if event.direction == direction}
        assert len(done) > 2
        assert done == sorted(done)
        assert done[-1] == total > LARGE.nbytes


def test_an_upload_is_not_copied(serve):
    def discard(peer):
        unread = int(peer.headers.pop("content-length"))
        while unread:
            unread -= len(peer.file.read(min(unread, 1 << 16)))
        stored("a")(peer)

    with Client(serve(discard).url) as ks:
        tracemalloc.start()
        try:
            ks.put(LARGE)
            assert tracemalloc.get_traced_memory()[1] < LARGE.nbytes / 16
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("hold", [lambda y: y, lambda y: y[::-1][5:], memoryview, np.from_dlpack])
def test_a_result_is_reused_only_when_nothing_refers_to_it(serve, hold):
    x = LARGE[:100_000]
    with Client(serve(echo).url) as ks:
        y = ks.softmax(x)
        address, held, expected = y.ctypes.data, hold(y), np.array(hold(x))
        del y
        other = ks.softmax(-x)
        np.testing.assert_array_equal(held, expected)
        assert other.ctypes.data != address
        del held
        assert ks.softmax(x).ctypes.data == address


def test_idle_memory_is_bounded():
    memory = ReplyMemory()
    [memory.take(MAX_IDLE_BYTES // 5) for _ in range(9)]
    assert MAX_IDLE_BYTES / 2 < sum(block.size for block in memory._idle) <= MAX_IDLE_BYTES


def test_threads_share_a_client(serve):
    def caller(number):
        x = np.full(20_000 + number % 3, float(number))
        return x, ks.softmax(x)

    with Client(serve(echo).url, retries=0) as ks, ThreadPoolExecutor(8) as threads:
        assert all(np.array_equal(x, y) for x, y in threads.map(caller, range(200)))


def test_a_cancelled_call_leaves_no_reply_for_the_next(serve):
    arrived = threading.Event()

    def late(peer):
        arrived.set()
        server.released.wait()
        echo(peer)

    async def main():
        async with AsyncClient(server.url, retries=0) as ks:
            abandoned = asyncio.create_task(ks.softmax(-X))
            await asyncio.to_thread(arrived.wait)
            abandoned.cancel()
            await asyncio.wait([abandoned])
            server.released.set()
            return await asyncio.gather(*(ks.softmax(X + n) for n in range(16)))

    server = serve(late, echo)
    np.testing.assert_array_equal(asyncio.run(main()), [X + n for n in range(16)])


def test_a_large_gather_waits_its_turn_in_any_event_loop(serve, monkeypatch):
    async def gather():
        return await asyncio.gather(*(ks.softmax(X + n) for n in range(40)))

    monkeypatch.setattr(senders, "MAX_IN_FLIGHT", 3)
    server = serve(echo)
    ks = AsyncClient(server.url, retries=0)
    for _ in range(2):
        np.testing.assert_array_equal(asyncio.run(gather()), [X + n for n in range(40)])
    asyncio.run(ks.aclose())
    assert len(server.connections) <= 3


@pytest.mark.parametrize("body", [b"3", b'["error"]', b'{"done": 1}', b"<html>"])
def test_a_profile_stream_from_another_kind_of_server(serve, body):
    def answer(peer):
        peer.body()
        peer.send(200, body)

    with Client(serve(answer).url) as ks, pytest.raises(KernelServeError) as failure:
        ks.profile("softmax", (4,), progress=print)
    assert failure.value.code == "unexpected_reply"


def test_an_error_in_a_profile_stream_is_raised_as_its_class(serve):
    server = serve(refuse(200, "out_of_memory"))
    with Client(server.url) as ks, pytest.raises(kernelserve.OutOfMemory, match="refused"):
        ks.profile("softmax", (4,))


def test_a_closed_http_client_is_named():
    with httpx.Client(verify=False) as http:
        ks = Client(http_client=http)
    with pytest.raises(InvalidRequest, match="http_client is closed"):
        ks.softmax(X)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("user", ["", "stock:httpx@"])
def test_a_forked_child_makes_its_own_connection(serve, user):
    server = serve(echo)
    with Client(server.url.replace("//", f"//{user}"), timeout=10) as ks:
        ks.softmax(X)
        if (child := os.fork()) == 0:
            try:
                ks.softmax(X)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        ks.softmax(X)
    assert (len(server.requests), len(server.connections)) == (3, 2)
