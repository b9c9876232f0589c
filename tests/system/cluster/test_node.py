"""`serve` with several devices: real replicas behind real HAProxy."""

import json
import os
import re
import shutil
import signal
import socket
import stat
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kernelserve import Client, LimitExceeded, NotFound
from kernelserve_api.errors import InvalidRequest
from kernelserve_cli.replicas import balanced, haproxy
from kernelserve_service.settings import Settings
from tests.servers import Server, ServerFailed
from tests.service.conftest import certificate  # noqa: F401
from tests.service.support import (
    SUM,
    Wire,
    assert_error,
    children,
    data,
    eventually,
    head,
    in_progress,
    is_running,
    npy,
    post,
)
from tests.system.cluster.balancer import HAPROXY

pytestmark = pytest.mark.skipif(HAPROXY is None, reason="haproxy is not installed")

TOKEN, DEAD_GPU = "the node's", "cuda:999"
FIRST, DEAD, LAST = NAMES = [f"kernelserve-{number}" for number in range(3)]
PATIENCE_S = 180


class Node(Server):
    """Two replicas that work and one that cannot, with a token and TLS."""

    def __init__(self, folder, tls, trust):
        (folder / "token").write_text(f"\ufeff{TOKEN}\r\n")
        self.folder, self.trust = folder, trust
        self.http = httpx.Client(
            verify=trust, headers={"authorization": f"Bearer {TOKEN}"}, timeout=60, trust_env=False
        )
        super().__init__(
            device=f"cpu, {DEAD_GPU},cpu",
            cache_dir=folder / "cache",
            token_file=folder / "token",
            unix_socket=folder / "s",
            max_body_bytes="1MiB",
            # None of these is meant for HAProxy.
            env={"REPLICA_5": "127.0.0.1:1", "LISTEN": "nowhere", "MAX_CONNECTIONS": "none"},
            **tls,
        )

    def get(self, path, replica=None):
        headers = {"kernelserve-replica": replica} if replica else {}
        return self.http.get(self.url + path, headers=headers)

    def client(self, replica=None):
        return Client(self.url, TOKEN, http_client=self.http, replica=replica)

    def readiness(self):
        return [replica["ready"] for replica in self.get("/v1/replicas").json()["replicas"]]

    def pid(self, number):
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(f"{self.folder}/s.{number}")
            return int.from_bytes(
                peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4), "little"
            )

    def events(self):
        return [json.loads(line) for line in self.log.splitlines() if not is_banner(line)]


def is_banner(line):
    return line.startswith(("kernelserve is serving", "Try: "))


def private_folder(server):
    eventually(lambda: "unix://" in server.log)
    return Path(re.search(r"unix://(\S+)/\d", server.log)[1])


def is_closed(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) != 0


@pytest.fixture(scope="module")
def node(tmp_path_factory, certificate):  # noqa: F811
    with Node(tmp_path_factory.mktemp("n"), *certificate) as node, node.http:
        yield node


def test_a_dead_gpu_is_listed_and_stops_no_other(node):
    assert node.get("/v1/replicas").json()["replicas"] == [
        {"name": FIRST, "device": "cpu", "ready": True},
        {"name": DEAD, "device": DEAD_GPU, "ready": False},
        {"name": LAST, "device": "cpu", "ready": True},
    ]
    assert "kernelserve is serving cpu, cpu at https://" in node.log
    assert {node.get("/v1/device").json()["replica"] for _ in range(8)} == {FIRST, LAST}


def test_a_named_replica_is_reached_or_said_to_be_down(node):
    for name in (FIRST, LAST):
        assert {node.client(name).device()["replica"] for _ in range(4)} == {name}
    with pytest.raises(NotFound, match=f"{DEAD} is down"):
        node.client(DEAD).device()


def test_a_kernel_is_compiled_once_for_all_replicas(node):
    def count(name, tier):
        text = node.get("/metrics", name).text
        return sum(map(float, re.findall(rf'runs_total{{cache="{tier}"}} (\S+)', text)))

    for name, tier in [(FIRST, "compiled"), (LAST, "disk")]:
        before = count(name, tier)
        node.client(name).softmax(np.ones((3, 5), np.float32))
        assert count(name, tier) == before + 1


@pytest.mark.parametrize("path", ["/v1/replicas", "/metrics", "/v1/device"])
@pytest.mark.parametrize("authorization", ["", "Bearer wrong"])
def test_the_token_is_needed(node, path, authorization):
    reply = node.http.get(node.url + path, headers={"authorization": authorization})
    assert_error(reply, 401, "unauthorized")
    assert "kernelserve-" not in str(reply.headers.items())


def test_health_needs_no_token_and_tells_nothing(node):
    probe = {"authorization": "", "kernelserve-replica": FIRST, "kernelserve-probe": FIRST}
    reply = node.http.get(f"{node.url}/readyz", headers=probe)
    assert reply.json() == {"ready": True}
    assert "cpu" not in reply.headers.values()


def test_limits_are_told_in_the_usual_words(node):
    with pytest.raises(LimitExceeded, match="--max-body-bytes"):
        node.client().softmax(np.ones(4 << 20, np.float32))
    many = {f"h{number}": "x" for number in range(300)}
    assert_error(node.http.get(f"{node.url}/v1/device", headers=many), 413, "limit_exceeded")


def test_one_scrape_has_every_replicas_metrics(node):
    with node.client(LAST) as ks, ks.put(np.ones(5, np.float32)):
        families = list(text_string_to_metric_families(node.get("/metrics").text))
    values = {f.name: {s.labels["replica"]: s.value for s in f.samples} for f in families}
    assert len(values) == len(families)
    assert values["kernelserve_replica_up"] == {FIRST: 1, DEAD: 0, LAST: 1}
    assert values["kernelserve_resident_bytes"] == {FIRST: 0, LAST: 20}
    assert "replica=" not in node.get("/metrics", LAST).text


def test_the_log_names_the_replica_and_the_callers_real_address(node):
    transport = httpx.HTTPTransport(verify=node.trust, local_address="127.0.0.2")
    headers = {"x-request-id": "mine", "x-forwarded-for": "192.0.2.1", "kernelserve-replica": LAST}
    with httpx.Client(transport=transport, headers=headers, timeout=60) as other:
        other.get(f"{node.url}/v1/device")
    eventually(lambda: '"mine"' in node.log)
    (line,) = (event for event in node.events() if event.get("request_id") == "mine")
    assert (line["client"], line["replica"], line["status"]) == ("127.0.0.2", LAST, 401)
    assert TOKEN not in node.log


def test_no_other_user_can_reach_a_replica_or_read_the_token(node):
    pid = node.pid(0)
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            held.add(os.readlink(descriptor))
    ports = [row.split() for row in Path("/proc/net/tcp").read_text().splitlines()]
    assert not held & {f"socket:[{row[9]}]" for row in ports}
    assert stat.S_IMODE(private_folder(node).stat().st_mode) == 0o700
    for child in children(node.process.pid, b""):
        with suppress(OSError):
            assert TOKEN.encode() not in Path(f"/proc/{child}/cmdline").read_bytes()


def test_the_unix_socket_is_balanced_and_each_replicas_shares_memory(node):
    x = np.arange(1 << 16, dtype=np.float32).reshape(256, 256)
    for name, replicas, shares in [("s", {FIRST, LAST}, False), ("s.2", {LAST}, True)]:
        assert stat.S_IMODE((node.folder / name).stat().st_mode) == 0o600
        with Client(f"unix://{node.folder / name}", TOKEN) as ks:
            assert {ks.device()["replica"] for _ in range(8)} == replicas
            np.testing.assert_array_equal(ks.reduce(x, "max", axes=1), x.max(1))
            shared = re.findall(
                r"^kernelserve_shared_bytes\S+ (\S+)", node.get("/metrics").text, re.M
            )
            assert any(map(float, shared)) == shares


def test_a_replica_that_dies_is_started_again_while_the_other_serves(node):
    (node.folder / "token").unlink()  # It was read once.
    with node.client(FIRST) as first, node.client() as ks:
        kept, victim = first.put(np.ones(3)), node.pid(2)
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: not is_running(victim))
        assert all(ks.device()["device"] == "cpu" for _ in range(8))
        eventually(lambda: node.readiness() == [True, False, True], PATIENCE_S)
        assert node.client(LAST).device()["replica"] == LAST
        assert kept.numpy().tolist() == [1, 1, 1]
        kept.free()
    assert node.pid(2) != victim
    eventually(lambda: f"{LAST} starts again in 0.5 s: it was ended by signal 9" in node.log)


def test_the_pause_grows_while_a_replica_keeps_failing(node):
    def pauses():
        return re.findall(rf"{DEAD} starts again in (\S+) s: cannot open device", node.log)

    eventually(lambda: len(pauses()) >= 3, PATIENCE_S)
    assert pauses()[:3] == ["0.5", "1", "2"]


def test_haproxy_is_started_again_and_no_tensor_is_lost(node):
    with node.client() as ks, ks.put(np.ones(3)) as kept:
        (balancer,) = children(node.process.pid, b"haproxy")
        os.kill(balancer, signal.SIGKILL)
        eventually(lambda: not is_running(balancer))
        assert kept.numpy().tolist() == [1, 1, 1]


def test_origins_are_checked_and_sigterm_drains_every_replica(start_server, tmp_path):
    path, roomless = tmp_path / "s", tmp_path / ("long" * 30)
    roomless.mkdir()
    server = start_server(
        device="cpu,cpu",
        allow_origin="https://ours.example",
        unix_socket=path,
        env={"TMPDIR": roomless},
    )
    theirs, ours = (
        post(f"{server.url}/v1/reduce", json=SUM, headers={"origin": f"https://{name}.example"})
        for name in ("theirs", "ours")
    )
    assert_error(theirs, 403, "forbidden_origin")
    assert data(ours) == [6]

    family, body = children(server.process.pid, b""), npy(np.ones(1 << 16, np.float32))
    first, second = (
        Wire(server, head("/v1/tensors", len(body), kernelserve_replica=name) + body[:-1])
        for name in NAMES[:2]
    )
    with first, second:
        in_progress(server, 2)
        for _ in range(2):  # As with one device, only SIGINT hurries it.
            server.process.terminate()
            eventually(lambda: is_closed(server.port))
        for wire in (first, second):
            wire.send(body[-1:])
            assert wire.reply().is_success
    assert server.wait() == 0
    assert (len(family), any(map(is_running, family))) == (3, False)
    assert not list(tmp_path.glob("s*"))
    assert not private_folder(server).exists()


def test_no_child_outlives_sigkill_even_if_it_is_stuck(start_server):
    server = start_server(device="cpu,cpu")
    family = children(server.process.pid, b"")
    assert len(family) == 3
    os.kill(children(server.process.pid, b"_serve_parent")[0], signal.SIGSTOP)
    folder = private_folder(server)
    server.process.kill()
    eventually(lambda: not any(map(is_running, family)))
    eventually(lambda: is_closed(server.port))
    shutil.rmtree(folder)


def test_a_node_with_no_working_device_says_why(start_server):
    with pytest.raises(ServerFailed) as failed:
        start_server(device=f"{DEAD_GPU},{DEAD_GPU}")
    last = failed.value.output.splitlines()[-1]
    assert failed.value.code == 1
    assert last.startswith(f"error: no replica started: cannot open device {DEAD_GPU}")


@pytest.mark.parametrize(
    ("flags", "told"),
    [({"host": "0.0.0.0"}, "needs --token"), ({"replica": "mine"}, "--replica names one server")],
)
def test_a_mistake_is_refused_before_any_replica_starts(flags, told, monkeypatch):
    monkeypatch.setattr(balanced.logs, "configure", lambda settings: None)
    with pytest.raises(InvalidRequest, match=told):
        balanced.BalancedServer(Settings(device="cpu,cpu", port=0, token=None, **flags))


def test_without_haproxy_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(haproxy.shutil, "which", lambda *_, **__: None)
    with pytest.raises(InvalidRequest, match="apt-get install haproxy"):
        haproxy.find()
