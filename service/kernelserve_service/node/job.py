"""A job is one request's stay on the node: what it holds, and where its time went."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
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
        self.seconds: dict[Phase, float] = defaultdict(float)
        self.is_admitted = self.is_large = False
        self.is_alone = False
        """Whether its caller seems to have the node to itself."""
        self.claimed_bytes = 0
        self.body_bytes = 0
        """What is counted already for the request itself, with its tensors."""
        self.kept_ids: list[str] = []
        self.tiers: list[str] = []
        """Where the kernels of each step that has run came from."""

    def timing(self, phase: Phase) -> "_Timing":
        return _Timing(self.seconds, phase)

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
        """This is half the work of `wrap_future` and `asyncio.wait`, in fewer turns of the loop."""
        departure = self._departure or asyncio.create_task(self._caller.departure())
        self._departure = departure
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(changed.set)

        future.add_done_callback(wake)
        departure.add_done_callback(wake)
        try:
            while not (future.done() or (departure.done() and future.cancel())):
                await changed.wait()
                changed.clear()
        finally:
            departure.remove_done_callback(wake)
        if departure.done():
            raise CallerGone


class _Timing:
    """Adds a block's time to a phase. A generator would cost a small request several times more."""

    def __init__(self, seconds: dict[Phase, float], phase: Phase) -> None:
        self._seconds, self._phase = seconds, phase

    def __enter__(self) -> None:
        self._started = perf_counter()

    def __exit__(self, *_: object) -> None:
        self._seconds[self._phase] += perf_counter() - self._started
