"""The harness against a service that misbehaves."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from kernelserve import Client, DeviceError, Unavailable
from kernelserve_api.errors import error_from_json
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


def test_a_service_that_has_started_again_is_lost_though_no_case_failed(target):
    target.witness = target.client.put([0])

    def restart(probe):
        target.witness.free()
        probe.require(True, "")

    verdicts = run_cases(target, [Case(f"group/{at}", restart) for at in range(2)], jobs=1)
    assert sorted(bool(verdict.skipped) for verdict in verdicts) == [False, True]
    assert "restarts" in target.loss


def test_a_service_that_hangs_is_waited_for_once(target, monkeypatch):
    calls = []

    def hang(call):
        calls.append(call)
        raise Unavailable("it timed out", code="timeout")

    def body(probe):
        probe.put(np.ones(1))
        monkeypatch.setattr(target.client._sender, "send", hang)
        probe.check("softmax", x=np.ones(1))

    verdicts = run_cases(target, [Case(f"group/{at}", body) for at in range(2)], jobs=1)
    assert sorted(verdict.failed for verdict in verdicts) == [False, True]
    assert (len(calls), target.loss) == (1, "it stopped answering: it timed out")


@pytest.mark.parametrize(
    ("code", "status", "is_refusal"),
    [
        *[("limit_exceeded", 413, True), ("out_of_memory", 507, True), ("busy", 503, True)],
        *[("invalid_request", 422, True), ("not_found", 404, True)],  # from an earlier release
        *[("compile_failed", 500, False), ("device_error", 500, False), ("not_ready", 503, False)],
    ],
)
def test_a_refusal_is_not_a_wrong_answer_and_hides_none(code, status, is_refusal, target):
    def body(is_right, probe):
        probe.require(is_right, "wrong")
        raise error_from_json({"error": "no", "code": code}, status)

    right, wrong = (run_case(target, Case("a/b", partial(body, each))) for each in (True, False))
    assert (right.failed, right.refusal) == ((False, "no") if is_refusal else (True, None))
    assert wrong.failed
