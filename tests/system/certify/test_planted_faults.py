"""`check` and `profile` before real HAProxy and three replicas, which have planted faults."""

import json
import shlex
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from kernelserve import Client, InvalidRequest
from kernelserve_cli import build_app
from kernelserve_cli.check import certify, speed
from tests.servers import Server
from tests.service.support import eventually
from tests.system.certify import planted
from tests.system.cluster.balancer import balancer

TOKEN = "s3cret"
NAMES = ("kernelserve-0", "kernelserve-1", "kernelserve-2")
CASE = "layernorm/odd-rows-float32"
BURN_IN = "--burn-in 0.1s"
PROFILE = "profile layernorm --shape 16,4096 --time-limit-s 1e-9"


def kernelserve(line, status):
    environment = {"KERNELSERVE_TOKEN": TOKEN, "KERNELSERVE_URL": None, "COLUMNS": "120"}
    done = CliRunner().invoke(build_app(), line, env=environment, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stdout


class Node(ExitStack):
    def __init__(self, folder, cache_dir):
        super().__init__()
        self.folder, self._cache_dir = folder, cache_dir

    def start(self):
        def replica(name):
            flags = {"device": "cpu", "cache_dir": self._cache_dir, "log_level": "warning"}
            prefix = planted.prefix(self.folder / name)
            return self.enter_context(Server(prefix=prefix, replica=name, token=TOKEN, **flags))

        self.plant("", "", "")
        with ThreadPoolExecutor() as pool:
            self.replicas = list(pool.map(replica, NAMES))
        self.url = self.enter_context(balancer(self.replicas))
        self.client = self.enter_context(Client(self.url, TOKEN))
        self.await_ready(True, True, True)
        return self

    def plant(self, *faults):
        for name, fault in zip(NAMES, faults, strict=True):
            (self.folder / name).write_text(fault)

    def await_ready(self, *wanted):
        eventually(lambda: tuple(r["ready"] for r in self.client.replicas()["replicas"]) == wanted)

    def check(self, flags, status):
        """What it printed, and its report's devices."""
        path = self.folder / "report.json"
        shown = kernelserve(f"check {CASE} --url {self.url} --report {path} {flags}", status)
        return shown, json.loads(path.read_text())["devices"]


@pytest.fixture
def few_speeds(monkeypatch):
    """One test runs them all."""
    monkeypatch.setattr(speed, "TESTS", {"copy": speed.TESTS["copy"]})


@pytest.fixture(scope="module")
def node(tmp_path_factory, cache_dir):
    with Node(tmp_path_factory.mktemp("node"), cache_dir) as node:
        yield node.start()


def verdicts(devices):
    assert [each["replica"] for each in devices] == list(NAMES)
    return [each["verdict"] for each in devices]


def repeat(failure, status):
    program, *words = shlex.split(failure["repeat"])
    assert program == "kernelserve"
    return kernelserve(words, status)


def test_a_slow_one_is_named_by_its_neighbours(node, monkeypatch):
    monkeypatch.setattr(certify, "_SECOND_CHANCES", 0)  # The tests with few speeds have them.
    node.plant("", "slow", "")
    shown, devices = node.check("--speed", status=3)

    assert verdicts(devices) == ["pass", "slow", "pass"]
    # A copy reads and writes 1 MiB, in the planted 1 or 2 ms.
    copies = [each["speed"]["copy"] for each in devices]
    assert copies == pytest.approx([2**21 / 1e6, 2**20 / 1e6, 2**21 / 1e6])
    assert "kernelserve-1 speed/copy: 1.05 GB/s is 50% of its neighbours' median, 2.10" in shown
    assert "SLOW   12 passed, 0 failed, 0 skipped on kernelserve-1" in shown


def test_a_test_that_looks_slow_gets_the_repeats_that_the_others_do_not_need(node, monkeypatch):
    disturbed = iter([5] * 6 + [10])

    def steady(probe, member):
        probe.require(True, "")
        return 10

    def noisy(probe, member):
        return min(steady(probe, member), next(disturbed) if member.replica == NAMES[0] else 10)

    monkeypatch.setattr(speed, "TESTS", {"copy": noisy, "sum": steady})
    _, devices = node.check("--speed", status=0)
    assert devices[0]["measurements"] == {"copy": [5] * 6 + [10], "sum": [10]}


def test_a_neighbour_s_lucky_measurement_makes_none_slow(node, monkeypatch):
    rates = {name: iter([20, 10, 10, 10]) for name in NAMES[:2]} | {NAMES[2]: iter([10] * 4)}

    def measure(probe, member):
        probe.require(True, "")
        return next(rates[member.replica])

    monkeypatch.setattr(speed, "TESTS", {"copy": measure})
    _, devices = node.check("--speed", status=0)
    assert [each["measurements"]["copy"] for each in devices] == [[20, 10], [20, 10], [10, 10]]


@pytest.mark.usefixtures("few_speeds")
def test_one_that_throttles_is_slow_against_its_own_baseline(node, tmp_path):
    alone, old = (
        f"check {CASE} --url {node.url} --replica {NAMES[2]} {BURN_IN}",
        tmp_path / "a b.json",
    )
    node.plant("", "", "")
    kernelserve(f"{alone} --speed --report '{old}'", status=0)
    node.plant("", "", "throttle")
    _, (device,) = node.check(f"--replica {NAMES[2]} {BURN_IN} --baseline '{old}'", status=3)

    (failure,) = device["failures"]
    assert (device["verdict"], failure["test"]) == ("slow", "speed/burn-in")
    assert "50% of the baseline" in repeat(failure, status=3)
    kernelserve(f"{alone} --baseline '{old}' --slow-below 49", status=0)


@pytest.mark.usefixtures("few_speeds")
def test_one_that_is_gone_since_the_baseline_of_this_node_is_lost(node, tmp_path):
    node.plant("", "", "")
    old = tmp_path / "old.json"
    node.check(f"--speed --report {old}", status=0)
    report = json.loads(old.read_text())
    report["devices"].insert(1, report["devices"][0] | {"replica": "kernelserve-7"})
    old.write_text(json.dumps(report))

    _, (*present, gone) = node.check(f"--baseline {old}", status=1)
    assert verdicts(present) == ["pass"] * 3
    assert (gone["replica"], gone["verdict"]) == ("kernelserve-7", "lost")
    with pytest.raises(InvalidRequest, match="no replica 'kernelserve-7'"):
        repeat(gone["failures"][0], status=1)

    node.check(f"--baseline {old} --replica {NAMES[0]}", status=0)
    old.write_text(json.dumps(report | {"node": "http://a-larger-node:8000"}))
    node.check(f"--baseline {old}", status=0)


@pytest.mark.parametrize("only", ["", " --replica kernelserve-3"])
def test_a_service_that_is_down_replaces_the_report_of_its_last_check(tmp_path, only):
    (report := tmp_path / "a.json").write_text("it passed")
    with socket.socket() as unopened:
        unopened.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unopened.getsockname()[1]}"
        kernelserve(f"check --url http://me:secret@{host}{only} --report {report}", status=1)
    (device,) = json.loads(report.read_text())["devices"]
    (failure,) = device["failures"]
    assert (device["device"], device["verdict"]) == (f"http://{host}", "lost")
    assert failure["message"].startswith(f"cannot connect to http://{host}")
    assert failure["repeat"] == f"kernelserve check --url http://{host}{only}"
    assert "secret" not in report.read_text()


@pytest.mark.parametrize("page", [None, "v1/replicas"])
def test_so_does_another_server_at_its_address(tmp_path, page):
    if page:
        (tmp_path / page).parent.mkdir()
        (tmp_path / page).write_text("<h1>It works</h1>")
    files = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), files) as other, ThreadPoolExecutor() as pool:
        pool.submit(other.serve_forever)
        try:
            kernelserve(f"check --url 127.0.0.1:{other.server_port} --report {tmp_path}/a.json", 1)
        finally:
            other.shutdown()
    (device,) = json.loads((tmp_path / "a.json").read_text())["devices"]
    assert device["verdict"] == "lost"


def test_without_speed_none_is_slow_and_nothing_is_left_behind(node):
    node.plant("slow", "", "")
    _, devices = node.check(BURN_IN, status=0)

    assert verdicts(devices) == ["pass"] * 3
    assert [each["speed"] for each in devices] == [{}] * 3
    # A call reads or writes 31 rows of 32 KiB, 4 times for each of 32 results, in 64 steps.
    rates = [each["burn_in"]["samples"][0]["gb_per_s"] for each in devices]
    assert rates == pytest.approx([31 * 2**15 * 2 / 1e6 / ms for ms in (2, 1, 1)])
    for replica in node.replicas:
        with replica.client() as client:
            assert client.device()["resident_tensors"] == 0


def test_one_flipped_bit_is_found_with_its_place(node):
    node.plant("flip", "", "")
    _, devices = node.check(BURN_IN, status=1)

    assert verdicts(devices) == ["wrong", "pass", "pass"]
    (failure,), log = devices[0]["failures"], devices[0]["burn_in"]
    assert f"in 1 of its elements, the worst at {list(planted.FLIPPED)}" in failure["message"]
    assert log["results"] >= 96
    assert log["wrong_results"] == sum(each["wrong_results"] for each in log["samples"]) == 1
    node.plant("flip", "", "")
    again = repeat(failure, status=1)
    assert "WRONG  1 passed, 1 failed" in again
    assert again.index("in 1 of its elements") < again.index("FAILED")  # as soon as it was found


def test_profile_takes_each_replica_only_if_asked(node):
    node.plant("", "slow", "")
    one = json.loads(kernelserve(f"{PROFILE} --url {node.url} --json", status=0))
    each = json.loads(kernelserve(f"{PROFILE} --url {node.url} --each-replica --json", status=0))

    assert [device.keys() - one.keys() for device in each["devices"]] == [{"replica"}] * 3
    times = {device["replica"]: device["results"][0]["kernel_ms"] for device in each["devices"]}
    assert times == dict(zip(NAMES, (1, 2, 1), strict=True))
    with pytest.raises(InvalidRequest, match="nothing to time"):
        kernelserve(f"profile layernorm --shape 0,4 --url {node.url} --each-replica", status=1)


def test_a_replica_that_is_not_there_is_refused(node):
    with pytest.raises(InvalidRequest, match="no replica 'gpu-9'; it has kernelserve-0, "):
        node.check("--replica gpu-9", status=1)


@pytest.mark.usefixtures("few_speeds")
def test_a_slow_one_a_wrong_one_and_one_that_dies_are_each_named(tmp_path, cache_dir):
    with Node(tmp_path, cache_dir) as node:
        node.start().plant("slow", "flip", "die")
        reports = f"--report {tmp_path}/report.xml --report {tmp_path}/report.html"
        shown, devices = node.check(f"--speed {BURN_IN} {reports}", status=1)
        node.await_ready(True, True, False)
        _, afterwards = node.check("", status=1)
        profiled = kernelserve(f"{PROFILE} --url {node.url} --each-replica", status=1)

    assert verdicts(devices) == ["slow", "wrong", "lost"]
    last_lines = [line.split() for line in shown.splitlines()[-3:]]
    assert [(words[0], words[8]) for words in last_lines] == [
        *zip(("SLOW", "WRONG", "LOST"), NAMES, strict=True)
    ]
    suites = ElementTree.parse(tmp_path / "report.xml").getroot()
    failed = {
        f"{case.get('classname')}/{case.get('name')}" for case in suites.iterfind("*/*[failure]")
    }
    assert failed >= {
        "kernelserve-0.speed/copy",
        "kernelserve-1.burn-in/same-bits",
        "kernelserve-2.device/lost",
    }
    for extension in ("json", "xml", "html"):
        text = (tmp_path / f"report.{extension}").read_text()
        assert f"--url {node.url} --replica kernelserve-2" in text
        assert TOKEN not in text

    assert verdicts(afterwards) == ["pass", "pass", "lost"]
    assert [line.split()[1] == "FAILED" for line in profiled.splitlines()[-3:]] == [
        False,
        False,
        True,
    ]
