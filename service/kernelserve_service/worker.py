"""The one thread that uses the device, and so runs jobs in the order of their arrival."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_WORK_PER_TIMEOUT = 1 << 30
_SMALL_WORK = 4 << 20
_PATIENCE_S = 0.001


class DeviceWorker:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="device")
        self._deadline: float | None = None

    @property
    def is_idle(self) -> bool:
        return self._deadline is None

    @property
    def is_hung(self) -> bool:
        deadline = self._deadline
        return deadline is not None and time.monotonic() > deadline

    def submit(self, work: Callable[[], T], work_bytes: int) -> Future[T]:
        """Queue work. If it is small and the device is idle, it is usually done on return.

        Waiting a moment costs less than a trip through the event loop. Running the work in place
        would cost less still, but then a kernel that hangs would take the health checks with it.
        """
        was_idle = self.is_idle
        allowed_s = self._timeout_s * max(1, work_bytes / _WORK_PER_TIMEOUT)
        future = self._thread.submit(self._run, work, allowed_s)
        if was_idle and work_bytes <= _SMALL_WORK:
            with suppress(TimeoutError):
                future.exception(_PATIENCE_S)
        return future

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _run(self, work: Callable[[], T], allowed_s: float) -> T:
        self._deadline = time.monotonic() + allowed_s
        try:
            return work()
        finally:
            self._deadline = None
