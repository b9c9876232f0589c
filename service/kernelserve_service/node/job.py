"""A job is one request's stay on the node: what it holds, and where its time went."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from types import FrameType, ModuleType
from typing import Literal, Protocol, TypeAlias, TypeVar

T = TypeVar("T")

Phase: TypeAlias = Literal["receive", "decode", "queue", "compile", "transfer", "kernel", "encode"]


class CallerGone(Exception):
    """Nobody is waiting for the reply any more."""


class Caller(Protocol):
    """All that the node knows of whoever asked."""

    @property
    def has_left(self) -> bool: ...

    async def departure(self) -> None:
        """Returns when the caller leaves."""


class Job:
    """The scheduler keeps these accounts. A thread that works for the job adds its own time."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._departure: asyncio.Task[None] | None = None
        self.seconds: dict[Phase, float] = {}
        self.is_admitted = self.is_large = False
        self.claimed_bytes = 0
        self.body_bytes = 0
        """What is counted already for the request itself, with its tensors."""
        self.kept_ids: list[str] = []

    def spend(self, phase: Phase, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0) + seconds

    def timing(self, phase: Phase) -> "_Timing":
        return _Timing(self, phase)

    def check_caller(self) -> None:
        if self._caller.has_left:
            raise CallerGone

    async def result(self, future: Future[T]) -> T:
        """Wait for another thread's work, and drop it if the caller leaves before it starts.

        Work that has started is waited for, because it still holds this job's memory.
        """
        try:
            if not future.done():
                await self._wait(future)
            return future.result()
        finally:
            del future  # An error's traceback has this frame, and so would be in a cycle.

    def while_wanted(self, work: Callable[[], T], package: ModuleType) -> T:
        """On another thread, do work that has no checkpoints: each call in `package` is one.

        The package must be pure arithmetic. Elsewhere, an error could leave a lock held for ever.
        """

        def checkpoint(frame: FrameType, *_: object) -> None:
            if frame.f_globals.get("__package__") == package.__name__:
                self.check_caller()

        sys.setprofile(checkpoint)
        try:
            return work()
        finally:
            sys.setprofile(None)

    def close(self) -> None:
        if self._departure:
            self._departure.cancel()

    async def _wait(self, future: Future[T]) -> None:
        self._departure = self._departure or asyncio.create_task(self._caller.departure())
        done = asyncio.wrap_future(future)
        done.add_done_callback(lambda it: it.cancelled() or it.exception())  # or asyncio logs it
        await asyncio.wait((done, self._departure), return_when=asyncio.FIRST_COMPLETED)
        if self._departure.done():
            if not future.cancel():
                await asyncio.wait([done])
            raise CallerGone


class _Timing:
    """Adds a block's time to a phase. A generator would cost a small request several times more."""

    def __init__(self, job: Job, phase: Phase) -> None:
        self._job, self._phase = job, phase

    def __enter__(self) -> None:
        self._started = perf_counter()

    def __exit__(self, *_: object) -> None:
        self._job.spend(self._phase, perf_counter() - self._started)
