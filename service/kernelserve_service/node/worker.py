"""The threads that give jobs their turns on the device, in order of arrival, and notice a hang."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_WORK_PER_TIMEOUT = 1 << 30
_SMALL_WORK = 4 << 20
_QUICK_S = 0.001
_UNTRIED_S = 0.01


class DeviceWorker:
    """Runs as many turns at once as the device has lanes. Only the event loop submits work."""

    def __init__(self, lanes: int, timeout_s: float, clock: Callable[[], float]) -> None:
        self._timeout_s, self._clock = timeout_s, clock
        self._threads = ThreadPoolExecutor(lanes, thread_name_prefix="device")
        self._unfinished: set[Future[Any]] = set()
        self._recent_s: dict[int, float] = {}  # a moving average for each power of two of work
        self._lock = threading.Lock()  # guards all that follows
        self._allowed_s: dict[object, float] = {}  # for each turn in progress, the oldest first
        self._watched_since = self._watched_s = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    @property
    def is_hung(self) -> bool:
        """Only the oldest turn is watched, since the others may merely be waiting behind it.

        It may be waiting for a younger one too, so it gets as long as any that it has met.
        """
        with self._lock:
            return bool(self._allowed_s) and self._clock() > self._watched_since + self._watched_s

    def should_run_in_place(self, work_bytes: int) -> bool:
        """Whether the work would be done about as soon as a thread had woken up for it.

        Only measurements can say so: what is small on a GPU takes a simulator seconds.
        """
        recent_s = self._recent_s.get(work_bytes.bit_length(), _UNTRIED_S)
        return work_bytes <= _SMALL_WORK and recent_s < _QUICK_S and self.is_idle

    def submit(self, work: Callable[[], T], work_bytes: int) -> Future[T]:
        future = self._threads.submit(self.run, work, work_bytes)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def run(self, work: Callable[[], T], work_bytes: int) -> T:
        turn, started, allowed = object(), self._clock(), self._allowed_s
        with self._lock:
            if not allowed:
                self._watched_since = started
            allowed[turn] = self._timeout_s * max(1, work_bytes / _WORK_PER_TIMEOUT)
            self._watched_s = max(self._watched_s, allowed[turn])
        try:
            return work()
        finally:
            with self._lock:
                was_oldest, now = next(iter(allowed)) is turn, self._clock()
                del allowed[turn]
                if was_oldest:
                    self._watched_since, self._watched_s = now, max(allowed.values(), default=0)
            size_class = work_bytes.bit_length()
            before_s = self._recent_s.get(size_class, _UNTRIED_S)
            self._recent_s[size_class] = before_s + (now - started - before_s) / 4

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
