"""The device's work: one job at a time, in the order of arrival, and watched for a hang."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_WORK_PER_TIMEOUT = 1 << 30
_SMALL_WORK = 4 << 20
_QUICK_S = 0.001
_UNTRIED_S = 0.01


class DeviceWorker:
    """Only the event loop submits work."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="device")
        self._unfinished: set[Future[Any]] = set()
        self._deadline: float | None = None
        self._recent_s: dict[int, float] = {}  # a moving average for each power of two of work

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    @property
    def is_hung(self) -> bool:
        deadline = self._deadline
        return deadline is not None and time.monotonic() > deadline

    def should_run_in_place(self, work_bytes: int) -> bool:
        """Whether the work would be done about as soon as a thread had woken up for it.

        Only measurements can say so: what is small on a GPU takes a simulator seconds.
        """
        recent_s = self._recent_s.get(work_bytes.bit_length(), _UNTRIED_S)
        return work_bytes <= _SMALL_WORK and recent_s < _QUICK_S and self.is_idle

    def submit(self, work: Callable[[], T], work_bytes: int) -> Future[T]:
        future = self._thread.submit(self.run, work, work_bytes)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def run(self, work: Callable[[], T], work_bytes: int) -> T:
        started = time.monotonic()
        self._deadline = started + self._timeout_s * max(1, work_bytes / _WORK_PER_TIMEOUT)
        try:
            return work()
        finally:
            self._deadline = None
            size_class = work_bytes.bit_length()
            before_s = self._recent_s.get(size_class, _UNTRIED_S)
            self._recent_s[size_class] = before_s + (time.monotonic() - started - before_s) / 4

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
