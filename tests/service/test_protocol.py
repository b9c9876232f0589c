"""The connection protocol, and the service without it."""

import sys

import numpy as np
import uvloop

from kernelserve_service.http import protocol
from kernelserve_service.http.connections import Connections
from kernelserve_service.node.worker import DeviceWorker
from tests.service.in_process import InProcess
from tests.service.support import (
    MIB,
    SUM,
    Wire,
    assert_error,
    assert_serves,
    data,
    eventually,
    from_npy,
    npy,
    post,
    whole,
)


def test_direct_receive_fits_the_installed_uvicorn():
    assert uvloop.run(protocol.choose_protocol(Connections(1))).func is protocol.Connection


def test_the_stock_protocol_serves_if_direct_receive_does_not_fit(start_server):
    program = (
        "from kernelserve_service.http import protocol; del protocol._SocketReader.divert\n"
        "import sys, kernelserve_cli; del sys.argv[:3]; kernelserve_cli.main()"
    )
    server = start_server(prefix=[sys.executable, "-c", program])
    x = np.random.default_rng(0).random(MIB, np.float32)
    reply = post(f"{server.url}/v1/map?steps=neg", content=npy(x))
    assert np.array_equal(from_npy(reply.content), -x)
    eventually(lambda: "large bodies will be slower" in server.log)


def test_a_connection_with_no_whole_head_is_closed(app):
    health = b"GET /healthz HTTP/1.1\r\n\r\n"
    with InProcess(app) as server:
        silent, unfinished = Wire(server), Wire(server, health + health[:-2])
        assert unfinished.reply().status_code == 200
        server.skip(protocol.HEAD_TIMEOUT_S - 30)
        unfinished.send(b"x-more: 1\r\n")
        assert_serves(server)  # by now that line has been read
        server.skip(30)
        with silent, unfinished:
            assert silent.file.read() == unfinished.file.read() == b""
        with Wire(server, whole("/v1/reduce", SUM)) as later:
            assert data(later.reply()) == [6]


def test_a_caller_is_alone_from_its_second_request_until_another_calls(app, monkeypatch):
    were_alone = []
    monkeypatch.setattr(
        DeviceWorker, "should_run_in_place", lambda _, load: were_alone.append(load.is_alone)
    )
    with InProcess(app) as server, Wire(server) as one, Wire(server) as other:
        for caller in (other, other, one, other, one, one):
            caller.send(whole("/v1/reduce", SUM))
            assert data(caller.reply()) == [6]
        assert_serves(server)  # over a connection that then closes
        one.send(whole("/v1/reduce", SUM))
        assert data(one.reply()) == [6]
    assert were_alone == [False, True, False, False, False, True, False, False]


def test_a_url_with_no_path_is_refused_without_a_traceback(server):
    with Wire(server, b"GET http://localhost HTTP/1.1\r\n\r\n") as wire:
        assert_error(wire.reply(), 400, "unreadable_body")
    post(f"{server.url}/v1/reduce", json=SUM, headers={"x-request-id": "after-no-path"})
    eventually(lambda: "after-no-path" in server.log)
    assert "Fatal error on transport" not in server.log


def test_short_replies_arrive_whole_and_in_order_up_to_a_close(server):
    last = whole("/v1/reduce", SUM | {"op": "max"}, connection="close")
    with Wire(server, b"HEAD /v2 HTTP/1.1\r\n\r\n" + whole("/v1/reduce", SUM) + last) as wire:
        assert b"200 OK" in b"".join(iter(wire.file.readline, b"\r\n"))
        assert [data(wire.reply()) for _ in range(2)] == [[6], [3]]
        assert wire.file.read() == b""
