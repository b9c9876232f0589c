"""One device's way through a check. Whatever happens to it, it ends with a report."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial

import numpy as np

from kernelserve import KernelServeError, OutOfMemory
from kernelserve_cli.check import burn_in, speed
from kernelserve_cli.check.case import Case
from kernelserve_cli.check.probe import Probe
from kernelserve_cli.check.reports.terminal import print_failure
from kernelserve_cli.check.results import BURN_IN, BurnIn, DeviceReport, rate_text
from kernelserve_cli.check.runner import run_case, run_cases
from kernelserve_cli.check.target import Target
from kernelserve_cli.fleet import Member
from kernelserve_cli.progress import Row

BURN_IN_CASE = f"{BURN_IN}/same-bits"

_DRIVERS = {"hip_version": "HIP", "cuda_version": "CUDA"}
_WATCH_S = 5
_HOST = threading.Lock()
"""Measurements that need the host's cores or its bus take turns, or they would slow each other."""


class Examination(ExitStack):
    def __init__(self, member: Member) -> None:
        super().__init__()
        self.member = member
        self.report = DeviceReport(
            device=member.device, replica=member.replica, verdict="pass", speed={}
        )
        self._target: Target | None = None
        self._failure: str | None = None

    @property
    def loss(self) -> str | None:
        return self._target.loss if self._target else self._failure

    @property
    def target(self) -> Target:
        assert self._target
        return self._target

    @property
    def judged_tests(self) -> list[str]:
        """Transfers to the host's own memory time only the wire, which is not the device's."""
        return [
            test
            for test in self.report.speed
            if not (test in speed.TRANSFERS and self.target.is_on_host)
        ]

    def open(self, shrink: bool | None) -> None:
        try:
            client = self.enter_context(self.member.client())
            target, fingerprint = Target.of(client, shrink=shrink), client.cache()["compiler"]
            with suppress(OutOfMemory):  # Most cases need no room for resident tensors.
                target.witness = client.put(np.zeros(1, np.uint8))
        except KernelServeError as error:
            self._failure = str(error)
            return
        self.callback(self._free_witness)
        self.callback((is_over := threading.Event()).set)
        threading.Thread(target=_keep_watch, args=(target, is_over), daemon=True).start()
        self._target, report, facts = target, self.report, target.facts
        report.device, report.facts = target.name, dict(facts)
        report.sizes = "small" if target.shrinks else "full"
        drivers = (f"{name} {facts[key]}" for key, name in _DRIVERS.items() if key in facts)
        report.driver = next(drivers, None)
        # A GPU's fingerprint is its target, its compiler, the version, and then flags.
        report.compiler = facts.get("compiler") or " ".join(fingerprint.split()[1:3])

    def run_cases(self, row: Row, cases: Sequence[Case], jobs: int, first: int = 0) -> None:
        """Starting at the case `first`. A log gets a line for each tenth."""
        verdicts, total = {}, len(cases)
        row.show(0, total, "")
        with closing(run_cases(self.target, [*cases[first:], *cases[:first]], jobs)) as results:
            for done, verdict in enumerate(results, 1):
                verdicts[verdict.name] = verdict
                if verdict.failed:
                    print_failure(row.console, verdict, row.prefix)
                is_tenth = done % max(total // 10, 1) == 0
                row.show(done, total, verdict.name, log=f"{done}/{total} cases" * is_tenth)
        self.report.cases += [verdicts[case.name] for case in cases]

    def measure(self, row: Row, tests: Sequence[str]) -> None:
        def body(test: str, probe: Probe) -> None:
            rate = speed.TESTS[test](probe, self.member)
            if not probe.findings.faults:
                (rates := self.report.measurements.setdefault(test, [])).append(rate)
                self.report.speed[test] = max(rates)

        for done, test in enumerate(tests):
            with _HOST if self.target.is_on_host or test in speed.TRANSFERS else nullcontext():
                row.show(done, len(tests), f"speed/{test}")
                if self.loss:
                    return
                self._run(row, f"speed/{test}", partial(body, test))
        row.show(len(tests), len(tests), "speed", log=f"{len(tests)}/{len(tests)} speeds")

    def burn_in(self, row: Row, seconds: float, *, is_timed: bool) -> None:
        log, total, shown, has_warned = BurnIn(), math.ceil(seconds), 0, False

        def tell(faults: list[str], now: float, rate: float) -> None:
            nonlocal shown, has_warned
            if faults and not has_warned:  # The end may be hours away, or never come.
                row.console.out(row.prefix + faults[0], style="red")
                has_warned = True
            if (done := min(int(now), total)) > shown:
                state = f"{rate_text(rate)} GB/s, {log.wrong_results:,} wrong"
                is_tenth = done * 10 // total > shown * 10 // total
                line = f"{done}/{total} s of burn-in: {state}" * is_tenth
                row.show(shown := done, total, f"burn-in: {state}", log=line)

        def body(probe: Probe) -> None:
            exercises = []
            for exercise in burn_in.prepare(probe):
                row.show(0, total, "preparing the burn-in")
                exercises.append(exercise)
            if not probe.findings.faults:
                self.report.burn_in = log
                burn_in.burn(probe, exercises, seconds, log, partial(tell, probe.findings.faults))
                row.show(total, total, f"burn-in: {log.wrong_results:,} wrong")
                if is_timed:
                    self.report.speed[BURN_IN] = burn_in.sustained_rate(log)

        self._run(row, BURN_IN_CASE, body)

    def _free_witness(self) -> None:
        if self.target.witness and not self.loss:
            with suppress(KernelServeError):
                self.target.witness.free()

    def _run(self, row: Row, name: str, body: Callable[[Probe], None]) -> None:
        verdict, cases = run_case(self.target, Case(name, body)), self.report.cases
        self.target.watch()
        if verdict.failed:
            print_failure(row.console, verdict, row.prefix)
        names = [case.name for case in cases]
        if name not in names:
            cases.append(verdict)
        elif verdict.failed:
            cases[names.index(name)] = verdict


def _keep_watch(target: Target, is_over: threading.Event) -> None:
    """Or the witness could expire while its device waits for the others."""
    while not is_over.wait(_WATCH_S):
        target.watch()
