"""A verdict on each variant of a caller's program.

Every run has new data and is checked in full, the timed ones too. So there is no run in which a
kernel could do less than its work, and no answer that it could keep for the next.
"""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from statistics import fmean, median
from typing import Any, NamedTuple

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.replies import Evaluation, Verdict
from kernelserve_api.requests.program_parts import Value
from kernelserve_api.requests.programs import EvaluateRequest
from kernelserve_kernels.engine.builder import Checkpoint, Resolve
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.engine.run import DeviceTensor
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.jit.custom.builds import Build
from kernelserve_kernels.judge.arena import POISONS, offsets
from kernelserve_kernels.judge.checks import (
    Checker,
    Errors,
    Finding,
    Target,
    default_atol,
    default_rtol,
)
from kernelserve_kernels.judge.data import Stress, added_rtol
from kernelserve_kernels.judge.oracle import Oracle
from kernelserve_kernels.judge.session import Facilities, Session, passed
from kernelserve_kernels.judge.tensors import Tensors
from kernelserve_kernels.planners.gathers import gather
from kernelserve_kernels.profiler.bench import MIN_REPEATS, REPEAT_FOR_S, Bench, Steps
from kernelserve_kernels.sandbox.orders import Run

TIMED_RUNS = 7

_REFERENCE = "reference"
_FEW, _SURVEYS = 4, 3


class _Trial(NamedTuple):
    number: int
    """It chooses the data, so every variant gets the same."""
    label: str
    stress: Stress | None = None
    order: Run = Run()

    @property
    def poisons(self) -> tuple[int, ...]:
        """Its own first."""
        return POISONS[::-1] if self.number == 1 else POISONS


class _Record:
    """What a variant's trials have shown so far."""

    def __init__(self) -> None:
        self.errors: dict[str, list[Errors]] = {}
        self.rms: dict[str, float] = {}
        self.times: list[float] = []
        self.reference_times: list[float] = []
        self.printed: str | None = None

    def accuracy(self) -> dict[str, float]:
        if not self.errors:
            return {}
        biases = [fmean(each.bias for each in errors) for errors in self.errors.values()]
        biases += [fmean(each.outward_bias for each in errors) for errors in self.errors.values()]
        worst = max(each.max_abs_error for errors in self.errors.values() for each in errors)
        return {"max_abs_error": worst, "bias": max(biases, key=abs)}


@contextmanager
def blaming_reference() -> Iterator[None]:
    """A reference that fails is a bad request, and no verdict on the program."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"reference: {error}", code=error.code, field=_REFERENCE) from None


class Evaluating:
    """Making one validates the request, and uses neither a compiler nor the device."""

    def __init__(
        self,
        facilities: Facilities,
        request: EvaluateRequest,
        resolve: Resolve,
        checkpoint: Checkpoint,
    ) -> None:
        self._facilities, self._request, engine = facilities, request, facilities.engine
        self.tensors = tensors = Tensors(engine, request, resolve, checkpoint)
        self._oracle = Oracle(engine, request.expected, tensors, checkpoint)
        shared = passed(tensors, request.launches)
        scratch = tensors.outputs.keys() - request.checked
        self._traffic = sum(x.nbytes for name, x in shared.items() if name not in scratch)
        self._is_timed = facilities.workers.on_gpu
        # With no traffic to empty the caches, it always does so itself, as a worker does.
        self.bench = Bench(engine, 0 if self._is_timed else math.inf)
        self._checker = Checker(engine, self.bench)
        _, self.arena_bytes = offsets(shared)
        if request.reference:
            self.arena_bytes += offsets(passed(tensors, request.reference.launches))[1]
        # The traffic is for the copy that is timed, or for that of a wrong output.
        self.peak_bytes = tensors.peak_bytes + self.arena_bytes + self._traffic
        self.peak_bytes += self.bench.ballast_bytes

        self._deadline = time.monotonic() + request.time_limit_s
        self._verdicts: list[Verdict] = []
        self._was_cut_short = False
        self._rival_ms: tuple[float, float | None] | None = None

    @property
    def is_out_of_time(self) -> bool:
        return bool(self._verdicts) and time.monotonic() > self._deadline

    def judge(
        self, defines: Mapping[str, Value], build: Build, reference: Build | None
    ) -> Steps[None]:
        record = _Record()
        yield "wait"
        try:
            outcome = yield from self._try(defines, build, reference, record)
        except InvalidRequest as error:
            outcome = self._failure(error)
        kernels, printed = list(build.kernels.values()), record.printed or ""
        details = {"kernels": kernels, "printed": printed, **record.accuracy(), **outcome}
        self._verdicts.append(Verdict(defines=dict(defines), **details))

    def reject(self, defines: Mapping[str, Value], error: InvalidRequest) -> None:
        """For a variant that did not compile."""
        self._verdicts.append(Verdict(defines=dict(defines), **self._failure(error)))

    def report(self) -> Evaluation:
        ranked = sorted(self._verdicts, key=lambda v: (v.status != "passed", v.kernel_ms or 0))
        return Evaluation(
            status=ranked[0].status,
            message=ranked[0].message,
            device=self._facilities.engine.device.facts.name,
            seed=self.tensors.seed,
            complete=len(ranked) == self._request.variant_count and not self._was_cut_short,
            results=ranked,
        )

    def _failure(self, error: InvalidRequest) -> dict[str, Any]:
        if error.field == _REFERENCE or not error.code.startswith("kernel_"):
            raise error
        return {"status": error.code.removeprefix("kernel_"), "message": error.message}

    def _try(
        self, defines: Mapping[str, Value], build: Build, right: Build | None, record: _Record
    ) -> Steps[dict[str, Any]]:
        request, parts = self._request, (self._facilities, self.tensors)
        with ExitStack() as sessions:
            session = Session(*parts, request.launches, defines, build, request.timeout_s)
            sessions.enter_context(session)
            reference = None
            if request.reference and right:
                launches, values = request.reference.launches, request.reference_defines
                with blaming_reference():
                    reference = Session(*parts, launches, values, right, request.timeout_s)
                sessions.enter_context(reference)
            yield from self.tensors.upload(self.bench)
            yield from self._survey(record)
            findings: list[Finding] = []
            for trial in self._trials():
                if findings := (yield from self._run(trial, session, reference, record)):
                    break
            problems = list(dict.fromkeys(finding.problem for finding in findings))
            if "out_of_bounds" not in problems:  # It may have hit the worker's own memory too.
                yield from session.close()
            if reference:
                yield from reference.close()
        if findings:
            message = f"{'; '.join(finding.message for finding in findings)}, {trial.label}"
            return {"status": "wrong", "message": message, "problems": problems}
        speed = (yield from self._speed(record)) if self._is_timed else {}
        return {"status": "passed", "message": f"right in {trial.number + 1} runs", **speed}

    def _survey(self, record: _Record) -> Steps[None]:
        """A lone sum can be near zero by chance, which makes its rounding no smaller."""
        outputs = self.tensors.outputs
        lone = [name for name in self._request.expected if math.prod(outputs[name].shape) < _FEW]
        for number in range(_SURVEYS if lone and self._request.random_inputs else 0):
            yield from self.tensors.draw(self.bench, -1 - number)
            values = yield from self._oracle.values(self.bench)
            for name in lone:
                rms = yield from self._checker.rms(values[name])
                record.rms[name] = max(rms, record.rms.get(name, 0))

    def _trials(self) -> Iterator[_Trial]:
        request, number = self._request, 0
        for number in range(max(request.trials, len(POISONS))):
            if number >= len(POISONS) and time.monotonic() > self._deadline:
                self._was_cut_short, number = True, number - 1
                break
            yield _Trial(number, f"in trial {number + 1}")
        for stress in Stress if request.stress else ():
            yield _Trial(number := number + 1, f"on data with {stress}", stress)
        # A given input does not change, so what a kernel has kept of it must go.
        is_given = bool(passed(self.tensors, request.launches).keys() & request.given_inputs)
        is_given |= any(math.prod(fill.shape) > 1 for fill in self.tensors.fills.values())
        order = Run(evicts=True, reloads=is_given or not request.random_inputs)
        enough = time.monotonic() + REPEAT_FOR_S
        for done in range(TIMED_RUNS if self._is_timed else 0):
            if done < MIN_REPEATS or time.monotonic() < enough:
                yield _Trial(number := number + 1, "in a timed run", order=order)

    def _run(
        self, trial: _Trial, session: Session, reference: Session | None, record: _Record
    ) -> Steps[list[Finding]]:
        bench, checker, (poison, other) = self.bench, self._checker, trial.poisons
        yield from self.tensors.draw(bench, trial.number, trial.stress)
        if reference:
            with blaming_reference():  # What neither of them writes then differs.
                reference_ms = yield from reference.run(bench, other, trial.order)
            record.reference_times += [reference_ms] * trial.order.evicts
            values = {name: reference.arena.tensors[name] for name in self._request.checked}
        else:
            values = yield from self._oracle.values(bench)
        targets = {}
        for name, tensor in values.items():
            targets[name] = yield from self._target(name, tensor, trial, record)

        earlier = record.printed
        try:
            kernel_ms = yield from session.run(bench, poison, trial.order)
        finally:
            record.printed = session.printed
        record.times += [kernel_ms] * trial.order.evicts
        errors, findings = yield from checker.audit(session.arena, session.inputs, targets, poison)
        wrong = {name: targets[name] for name, each in errors.items() if each.mismatches}
        if wrong or not trial.stress:
            for name, each in errors.items():
                record.errors.setdefault(name, []).append(each)
        if not (wrong or findings or earlier is None):
            record.printed = earlier
        return (yield from self._diagnose(session, wrong, poison, other)) + findings

    def _target(
        self, name: str, values: DeviceTensor, trial: _Trial, record: _Record
    ) -> Steps[Target]:
        request, dtype = self._request, self.tensors.outputs[name].dtype
        rtol = default_rtol(dtype) if request.rtol is None else request.rtol
        if rtol and request.rtol is None:
            randoms = request.random_inputs.values()
            rtol += max((added_rtol(x, trial.stress) for x in randoms), default=0)
        if request.atol is not None or not rtol:
            return Target(values, rtol, request.atol or 0.0)
        rms = yield from self._checker.rms(values)
        if trial.stress is not Stress.TINY:
            rms = max(rms, record.rms.get(name, 0))
        if not trial.stress:
            record.rms[name] = rms
        return Target(values, rtol, default_atol(dtype, rtol, rms))

    def _diagnose(
        self, session: Session, wrong: Mapping[str, Target], poison: int, other: int
    ) -> Steps[list[Finding]]:
        """A run under the other poison tells an unwritten element from one that only looks so."""
        checker, outputs = self._checker, session.arena.tensors
        first, findings = {}, []
        for name in wrong:
            first[name] = yield from checker.copy(outputs[name])
        if poisoned := wrong.keys() - self.tensors.fills.keys():
            yield from session.run(self.bench, other, Run())
        for name, target in wrong.items():
            runs = {poison: first[name], other: outputs[name]} if name in poisoned else {}
            found = yield from checker.diagnose(name, target, first[name], runs)
            findings += found or [Finding("mismatch", f"{name} is just beyond the tolerance")]
        return findings

    def _speed(self, record: _Record) -> Steps[dict[str, float | None]]:
        if self._rival_ms is None:
            plan = Plan(self._facilities.engine.device.facts)
            gather(plan, View.of(plan.allocate("x", DType.UINT32, (self._traffic // 8 + 1,))))
            copy, bench = Routine(plan), self.bench
            yield bench.cold([copy, *bench.routines])
            yield from bench.set_up()
            self._rival_ms = (
                (yield from bench.time(copy, {})),
                (yield from self._oracle.time(bench)),
            )
            bench.release()
        copy_ms, rival_ms = self._rival_ms
        rival_ms = median(record.reference_times) if record.reference_times else rival_ms
        kernel_ms = max(median(record.times), 1e-6)
        return {
            "kernel_ms": kernel_ms,
            "gb_per_s": self._traffic / kernel_ms / 1e6,
            "copy_share": copy_ms / kernel_ms,
            "speedup": rival_ms and rival_ms / kernel_ms,
        }
