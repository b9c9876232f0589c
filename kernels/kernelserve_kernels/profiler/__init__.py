"""Check and time each instance on one problem, and make the best the node's default."""

import fnmatch
import logging
import math
import re
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress

from kernelserve_api import replies
from kernelserve_api.errors import DeviceError, InvalidRequest, LimitExceeded, brief
from kernelserve_api.instances import LayernormInstance
from kernelserve_api.requests import ProfileRequest
from kernelserve_kernels.devices.base import Memory
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.builder import Checkpoint, carry_on, count_functions
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.ir.arithmetic import Arithmetic
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Map
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.operations import plan_views
from kernelserve_kernels.operations.workspace import Workspace
from kernelserve_kernels.planners.gathers import fill, gather
from kernelserve_kernels.planners.registry import planner_for, solve
from kernelserve_kernels.profiler.bench import Bench, Need, Steps
from kernelserve_kernels.profiler.workload import Workload
from kernelserve_kernels.reference import Expected, compare

_log = logging.getLogger(__name__)


class Profiler:
    """Making one validates the request, and uses neither a compiler nor the device."""

    def __init__(
        self, engine: Engine, request: ProfileRequest, checkpoint: Checkpoint = carry_on
    ) -> None:
        self._engine, self._request = engine, request
        self._workload = workload = Workload(request)
        default = self._plan(None)
        if default.problem is None or 0 in request.shape:
            message = f"shape is {list(request.shape)}, which leaves nothing to time"
            raise InvalidRequest(message, field="shape")
        self._default, self._key = default.instance, default.problem.tuning_key
        planner = planner_for(type(default.problem), default.facts)
        candidates = [default.instance, *planner.candidates(default.problem, default.facts)]
        known = [*candidates, *planner.instances()]
        names = dict.fromkeys(self._expanded(request.instances or candidates, known, checkpoint))
        functions = count_functions(workload.request)
        views, plan_bytes = self._workspace(workload.tensors).views, 0
        routines: dict[str, Routine] = {}
        for plan in map(self._plan, names):
            routines[plan.instance] = routine = Routine(plan, views, functions)
            checkpoint(plan_bytes := plan_bytes + routine.nbytes)
        self._candidates = list(routines.values())
        if request.save:
            engine.tuning.check_writable()

        inputs, outputs = workload.tensors, default.outputs
        input_bytes = sum(tensor.nbytes for tensor in inputs.values())
        self._traffic = input_bytes + sum(tensor.nbytes for tensor in outputs.values())
        self._bench = Bench(engine, self._traffic)
        self.programs = self._bench.programs
        self._copy = self._gathering({"x": View.of(inputs["x"])})
        self._sample_inputs, self._sample_outputs = (
            self._gathering({name: workload.sample(name, part) for name, part in parts.items()})
            for parts in (inputs, outputs)
        )
        self._fill, self._spoil = self._filling(inputs), self._spoiling(outputs)

        self.total = len(self._candidates)
        self.work_bytes = self._traffic * (1 + functions)
        """The work of one run of one candidate."""
        self.peak_bytes = (
            input_bytes
            + max(routine.allocated_bytes for routine in (self._copy, *self._candidates))
            + self._bench.ballast_bytes
        )
        """On the device."""
        self.reference_bytes = workload.reference_bytes

        self._results: list[replies.ProfileResult] = []
        self._copy_rate = math.nan

    def steps(self) -> Generator[Need | replies.ProfileResult, None, None]:
        """Measure each candidate. A `next` is slow only if the one before gave its `Need`.

        If cold kernels fail to load, `throw` the error in.
        """
        bench = self._bench
        helpers = (self._fill, self._sample_inputs, self._copy, self._spoil, self._sample_outputs)
        yield bench.cold((*helpers, *bench.routines))
        deadline = time.monotonic() + self._request.time_limit_s
        data: dict[str, Memory] = {}
        yield from bench.run(self._fill, data)
        yield from bench.set_up()
        samples = yield from bench.run(self._sample_inputs, dict(data))
        yield "host"
        expected = self._workload.expected(samples)
        del samples
        copy_ms = yield from bench.time(self._copy, dict(data))
        self._copy_rate = 2 * self._copy.allocated_bytes / copy_ms / 1e6

        for candidate in self._candidates:
            if self._results and time.monotonic() > deadline:
                break
            kernel_ms, error, ok = yield from self._measure(candidate, dict(data), expected)
            rate = self._traffic / kernel_ms / 1e6
            result = replies.ProfileResult(
                instance=candidate.instance,
                kernel_ms=kernel_ms,
                gb_per_s=rate,
                copy_share=rate / self._copy_rate,
                max_error=error,
                ok=ok,
            )
            self._results.append(result)
            yield result
        bench.release()

    def report(self) -> replies.Profile:
        """The results so far. If the request says so, this saves the fastest that is right."""
        ranked = sorted(self._results, key=lambda result: result.kernel_ms)
        winner = next((result.instance for result in ranked if result.ok), None)
        saved = None
        if self._request.save and self._key and winner:
            self._engine.tuning.save(self._key, saved := winner)
        return replies.Profile(
            device=self._engine.device.facts.name,
            copy_gb_per_s=self._copy_rate,
            default=self._default,
            complete=len(ranked) == self.total,
            results=ranked,
            saved=saved,
        )

    def _measure(
        self, candidate: Routine, memory: dict[str, Memory], expected: Mapping[str, Expected]
    ) -> Steps[tuple[float, float, bool]]:
        try:
            yield self._bench.cold([candidate])
            kernel_ms = yield from self._bench.time(candidate, memory, first=self._spoil)
            samples = yield from self._bench.run(self._sample_outputs, memory)
        except DeviceError as error:
            if self._engine.device.fault:
                raise
            # One that does not compile, load or launch must not cost the others their results.
            _log.warning("%s cannot run: %s", candidate.instance, error)
            error.__traceback__ = None  # It has this frame's memory, in a cycle with its ticket.
            return math.inf, math.inf, False
        yield "host"
        checks = [compare(samples[name], wanted) for name, wanted in expected.items()]
        return kernel_ms, max(check.max_error for check in checks), all(c.ok for c in checks)

    def _expanded(
        self, asked: Iterable[str | LayernormInstance], known: list[str], checkpoint: Checkpoint
    ) -> Iterator[str | LayernormInstance]:
        """Each pattern gives way to the known names that match it and suit the problem."""
        suitable: list[str] = []
        for name in asked:
            if not isinstance(name, str) or set(name).isdisjoint("*?["):
                yield name
                continue
            checkpoint(0)
            suitable = suitable or list(self._suitable(known, checkpoint))
            # `fnmatch.filter` would keep 32,768 of the callers' patterns in memory.
            if not (matches := list(filter(re.compile(fnmatch.translate(name)).match, suitable))):
                message = (
                    f"instances: {brief(name)} matches no instance that suits this problem. "
                    f"Some that suit it: {', '.join(suitable[:6])}"
                )
                raise InvalidRequest(message, field="instances")
            yield from matches

    def _suitable(self, names: list[str], checkpoint: Checkpoint) -> Iterator[str]:
        for name in dict.fromkeys(names):
            checkpoint(0)
            with suppress(InvalidRequest, LimitExceeded):
                self._plan(name)
                yield name

    def _plan(self, instance: str | LayernormInstance | None) -> Plan:
        work = self._workspace(self._workload.tensors)
        try:
            request = self._request.request(instance=instance)
            return plan_views(request, work, self._engine.tuning.find)
        except InvalidRequest as error:
            error.field = "instances" if error.field == "instance" else error.field
            raise

    def _gathering(self, views: Mapping[str, View]) -> Routine:
        work = self._workspace({})
        for name, view in views.items():
            work.plan.outputs[name] = gather(work.plan, view)
        return Routine(work.plan)

    def _filling(self, inputs: Mapping[str, Descriptor]) -> Routine:
        work = self._workspace({})
        for field, tensor in inputs.items():
            work.plan.buffers[field] = tensor.nbytes
            solve(work.plan, Map(self._workload.noise(field), tensor))
        return Routine(work.plan)

    def _spoiling(self, outputs: Mapping[str, Descriptor]) -> Routine:
        """Pooled memory may hold the last candidate's answers, which would pass for this one's."""
        work = self._workspace({})
        for output in outputs.values():
            fill(work.plan, output, math.nan if output.dtype.is_float else 127)
        return Routine(work.plan)

    def _workspace(self, tensors: Mapping[str, Descriptor]) -> Workspace:
        views = {field: View.of(tensor) for field, tensor in tensors.items()}
        arithmetic = Arithmetic.of(self._workload.request)
        return Workspace(self._engine.device.facts, views, arithmetic=arithmetic)
