"""The connection protocol, and the service without it."""

import sys

import numpy as np
import uvloop

from kernelserve_service.http import protocol
from tests.service.support import MIB, Wire, assert_serves, eventually, from_npy, npy, post


def after(change):
    """A prefix that runs the server once `change` has been made to the protocol's module."""
    program = (
        f"import sys; from kernelserve_service.http import protocol; {change}\n"
        "from kernelserve_service.cli import main; del sys.argv[:3]; main()"
    )
    return [sys.executable, "-c", program]


def test_direct_receive_fits_the_installed_uvicorn():
    assert uvloop.run(protocol.choose_protocol()) is protocol.Connection


def test_the_stock_protocol_serves_if_direct_receive_does_not_fit(start_server):
    server = start_server(prefix=after("del protocol._Reader.divert"))
    x = np.random.default_rng(0).random(MIB, np.float32)
    reply = post(f"{server.url}/v1/map?steps=neg", content=npy(x))
    assert np.array_equal(from_npy(reply.content), -x)
    eventually(lambda: "large bodies will be slower" in server.log)


def test_a_connection_with_no_whole_head_is_closed(start_server):
    server = start_server(prefix=after("protocol.HEAD_TIMEOUT_S = 0.5"))
    health = b"GET /healthz HTTP/1.1\r\n\r\n"
    with Wire(server) as silent, Wire(server, health + health[:-2]) as unfinished:
        assert unfinished.reply().status_code == 200
        unfinished.send(b"x-more: 1\r\n")
        assert silent.file.read() == unfinished.file.read() == b""
    assert_serves(server)
