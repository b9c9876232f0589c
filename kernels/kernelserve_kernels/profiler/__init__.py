"""Check and time each instance on one problem, and make the best the node's default."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self

from kernelserve_api import replies
from kernelserve_api.errors import DeviceError, InvalidRequest
from kernelserve_api.instances import LayernormInstance
from kernelserve_api.requests import ProfileRequest
from kernelserve_api.tensors import Array
from kernelserve_kernels.devices.base import Memory
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.builder import passes_of
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Map
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.operations import plan_views
from kernelserve_kernels.operations.workspace import Workspace
from kernelserve_kernels.planners.gathers import gather
from kernelserve_kernels.planners.registry import planner_for, solve
from kernelserve_kernels.profiler.bench import Bench
from kernelserve_kernels.profiler.workload import Workload
from kernelserve_kernels.reference import Expected, compare

_REFERENCE_BYTES_PER_ELEMENT = 32

_log = logging.getLogger(__name__)


class Profiler:
    """An iterator that measures one candidate at a time, so that other work can run in between.

    Making one validates the request and uses no device. It is for one thread at a time.

    A caller that chooses a thread for each kind of work calls `compile_set_up`, `make_data`, and
    then `compile_next` before each `next`. Only `make_data` and `next` run kernels. Each of these
    does what those before it have left undone.
    """

    def __init__(self, engine: Engine, request: ProfileRequest) -> None:
        self._engine, self._request = engine, request
        self._workload = workload = Workload(request)
        default = self._plan(None)
        if default.problem is None or 0 in request.shape:
            message = f"shape is {list(request.shape)}, which leaves nothing to time"
            raise InvalidRequest(message, field="shape")
        self._default, self._key = default.instance, default.problem.tuning_key
        planner = planner_for(type(default.problem), default.facts)
        names = request.instances or [
            default.instance,
            *planner.candidates(default.problem, default.facts),
        ]
        routines = {plan.instance: Routine(plan) for plan in map(self._plan, names)}
        self._candidates = list(routines.values())
        if request.save:
            engine.tuning.check_writable()

        inputs, outputs = workload.tensors, default.outputs
        input_bytes = sum(tensor.nbytes for tensor in inputs.values())
        self._traffic = input_bytes + sum(tensor.nbytes for tensor in outputs.values())
        self._bench = Bench(engine, self._traffic)
        self._copy = self._gathering({"x": View.of(inputs["x"])})
        self._sample_inputs, self._sample_outputs = (
            self._gathering({name: workload.sample(name, part) for name, part in parts.items()})
            for parts in (inputs, outputs)
        )
        self._fill, self._spoil = self._filling(inputs), self._spoiling(outputs)

        self.total = len(self._candidates)
        self.work_bytes = self._traffic * passes_of(workload.request)
        """The work of one run of one candidate."""
        self.peak_bytes = (
            input_bytes
            + max(routine.allocated_bytes for routine in (self._copy, *self._candidates))
            + self._bench.ballast_bytes
            + workload.sample_size * _REFERENCE_BYTES_PER_ELEMENT
        )

        self._data: dict[str, Memory] = {}
        self._samples: dict[str, Array] = {}
        self._expected: dict[str, Expected] = {}
        self._results: list[replies.ProfileResult] = []
        self._copy_rate = math.nan
        self._deadline = math.inf
        self._upcoming: Routine | None = None
        self._has_compiled = False

    def __iter__(self) -> Self:
        return self

    def compile_set_up(self) -> None:
        """Compile every kernel that is not a candidate's."""
        helpers = (self._fill, self._sample_inputs, self._copy, self._spoil, self._sample_outputs)
        for routine in (*helpers, *self._bench.routines):
            self._bench.compile(routine)

    def make_data(self) -> None:
        """Fill the inputs on the device, and fetch the sample of them that is checked."""
        self.compile_set_up()
        self._deadline = time.monotonic() + self._request.time_limit_s
        self._bench.run(self._fill, self._data)
        self._bench.set_up()
        self._samples = self._bench.run(self._sample_inputs, dict(self._data))

    def compile_next(self) -> None:
        """Compile the next candidate, and before the first one work out the reference."""
        done = len(self._results)
        if self._upcoming or done == self.total or (done and time.monotonic() > self._deadline):
            return
        if done == 0:
            if not self._samples:
                self.make_data()
            self._expected, self._samples = self._workload.expected(self._samples), {}
        self._upcoming, self._has_compiled = self._candidates[done], False
        with self._tolerating_failure(self._upcoming):
            self._bench.compile(self._upcoming)
            self._has_compiled = True

    def __next__(self) -> replies.ProfileResult:
        self.compile_next()
        routine, self._upcoming = self._upcoming, None
        if routine is None:
            self._data.clear()
            self._bench.release()
            raise StopIteration
        if not self._results:
            self._time_copy()
        kernel_ms, error, ok = math.inf, math.inf, False
        if self._has_compiled:
            with self._tolerating_failure(routine):
                kernel_ms, error, ok = self._measure(routine)
        rate = self._traffic / kernel_ms / 1e6
        result = replies.ProfileResult(
            instance=routine.instance,
            kernel_ms=kernel_ms,
            gb_per_s=rate,
            copy_share=rate / self._copy_rate,
            max_error=error,
            ok=ok,
        )
        self._results.append(result)
        return result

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

    @contextmanager
    def _tolerating_failure(self, candidate: Routine) -> Iterator[None]:
        """One that does not compile, load or launch must not cost the others their results."""
        try:
            yield
        except DeviceError as error:
            if self._engine.device.fault:
                raise
            _log.warning("%s cannot run: %s", candidate.instance, error)

    def _time_copy(self) -> None:
        memory = dict(self._data)
        copy_ms = self._bench.time(self._bench.bind(self._copy, memory))
        self._copy_rate = 2 * self._copy.allocated_bytes / copy_ms / 1e6

    def _measure(self, routine: Routine) -> tuple[float, float, bool]:
        memory = dict(self._data)
        step = self._bench.bind(routine, memory)
        self._bench.run(self._spoil, memory)
        kernel_ms = self._bench.time(step)
        samples = self._bench.run(self._sample_outputs, memory)
        checks = [compare(samples[name], wanted) for name, wanted in self._expected.items()]
        return kernel_ms, max(check.max_error for check in checks), all(c.ok for c in checks)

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
            work.fill(output, math.nan if output.dtype.is_float else 127)
        return Routine(work.plan)

    def _workspace(self, tensors: Mapping[str, Descriptor]) -> Workspace:
        views = {field: View.of(tensor) for field, tensor in tensors.items()}
        return Workspace(self._engine.device.facts, views)
