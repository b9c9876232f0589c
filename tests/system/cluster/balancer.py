"""Real HAProxy, with the shipped configuration as it is."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from tests.service.sdk.scripted import Scripted

CONFIGURATION = Path(__file__).parents[3] / "deploy" / "haproxy.cfg"
HAPROXY = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")


@contextmanager
def balancer(replicas, configuration=CONFIGURATION, **variables):
    """Gives its URL."""
    if HAPROXY is None:
        pytest.skip("haproxy is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        settings = {"LISTEN": f"fd@{listener.fileno()}", "LOG_LEVEL": "notice"}
        for index, replica in enumerate(replicas):
            settings[f"REPLICA_{index}"] = replica.url.removeprefix("http://")
        process = subprocess.Popen(
            [HAPROXY, "-db", "-f", configuration],
            env=os.environ | settings | variables,
            pass_fds=[listener.fileno()],
        )
    with process:
        try:
            yield url
        finally:
            process.kill()


@contextmanager
def fragile_cluster():
    """Eight stand-ins, each of which ends when it has read a POST. Gives the URL and the ended."""
    ended = []

    def replica():
        def answer(peer):
            if peer.method != "POST":
                return peer.send(200, b"{}")
            peer.body()
            ended.append(server)
            return server.close()

        server = Scripted(answer)
        return server

    with ExitStack() as stack:
        replicas = [stack.enter_context(closing(replica())) for _ in range(8)]
        yield stack.enter_context(balancer(replicas)), ended
