"""`check` on a service that is in use: it has limits of its own, and outlives the command."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from kernelserve_cli.check import examination
from kernelserve_cli.fleet import Member
from tests.servers import Server, clean_environment
from tests.service.support import eventually
from tests.system.certify import planted
from tests.system.certify.test_planted_faults import CASE, TOKEN, kernelserve


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache_dir):
    (fault := tmp_path_factory.mktemp("limited") / "fault").write_text("")
    flags = {"device": "cpu", "cache_dir": cache_dir, "token": TOKEN, "max_work_bytes": "4MiB"}
    with Server(prefix=planted.prefix(fault), **flags) as server:
        yield server


def test_a_refused_case_blames_no_device_and_is_no_success(server, tmp_path):
    reports = " ".join(f"--report {tmp_path}/a.{kind}" for kind in ("json", "xml", "html"))
    shown = kernelserve(
        f"check {CASE} instances/reference-4000x2000 --url {server.url} {reports}", status=1
    )

    assert "1 passed, 0 failed, 1 skipped on cpu" in shown
    assert "INCOMPLETE" in shown
    assert shown.endswith("(--max-work-bytes)\n")
    (device,) = json.loads((tmp_path / "a.json").read_text())["devices"]
    assert (device["verdict"], device["failures"]) == ("pass", [])
    suite = ElementTree.parse(tmp_path / "a.xml").find("testsuite")
    assert (suite.get("errors"), suite.get("failures")) == ("1", "0")
    assert "but the check is incomplete" in (tmp_path / "a.html").read_text()


def test_a_burn_in_fits_its_calls_to_the_limits(server, tmp_path):
    kernelserve(f"check {CASE} --url {server.url} --burn-in 0.01s --report {tmp_path}/a.json", 0)
    (device,) = json.loads((tmp_path / "a.json").read_text())["devices"]
    assert device["burn_in"]["results"] >= 3  # One result moves nearly all of the 4 MiB.


def test_an_interrupted_burn_in_leaves_no_tensor_and_no_report(server, tmp_path):
    """SIGTERM takes the way of Ctrl-C."""
    line = f"-m kernelserve_service check {CASE} --url {server.url} --burn-in 10m --report a.json"
    with (
        server.client() as client,
        subprocess.Popen(
            [sys.executable, *line.split()],
            env=clean_environment({"KERNELSERVE_TOKEN": TOKEN}),
            cwd=tmp_path,
            stdout=subprocess.DEVNULL,
        ) as command,
    ):
        try:
            eventually(lambda: client.device()["resident_tensors"] >= 9, 180)
        finally:
            command.terminate()
        assert command.wait() == 130
        assert client.device()["resident_tensors"] == 0
    assert list(tmp_path.iterdir()) == []


def test_a_device_that_waits_for_the_others_is_still_watched(server, monkeypatch):
    """The same calls keep its witness from expiring."""
    monkeypatch.setattr(examination, "_WATCH_S", 0.01)
    with examination.Examination(Member("cpu", "one", server.url, TOKEN)) as exam:
        exam.open(shrink=True)
        exam.target.witness.free()
        eventually(lambda: exam.loss)
