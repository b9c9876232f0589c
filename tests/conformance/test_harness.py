"""The harness against a service that misbehaves."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest

from kernelserve import Client, DeviceError
from kernelserve_cli.check import report
from kernelserve_cli.check.case import Case
from kernelserve_cli.check.cases import select
from kernelserve_cli.check.runner import run_case, run_cases
from kernelserve_cli.check.target import Target


@pytest.fixture
def target(cpu_url):
    with Client(cpu_url) as client:
        yield Target.of(client)


def faults(target, pattern):
    (case,) = select([pattern])
    return "\n".join(run_case(target, case).findings.faults)


def test_a_reply_that_breaks_a_case_fails_that_case_alone(target, monkeypatch):
    run = target.client.run

    def without_outputs(request):
        result = run(request)
        result.outputs.clear()
        return result

    monkeypatch.setattr(target.client, "run", without_outputs)
    assert "KeyError: 'y'" in faults(target, "map/abs")


def test_a_service_that_ignores_instances_fails(target, monkeypatch):
    run = target.client.run
    monkeypatch.setattr(
        target.client, "run", lambda request: run(request.model_copy(update={"instance": None}))
    )
    assert "ran in its place" in faults(target, "listed-reduce-1")
    assert "8 instances ran as 1" in faults(replace(target, runs_gpu_kernels=True), "-8x511")


def test_the_cases_after_the_service_has_gone_are_not_tried(target, monkeypatch):
    def gone():
        raise DeviceError("gone")

    def wrong(probe):
        probe.require(False, "wrong")

    def fatal(probe):
        monkeypatch.setattr(target.client, "device", gone)
        gone()

    cases = [Case(f"group/{at}", body) for at, body in enumerate([wrong, fatal, wrong, wrong])]
    verdicts = sorted(run_cases(target, cases, jobs=1), key=lambda verdict: verdict.name)
    assert [verdict.failed for verdict in verdicts] == [True, True, False, False]
    assert "stopped answering" in verdicts[-1].skipped


def test_a_compiler_s_log_leaves_the_report_valid_xml(target):
    def crash(probe):
        raise DeviceError("\x1b[31merror\x1b[0m\0: é", code="compile_failed")

    suite = ElementTree.fromstring(report.junit(target, [run_case(target, Case("a/b", crash))]))
    assert suite.find(".//failure").text.endswith(r"\x1b[31merror\x1b[0m\x00: é")
