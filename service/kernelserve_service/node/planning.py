"""Planning is Python's work, and its length is known only afterwards. So it moves as it grows.

It starts on the event loop. If it outlasts its welcome there, it starts again on a thread, and then
on a last one where only other long plans wait for it. The cache keeps what was planned meanwhile.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from kernelserve_service.node.admission import Admission
from kernelserve_service.node.job import Job
from kernelserve_service.settings import Settings

T = TypeVar("T")

_ON_THE_LOOP_S, _ON_THE_FIRST_THREAD_S = 0.003, 0.25  # of the processor's time


class _TooLong(Exception):
    pass


class Planning:
    def __init__(self, settings: Settings, admission: Admission) -> None:
        self._settings, self._admission = settings, admission
        # More threads would only share the GIL, and leave the event loop less of it.
        self._brief, self._lengthy = (ThreadPoolExecutor(1, "planner") for _ in range(2))

    async def plan(self, job: Job, prepare: Callable[..., T], *, is_large: bool = False) -> T:
        """`prepare` takes a `checkpoint`. If the request `is_large`, even a cache hit is slow."""
        if not is_large:
            try:
                return self._attempt(job, prepare, _ON_THE_LOOP_S)
            except _TooLong:
                pass
        self._admission.expect_long_stay(job)
        with suppress(_TooLong):
            seconds = _ON_THE_FIRST_THREAD_S
            return await job.result(self._brief.submit(self._attempt, job, prepare, seconds))
        return await job.result(self._lengthy.submit(self._attempt, job, prepare, math.inf))

    def close(self) -> None:
        for thread in (self._brief, self._lengthy):
            thread.shutdown(wait=False, cancel_futures=True)

    def _attempt(self, job: Job, prepare: Callable[..., T], seconds: float) -> T:
        deadline = None

        def checkpoint(plan_bytes: int) -> None:
            nonlocal deadline
            job.check_caller()
            self._settings.check("max_plan_bytes", plan_bytes, "the plan takes at least {} bytes")
            now = time.thread_time()
            if now > (deadline := deadline or now + seconds):
                raise _TooLong

        return prepare(checkpoint=checkpoint)
