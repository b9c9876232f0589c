"""Jobs that carry a caller's own source, and those that explain a built-in one.

Sources compile side by side. One program at a time is on the device, so that none is timed beside
another, and a long evaluation gives way between its variants.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice

from kernelserve_api.errors import InvalidRequest, Unauthorized
from kernelserve_api.operands import Array, Resident
from kernelserve_api.replies import Compilation, Evaluation, Explanation, LaunchRun
from kernelserve_api.requests.profile import ExplainRequest
from kernelserve_api.requests.programs import CompileRequest, EvaluateRequest, LaunchRequest
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.graph import Value
from kernelserve_kernels.jit.cache import Tier
from kernelserve_kernels.jit.compilers import Recipe
from kernelserve_kernels.jit.custom.builds import Build, BuildLimits, Builds, Ticket, adapted
from kernelserve_kernels.jit.custom.dialect import Adapted
from kernelserve_kernels.jit.custom.targets import recipe_for
from kernelserve_kernels.judge.evaluation import Evaluating, blaming_reference
from kernelserve_kernels.judge.launch import Launching
from kernelserve_kernels.judge.session import Facilities
from kernelserve_kernels.profiler.bench import Steps
from kernelserve_kernels.profiler.explanation import Explaining
from kernelserve_kernels.sandbox.workers import Workers
from kernelserve_service.node.job import Job
from kernelserve_service.node.line import Line
from kernelserve_service.node.residents import TensorStore
from kernelserve_service.node.scheduler import Scheduler
from kernelserve_service.node.worker import Load
from kernelserve_service.settings import Settings


class CustomKernels:
    """Only the event loop calls it."""

    def __init__(
        self, settings: Settings, engine: Engine, store: TensorStore, scheduler: Scheduler
    ) -> None:
        self._settings, self._engine, self._scheduler = settings, engine, scheduler
        self._resolve = store.get
        limits = BuildLimits(
            seconds=settings.max_compile_s,
            memory_bytes=settings.max_compile_bytes,
            binary_bytes=settings.max_binary_bytes,
            log_bytes=settings.max_log_bytes,
            cache_bytes=settings.max_custom_cache_bytes,
        )
        self._builds = Builds(settings.cache_dir, limits, engine.cache.compilers)
        self._on_device = Line(lambda: 1)
        self._facilities: Facilities | None = None
        if settings.allow_kernels:
            workers = Workers(engine.device, settings.cache_dir, settings.max_log_bytes)
            recipe = recipe_for(None, engine.device.compiler)
            self._facilities = Facilities(
                engine, self._builds, recipe, workers, settings.max_program_bytes
            )

    def check_allowed(self) -> Facilities:
        if self._facilities is None:
            message = "this service takes no callers' kernels: start it with --allow-kernels"
            raise Unauthorized(message, code="kernels_disabled")
        return self._facilities

    async def compile(self, job: Job, request: CompileRequest) -> Compilation:
        self.check_allowed()
        compiler = self._engine.device.compiler
        recipe = await self._scheduler.on_thread(job, recipe_for, request.arch, compiler)
        source = await self._adapted(job, recipe, request.source), request.defines, request.kernels
        build, _ = await self._built(
            job, self._builds.request(recipe, *source, assembly=request.assembly)
        )
        return Compilation(log=build.log, kernels=list(build.kernels.values()))

    async def explain(self, job: Job, request: ExplainRequest) -> Explanation:
        explaining = await self._scheduler.on_thread(job, Explaining, self._engine, request)
        with closing(self._ahead(explaining.tickets(self._builds))) as tickets:
            return explaining.report([(await self._built(job, each))[0] for each in tickets])

    async def launch(
        self, job: Job, request: LaunchRequest, text_bytes: Callable[[Iterable[Value]], int]
    ) -> tuple[dict[str, Array | Resident], LaunchRun]:
        """`text_bytes` says how much memory the reply needs to spell outputs out."""
        facilities, scheduler = self.check_allowed(), self._scheduler
        source = await self._adapted(job, facilities.recipe, request.source)
        request = self._settings.limited(request, "timeout_s", "max_launch_s")
        work = await scheduler.plan(job, partial(Launching, facilities, request, self._resolve))
        self._admit(job, work)
        ticket = facilities.build(source, request.defines, request.launches)
        build, tier = await self._built(job, ticket)
        async with scheduler.memory.taking(job, work.peak_bytes):
            await self._follow(job, work, work.steps(build))
        copying = await scheduler.plan(job, work.copying)
        outputs, _ = await scheduler.run(job, copying, text_bytes(copying.fetched.values()))
        run = LaunchRun(
            device=self._engine.device.facts.name,
            instance=request.launches[0].kernel,
            cache=tier,
            kernel_ms=work.kernel_ms,
            printed=work.printed,
        )
        return dict(zip(request.outputs, outputs.values(), strict=True)), run

    async def evaluate(self, job: Job, request: EvaluateRequest) -> Evaluation:
        facilities, settings = self.check_allowed(), self._settings
        source = await self._adapted(job, facilities.recipe, request.source)
        settings.check("max_variants", request.variant_count, "tune has {} combinations")
        request = settings.limited(request, "timeout_s", "max_launch_s")
        request = settings.limited(request, "time_limit_s", "max_profile_s")
        prepare = partial(Evaluating, facilities, request, self._resolve)
        work = await self._scheduler.plan(job, prepare)
        self._admit(job, work)
        reference = None
        if right := request.reference:
            plain = await self._adapted(job, facilities.recipe, right.source)
            with blaming_reference():
                ticket = facilities.build(plain, request.reference_defines, right.launches)
                reference, _ = await self._built(job, ticket)

        variants = request.variants
        requested = (facilities.build(source, each, request.launches) for each in variants)
        async with self._scheduler.memory.taking(job, work.peak_bytes):
            with closing(self._ahead(requested)) as tickets:
                for defines, ticket in zip(variants, tickets, strict=True):
                    try:
                        build, _ = await self._built(job, ticket)
                    except InvalidRequest as error:
                        work.reject(defines, error)
                    else:
                        await self._follow(job, work, work.judge(defines, build, reference))
                    if work.is_out_of_time:
                        break
        return work.report()

    def close(self) -> None:
        if self._facilities:
            self._facilities.workers.close()

    async def _adapted(self, job: Job, recipe: Recipe, source: str) -> Adapted:
        self._settings.check("max_source_bytes", len(source.encode()), "the source has {} bytes")
        return await self._scheduler.on_thread(job, adapted, recipe, source)

    def _admit(self, job: Job, work: Launching | Evaluating) -> None:
        self._settings.check("max_program_bytes", work.arena_bytes, "the tensors take {} bytes")
        work_bytes = sum(graph.work_bytes for graph in work.tensors.graphs)
        self._scheduler.admit(job, work_bytes, work.peak_bytes)

    def _ahead(self, requested: Iterator[Ticket]) -> Generator[Ticket, None, None]:
        """Keeps the compilers busy, but leaves no long line before other jobs' sources."""
        window = deque(islice(requested, self._builds.cache.compilers))
        try:
            while window:
                window.extend(islice(requested, 1))
                yield window.popleft()
        finally:
            for ticket in window:
                ticket.cancel()

    async def _built(self, job: Job, ticket: Ticket) -> tuple[Build, Tier]:
        try:
            self._scheduler.admission.expect_long_stay(job)
            with job.timing("compile"):
                return await job.result(ticket)
        finally:
            ticket.cancel()

    async def _follow(self, job: Job, work: Launching | Evaluating, steps: Steps[None]) -> None:
        load = Load(work.peak_bytes, is_large=True)
        async with self._on_device.taking(job, 1):
            try:
                async for _ in self._scheduler.follow(job, steps, work.bench.programs, load):
                    pass
            finally:
                # This ends the worker. If the service is stopping, a thread may still be in a step.
                with suppress(ValueError):
                    steps.close()
