"""Run cases, several at a time, so that their compiles overlap."""

import time
import traceback
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

import numpy as np

from kernelserve import InvalidRequest, KernelServeError, LimitExceeded, NotFound, OutOfMemory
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
    refusal: str | None = None
    """The service's words, if that is because it would not take a request."""

    @property
    def failed(self) -> bool:
        return bool(self.findings.faults)


def run_case(target: Target, case: Case) -> Verdict:
    probe, start = Probe(target, case.name), time.perf_counter()
    skipped = refusal = None
    try:
        with probe, np.errstate(all="ignore"):
            case.body(probe)
    except Skip as reason:
        skipped = str(reason)
    except KernelServeError as error:
        if _is_refusal(error) and not target.loss:
            skipped, refusal = "the service refused a request", str(error)
        else:
            probe.require(False, f"{type(error).__name__} ({error.code}): {error}")
    except Exception:  # A reply can be so wrong that the case trips over it.
        probe.require(False, f"the case could not go on\n{traceback.format_exc().rstrip()}")
    if not skipped and not probe.findings.checks:
        probe.require(False, "the case checked nothing")
    return Verdict(case.name, probe.findings, time.perf_counter() - start, skipped, refusal)


def _is_refusal(error: KernelServeError) -> bool:
    """One of the service's limits, or what an earlier release lacks, is not the device's fault."""
    is_unable = isinstance(error, InvalidRequest | LimitExceeded | NotFound | OutOfMemory)
    return error.status is not None and (is_unable or error.code == "busy")


def run_cases(target: Target, cases: Iterable[Case], jobs: int) -> Generator[Verdict, None, None]:
    """The verdicts, as they come. Once the service is lost, the rest are skipped."""

    def run(case: Case) -> Verdict:
        if target.loss:
            return Verdict(case.name, Findings(), 0.0, "the service had stopped answering")
        verdict = run_case(target, case)
        target.watch()
        return verdict

    pool = ThreadPoolExecutor(jobs, thread_name_prefix="case")
    try:
        for done in as_completed([pool.submit(run, case) for case in cases]):
            yield done.result()
    finally:
        pool.shutdown(cancel_futures=True)
