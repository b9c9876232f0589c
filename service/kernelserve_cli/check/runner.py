"""Run cases, several at a time, so that their compiles overlap."""

import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

import numpy as np

from kernelserve import KernelServeError
from kernelserve_cli.check.case import Case
from kernelserve_cli.check.probe import Findings, Probe, Skip
from kernelserve_cli.check.target import Target


@dataclass(frozen=True, slots=True)
class Verdict:
    name: str
    findings: Findings
    seconds: float
    skipped: str | None = None
    """Why the case did not run."""

    @property
    def failed(self) -> bool:
        return bool(self.findings.faults)


def run_case(target: Target, case: Case) -> Verdict:
    probe, skipped, start = Probe(target, case.name), None, time.perf_counter()
    try:
        with probe, np.errstate(all="ignore"):
            case.body(probe)
    except Skip as reason:
        skipped = str(reason)
    except KernelServeError as error:
        probe.require(False, f"{type(error).__name__} ({error.code}): {error}")
    except Exception:  # A reply can be so wrong that the case trips over it.
        probe.require(False, f"the case could not go on\n{traceback.format_exc().rstrip()}")
    if not skipped and not probe.findings.checks:
        probe.require(False, "the case checked nothing")
    return Verdict(case.name, probe.findings, time.perf_counter() - start, skipped)


def run_cases(target: Target, cases: Iterable[Case], jobs: int) -> Iterator[Verdict]:
    """The verdicts, as they come. Once a failure has ended the service, the rest are skipped."""
    is_gone = threading.Event()

    def run(case: Case) -> Verdict:
        if is_gone.is_set():
            return Verdict(case.name, Findings(), 0.0, "the service had stopped answering")
        verdict = run_case(target, case)
        if verdict.failed and not target.answers():
            is_gone.set()
        return verdict

    pool = ThreadPoolExecutor(jobs, thread_name_prefix="case")
    try:
        for done in as_completed([pool.submit(run, case) for case in cases]):
            yield done.result()
    finally:
        pool.shutdown(cancel_futures=True)
