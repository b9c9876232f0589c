import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from kernelserve import Client
from tests.servers import Server

CONFIGURATION = Path(__file__).parents[2] / "deploy" / "haproxy.cfg"
HAPROXY = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")


class Cluster(ExitStack):
    """Real HAProxy, with the shipped configuration as it is, before three replicas."""

    token = "cluster"
    names = ("kernelserve-0", "kernelserve-1", "kernelserve-2")

    def __init__(self, cache_dir):
        super().__init__()
        self.cache_dir = cache_dir
        self.replicas = {}
        self.url = None

    def start(self):
        for name in self.names:
            self.start_replica(name)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            settings = {"LISTEN": f"fd@{listener.fileno()}", "LOG_LEVEL": "notice"}
            for index, replica in enumerate(self.replicas.values()):
                settings[f"REPLICA_{index}"] = f"127.0.0.1:{replica.port}"
            balancer = subprocess.Popen(
                [HAPROXY, "-db", "-f", CONFIGURATION],
                env=os.environ | settings,
                pass_fds=[listener.fileno()],
            )
        self.callback(balancer.wait)
        self.callback(balancer.kill)

    def start_replica(self, name):
        """A replica that starts again keeps its address."""
        port = self.replicas[name].port if name in self.replicas else 0
        flags = {"device": "cpu", "cache_dir": self.cache_dir, "log_level": "warning"}
        server = Server(replica=name, port=port, token=self.token, **flags)
        self.replicas[name] = self.enter_context(server)

    def restore(self):
        for name, replica in self.replicas.items():
            if replica.process.poll() is not None:
                self.start_replica(name)
            deadline = time.monotonic() + 20
            while self.get("/v1/device", replica=name).status_code != 200:
                assert time.monotonic() < deadline, f"the balancer never reached {name}"
                time.sleep(0.1)

    def client(self, token=token):
        return Client(self.url, token=token)

    def get(self, path, replica=None):
        headers = {"authorization": f"Bearer {self.token}"}
        if replica:
            headers["kernelserve-replica"] = replica
        return httpx.get(self.url + path, headers=headers, timeout=30)


@pytest.fixture(scope="module")
def running_cluster(cache_dir):
    if HAPROXY is None:
        pytest.skip("haproxy is not installed")
    with Cluster(cache_dir) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    """The cluster, with any replica that an earlier test ended back in service."""
    running_cluster.restore()
    return running_cluster
