"""The scheduler owns each job from admission to its last byte. It knows no HTTP.

Every cost that a caller can cause is counted and given a thread here: memory, planning, compiles
and turns on the device. Only the event loop calls it, so it needs no locks.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from time import perf_counter
from typing import NamedTuple, TypeVar, cast

from kernelserve_api.errors import DeviceError, NotFound, Unavailable
from kernelserve_api.operands import Array, Computed, Resident
from kernelserve_api.replies import Profile, ProfileProgress
from kernelserve_api.requests import BatchRequest, OperationRequest, ProfileRequest
from kernelserve_kernels import reference
from kernelserve_kernels.devices.base import Bytes
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.programs import Programs
from kernelserve_kernels.engine.run import GraphRun, Outcome, RunFields
from kernelserve_kernels.engine.slices import SLICE_MS
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.jit.cache import Loaded
from kernelserve_kernels.profiler import Profiler
from kernelserve_kernels.profiler.bench import Need
from kernelserve_service.node.admission import Admission
from kernelserve_service.node.job import Job, Phase
from kernelserve_service.node.line import Line
from kernelserve_service.node.planning import Planning
from kernelserve_service.node.residents import TensorStore
from kernelserve_service.node.text import TextLines
from kernelserve_service.node.worker import DeviceWorker, Load
from kernelserve_service.settings import Settings
from kernelserve_service.telemetry.metrics import Metrics

T = TypeVar("T")

# More than these would hold up the event loop.
_QUICK_TO_RECALL = 256  # a batch's steps and inputs
_TERMS_PER_STEP = 32  # So many terms of an expression are as slow to recall as a step.
_QUICK_ALLOCATION = 4 << 20

_NO_WAIT = nullcontext()
_TURN_S = 0.005
_UNCOUNTED_PLAN_BYTES = 1 << 20  # Plans this small are the cache's.


class Results(NamedTuple):
    outputs: dict[str, Array | Resident]
    runs: dict[str, RunFields]


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        store: TensorStore,
        metrics: Metrics,
        clock: Callable[[], float],
    ) -> None:
        self._settings, self._engine, self._store, self._metrics = settings, engine, store, metrics
        self.admission = Admission(settings, self.check_ready)
        self._fault: str | None = None
        # Each kind of slow work has its own line, so that none waits behind another kind.
        quick_effort = engine.device.slice_effort // SLICE_MS
        self.worker = DeviceWorker(
            engine.device.lanes, settings.kernel_timeout_s, clock, quick_effort
        )
        self._large_turns = Line(lambda: engine.device.lanes)
        # The rest is for the small jobs, the driver, and the pool's rounding.
        self.memory = Line(lambda: (engine.device.facts.memory_bytes - store.nbytes) * 7 // 8)
        self._compiling_jobs = 0
        self._references = ThreadPoolExecutor(1, "reference")
        self._planning = Planning(settings, self.admission)
        self._helpers = ThreadPoolExecutor(8, "helper")
        self.text = TextLines()

    @property
    def fault(self) -> str | None:
        """Why this process can serve no more. Once there is a reason, it stays."""
        if self._fault is None:
            if self.worker.is_hung:
                self._fault = "a job has hung on the device (--kernel-timeout-s)"
            elif reason := self._engine.device.fault:
                self._fault = f"the device has failed: {reason}"
        return self._fault

    def check_ready(self) -> None:
        if fault := self.fault:
            raise Unavailable(f"{fault}; the service is about to restart", code="not_ready")

    @contextmanager
    def hosting(self, job: Job) -> Iterator[None]:
        """Whatever a job claims is its own until this block ends, so send its reply within it."""
        try:
            yield
            job.check_caller()
        except BaseException:
            # Nobody has learnt these ids, so nobody else would free them.
            for tensor_id in job.kept_ids:
                with suppress(NotFound):
                    self._store.free(tensor_id)
            raise
        finally:
            self.admission.dismiss(job)
            job.close()
            self._metrics.count_runs(job.tiers)

    async def host_buffer(self, nbytes: int) -> Bytes:
        """A pooled buffer, for memory that has been claimed."""
        allocate = self._engine.device.host_buffer
        if nbytes <= _QUICK_ALLOCATION and self.worker.is_idle:
            return allocate(nbytes)
        # Pinning fresh memory takes a while, and a driver may first wait for the running kernel.
        return await asyncio.wrap_future(self._helpers.submit(allocate, nbytes))

    async def on_thread(self, job: Job, work: Callable[..., T], *arguments: object) -> T:
        job.check_caller()
        return await job.result(self._helpers.submit(work, *arguments))

    async def prepare(self, job: Job, request: OperationRequest | BatchRequest) -> GraphRun:
        size = _size(request, job.body_bytes) if isinstance(request, BatchRequest) else 1
        prepare = partial(self._engine.prepare, request, self._store.get)
        return await self._planning.plan(job, prepare, is_large=size > _QUICK_TO_RECALL)

    async def plan(self, job: Job, prepare: Callable[..., T], *, is_large: bool = False) -> T:
        """For other work, such as a copy. `prepare` takes a `checkpoint`."""
        return await self._planning.plan(job, prepare, is_large=is_large)

    async def run(self, job: Job, run: GraphRun, text_bytes: int = 0) -> Results:
        """Check a run's costs, compile it, give it its turns, and store the outputs that it keeps.

        `text_bytes` is the memory that the reply will need to spell the outputs out.
        """
        if not run.kept:
            fetched, _, runs = await self.complete(job, run, text_bytes)
            return Results({**fetched}, runs)
        kept_sizes = [run.graph.outputs[name].nbytes for name in run.kept]
        with self._store.reserve(kept_sizes):
            outcome = await self.complete(job, run, text_bytes, sum(kept_sizes))
            outputs: dict[str, Array | Resident] = {**outcome.fetched}
            for name, tensor in outcome.kept.items():
                job.kept_ids.append(tensor_id := self._store.add(tensor))
                outputs[name] = Resident(tensor_id, tensor.dtype, tensor.shape)
        return Results({name: outputs[name] for name in run.graph.outputs}, outcome.runs)

    async def complete(
        self, job: Job, run: GraphRun, text_bytes: int = 0, reserved_bytes: int = 0
    ) -> Outcome:
        """As `run`, but it stores nothing. `reserved_bytes` of the kept outputs count elsewhere."""
        graph, check = run.graph, self._settings.check
        fetched_bytes = sum(output.nbytes for output in run.fetched.values())
        check("max_output_bytes", fetched_bytes, "the outputs have {} bytes")
        check("max_output_bytes", text_bytes, "as JSON the outputs may take {} bytes")

        landed_bytes = sum(map(len, run.landings.values()))
        working_bytes = graph.peak_bytes - job.body_bytes - reserved_bytes
        plan_bytes = graph.nbytes if graph.nbytes > _UNCOUNTED_PLAN_BYTES else 0
        nbytes = max(working_bytes, fetched_bytes) - landed_bytes + text_bytes + plan_bytes
        self.admit(job, graph.work_bytes, nbytes)
        load, outcome = self._load_of(job, run, fetched_bytes), None
        if load.is_large:
            self.admission.expect_long_stay(job)
        if cold := run.programs.hold(graph.kernels):
            await self._compile(job, run.programs, cold)
        # Jobs that fit the device alone must not fail together, so they wait for their memory.
        # A small job of one turn need not: there are no more of those on the device than lanes.
        is_brief = not run.is_long and len(graph.sections) == 1
        is_trifle = is_brief and self.memory.is_trifle(graph.held_bytes)
        async with _NO_WAIT if is_trifle else self.memory.taking(job, graph.held_bytes):
            while outcome is None:  # Each slice queues anew, and stops if the caller has left.
                outcome = await self.turn(job, run.advance, load, "transfer")

        kernel_s = 0.0
        for each in outcome.runs.values():
            kernel_s += each["kernel_ms"] / 1e3
            job.tiers.append(each["cache"])
        job.seconds["kernel"] += kernel_s
        job.seconds["transfer"] = max(job.seconds["transfer"] - kernel_s, 0)
        return outcome

    async def profile(
        self, job: Job, request: ProfileRequest
    ) -> AsyncIterator[ProfileProgress | Profile]:
        """Set a profile up, or fail. Gives an iterator of each result, and then the report."""
        request = self._settings.limited(request, "time_limit_s", "max_profile_s")
        prepare = partial(Profiler, self._engine, request)
        profiler = await self._planning.plan(job, prepare, is_large=True)
        self.admit(job, profiler.work_bytes, profiler.peak_bytes + profiler.reference_bytes)
        results = self._measure(job, profiler)
        first = await anext(results)

        async def all_results() -> AsyncIterator[ProfileProgress | Profile]:
            yield first
            async for result in results:
                yield result

        return all_results()

    async def follow(
        self, job: Job, steps: Generator[Need | T, None, None], programs: Programs, load: Load
    ) -> AsyncIterator[T]:
        """Give each step what it needs. Whatever else the steps yield is passed on."""
        step = partial(next, steps, None)
        need = step()
        while need is not None:
            if need in ("device", "alone"):
                turn = load._replace(is_exclusive=load.is_exclusive or need == "alone")
                need = await self.turn(job, partial(_keep_turn, job, step, need), turn, "kernel")
            elif need == "host":
                work = partial(job.while_wanted, step, reference)
                need = await job.result(self._references.submit(work))
            elif need == "wait":
                with job.timing("kernel"):
                    need = await self.on_thread(job, step)
            elif isinstance(need, list):
                try:
                    await self._compile(job, programs, need)
                except DeviceError as error:
                    need = steps.throw(error)
                else:
                    need = step()
            else:
                yield cast(T, need)
                need = step()

    def close(self) -> None:
        for executor in (self._references, self._helpers, self.text):
            executor.shutdown(wait=False, cancel_futures=True)
        self._planning.close()
        self.worker.close()

    def admit(self, job: Job, work_bytes: int, nbytes: int) -> None:
        self._settings.check(
            "max_work_bytes", work_bytes, "the kernels would work through {} bytes"
        )
        self.admission.claim(job, nbytes)

    async def _measure(
        self, job: Job, profiler: Profiler
    ) -> AsyncIterator[ProfileProgress | Profile]:
        # A neighbour's copies would slow the kernels that are timed.
        load, done = Load(profiler.peak_bytes, is_exclusive=True, is_large=True), 0
        async with self.memory.taking(job, profiler.peak_bytes):
            async for result in self.follow(job, profiler.steps(), profiler.programs, load):
                done += 1
                yield ProfileProgress(**dict(result), done=done, total=profiler.total)
        yield await self.on_thread(job, profiler.report)

    def _load_of(self, job: Job, run: GraphRun, fetched_bytes: int) -> Load:
        graph = run.graph
        moved_bytes = max(graph.peak_bytes, fetched_bytes)
        effort = 0 if run.is_long else graph.effort
        is_large = run.is_long or graph.effort > self._engine.device.slice_effort // 8
        is_exclusive = graph.held_bytes > self.memory.capacity()
        is_alone = job.is_alone and len(graph.sections) == 1
        return Load(moved_bytes, len(graph.steps), is_exclusive, is_large, effort, graph, is_alone)

    async def _compile(self, job: Job, programs: Programs, cold: list[Kernel]) -> None:
        """Jobs share the compilers: each asks for a few kernels at a time."""
        self._settings.check(
            "max_compiles", len(cold), "the request needs {} kernels that are not loaded"
        )
        self.admission.expect_long_stay(job)
        tickets: deque[Future[Loaded]] = deque()
        self._compiling_jobs += 1
        try:
            with job.timing("compile"):
                while cold or tickets:
                    job.check_caller()
                    share = max(1, self._engine.cache.compilers // self._compiling_jobs)
                    while cold and len(tickets) < share:
                        tickets.append(programs.request(cold.pop(0)))
                    await job.result(tickets[0])
                    tickets.popleft()
        finally:
            self._compiling_jobs -= 1
            for ticket in tickets:
                ticket.cancel()

    async def turn(self, job: Job, work: Callable[[], T], load: Load, phase: Phase) -> T:
        """Do the work on the device's worker, once it is the job's turn."""

        def timed(submitted: float) -> T:
            job.seconds["queue"] += (started := perf_counter()) - submitted
            job.check_caller()
            self.check_ready()
            try:
                return work()
            finally:
                job.seconds[phase] += perf_counter() - started

        if self.worker.should_run_in_place(load):
            return self.worker.run(partial(timed, perf_counter()), load)
        # Large turns wait outside the worker's queue, so that few are ever ahead of a small one.
        async with self._large_turns.taking(job, 1) if load.is_large else _NO_WAIT:
            return await job.result(self.worker.submit(partial(timed, perf_counter()), load))


def _keep_turn(job: Job, step: Callable[[], T], need: object) -> T:
    """Take quick steps for as long as they need the same, since a new turn costs more than one."""
    until = perf_counter() + _TURN_S
    while (following := step()) == need and perf_counter() < until:
        job.check_caller()
    return following


def _size(batch: BatchRequest, body_bytes: int) -> int:
    """In steps, or what takes as long to recall."""
    size = len(batch.steps) + len(batch.inputs)
    if size > _QUICK_TO_RECALL or body_bytes <= _QUICK_TO_RECALL * _TERMS_PER_STEP:
        return size
    sources = (operand.source for operand in batch.operands().values())
    return size + sum(len(s.formula) for s in sources if isinstance(s, Computed)) // _TERMS_PER_STEP
