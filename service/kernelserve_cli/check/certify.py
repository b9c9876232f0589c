"""Take every device through a check, all at once, and give each its verdict.

The devices go through each stage together. So none is timed while another still compiles, and the
burn-in loads the node's power and cooling with all of them.
"""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version

from rich.console import Console

from kernelserve_cli.check import speed
from kernelserve_cli.check.cases import select
from kernelserve_cli.check.examination import BURN_IN_CASE, Examination
from kernelserve_cli.check.plan import Plan
from kernelserve_cli.check.reports.terminal import print_devices
from kernelserve_cli.check.results import BURN_IN, LOST, Failure, Report, rate_text
from kernelserve_cli.check.standards import standard_of
from kernelserve_cli.fleet import Member
from kernelserve_cli.progress import Row, at_once

MOST_JOBS = 16
_SECOND_CHANCES = 3
"""For each speed test, but pooled: noise mostly strikes a few, which then get many."""


class Certification(ExitStack):
    def __init__(self, console: Console, members: Sequence[Member], plan: Plan) -> None:
        super().__init__()
        self._console, self._members, self._plan = console, members, plan
        self._exams = [self.enter_context(Examination(member)) for member in members]
        self._report = Report(
            kernelserve=version("kernelserve"),
            date=datetime.now(UTC).replace(microsecond=0),
            node=members[0].address or socket.gethostname(),
            slow_below=plan.slow_below,
            devices=[exam.report for exam in self._exams],
        )

    def run(self) -> Report:
        plan = self._plan
        self._open()
        self._run_cases()
        if plan.speed:
            self._measure()
        if plan.burn_in_s:
            self._each(partial(Examination.burn_in, seconds=plan.burn_in_s, is_timed=plan.speed))
        self._set_standards()
        for exam in self._exams:
            self._judge(exam)
        return self._report

    def _each(self, stage: Callable[[Examination, Row], None]) -> None:
        live = [exam for exam in self._exams if not exam.loss]
        labels = dict(zip(self._exams, self._report.labels, strict=True))
        at_once(self._console, stage, live, labels)

    def _open(self) -> None:
        plan = self._plan
        shrink = False if plan.full_size else plan.quick or None
        with ThreadPoolExecutor(len(self._exams)) as pool:
            list(pool.map(lambda exam: exam.open(shrink), self._exams))
        for exam in self._exams:
            if plan.baseline and not exam.loss:
                plan.baseline.of(exam.report)  # One of another device is refused before any work.
        print_devices(self._console, self._report, [exam.loss for exam in self._exams])

    def _run_cases(self) -> None:
        """Each device starts elsewhere, so that most find their kernels in the shared cache."""
        cases, count = select(self._plan.patterns, quick=self._plan.quick), len(self._exams)
        jobs = self._plan.jobs or min(max((os.cpu_count() or 1) // count, 1), MOST_JOBS)
        firsts = {exam: at * len(cases) // count for at, exam in enumerate(self._exams)}
        self._each(lambda exam, row: exam.run_cases(row, cases, jobs, firsts[exam]))

    def _measure(self) -> None:
        """Noise may lower one device's rate or raise another's, so all repeat a slow test."""
        tests = list(speed.TESTS)
        runs_left = (1 + _SECOND_CHANCES) * len(tests)
        while 0 < len(tests) <= runs_left:
            runs_left -= len(tests)
            self._each(partial(Examination.measure, tests=tests))
            self._set_standards()
            slow = {test for e in self._exams if not e.loss for test in self._slow_tests(e)}
            tests = [test for test in tests if test in slow]

    def _set_standards(self) -> None:
        node, baseline = self._report.devices, self._plan.baseline
        for exam in self._exams:
            found = {t: standard_of(exam.report, t, node, baseline) for t in exam.judged_tests}
            exam.report.standards = {test: each for test, each in found.items() if each}

    def _slow_tests(self, exam: Examination) -> list[str]:
        return [test for test in exam.report.speed if self._report.is_slow(exam.report, test)]

    def _judge(self, exam: Examination) -> None:
        report = exam.report
        report.failures = list(self._failures(exam))
        if exam.loss:
            report.verdict = "lost"
        elif any(case.failed for case in report.cases):
            report.verdict = "wrong"
        elif report.failures:
            report.verdict = "slow"

    def _failures(self, exam: Examination) -> Iterator[Failure]:
        plan, report, alone = self._plan, exam.report, [exam.member]
        # Speeds and the burn-in follow some cases. A few will do.
        briefly = partial(
            replace(plan, quick=plan.quick or not plan.patterns).command, patterns=plan.patterns
        )
        if exam.loss:
            repeat = plan.command(
                alone, plan.patterns, speed=plan.speed, burn_in=bool(plan.burn_in_s)
            )
            yield Failure(test=LOST, message=exam.loss, repeat=repeat)
        for case in report.cases:
            if case.failed:
                is_speed, is_burn_in = case.name.startswith("speed/"), case.name == BURN_IN_CASE
                if is_speed or is_burn_in:
                    repeat = briefly(alone, speed=is_speed, burn_in=is_burn_in)
                else:
                    repeat = plan.command(alone, [case.name])
                yield Failure(test=case.name, message=case.findings.faults[0], repeat=repeat)
        for test in self._slow_tests(exam):
            standard = report.standards[test]
            is_by_baseline = standard.source == "baseline"
            whose = "the baseline" if is_by_baseline else "its neighbours' median"
            rate, wanted = map(rate_text, (report.speed[test], standard.gb_per_s))
            message = f"{rate} GB/s is {report.share(test):.0%} of {whose}, {wanted}"
            members = alone if is_by_baseline else self._members
            repeat = briefly(members, speed=True, burn_in=test == BURN_IN)
            yield Failure(test=f"speed/{test}", message=message, repeat=repeat)
