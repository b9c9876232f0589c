"""The threads that give jobs their turns on the device, in order of arrival, and notice a hang."""

import threading
from collections.abc import Callable, Hashable, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_WORK_PER_TIMEOUT = 1 << 30
_SMALL_BYTES, _FEW_STEPS = 8 << 20, 128
_QUICK_S, _QUICK_IF_ALONE_S, _LAUNCH_S = 0.001, 0.005, 30e-6
_UNTRIED_S = 0.01


class Load(NamedTuple):
    """How much a turn asks of the device."""

    moved_bytes: int
    """What it uploads and downloads, or allocates."""
    steps: int = 1
    is_exclusive: bool = False
    """If so, it takes every lane, and so has the device to itself."""
    is_large: bool = False
    """If so, it may take a whole slice's time, whatever its bytes."""
    effort: int = 0
    """Of its kernels, if it runs all of a `graph`."""
    graph: object = None
    is_alone: bool = False
    """Whether it is the only turn of a caller that has the node to itself."""


class DeviceWorker:
    """Runs as many turns at once as the device has lanes. Only the event loop submits work."""

    def __init__(
        self, lanes: int, timeout_s: float, clock: Callable[[], float], quick_effort: int = 0
    ) -> None:
        """`quick_effort` is the work that the device does in a millisecond, at its slowest."""
        self._small_effort = max(quick_effort, _SMALL_BYTES)
        self._lanes, self._timeout_s, self._clock = lanes, timeout_s, clock
        self._free_lanes, self._entrance = threading.Semaphore(lanes), threading.Lock()
        self._threads = ThreadPoolExecutor(lanes, thread_name_prefix="device")
        self._unfinished: set[Future[Any]] = set()
        self._recent_s_by_size: dict[Hashable, float] = {}  # moving averages
        self._recent_s_by_graph: WeakKeyDictionary[Hashable, float] = WeakKeyDictionary()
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
        if not self._allowed_s:
            return False
        with self._lock:
            return bool(self._allowed_s) and self._clock() > self._watched_since + self._watched_s

    def should_run_in_place(self, load: Load) -> bool:
        """Whether a thread would cost more than it spares the event loop.

        Only measurements can say so: what is small on a GPU takes a simulator seconds. Each step
        adds to the allowance, since launching it is Python's work on whichever thread. A caller
        that is alone keeps nobody waiting, and has no neighbour to overlap its copies with.
        """
        if (
            load.is_exclusive
            or load.is_large
            or load.steps > _FEW_STEPS
            or load.effort > self._small_effort
            or (load.moved_bytes > _SMALL_BYTES and not load.is_alone)
        ):
            return False
        recent_s, key = self._history(load)
        quick_s = _QUICK_IF_ALONE_S if load.is_alone else _QUICK_S + load.steps * _LAUNCH_S
        return recent_s.get(key, _UNTRIED_S) < quick_s and self.is_idle

    def submit(self, work: Callable[[], T], load: Load) -> Future[T]:
        future = self._threads.submit(self._run_on_lanes, work, load)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def run(self, work: Callable[[], T], load: Load) -> T:
        turn, started, allowed = object(), self._clock(), self._allowed_s
        with self._lock:
            if not allowed:
                self._watched_since = started
            work_bytes = max(load.moved_bytes, load.effort, _WORK_PER_TIMEOUT)
            allowed[turn] = self._timeout_s * work_bytes / _WORK_PER_TIMEOUT
            self._watched_s = max(self._watched_s, allowed[turn])
        try:
            return work()
        finally:
            with self._lock:
                was_oldest, now = next(iter(allowed)) is turn, self._clock()
                del allowed[turn]
                if was_oldest:
                    self._watched_since, self._watched_s = now, max(allowed.values(), default=0)
            recent_s, key = self._history(load)
            before_s = recent_s.get(key, _UNTRIED_S)
            recent_s[key] = before_s + (now - started - before_s) / 4

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _history(self, load: Load) -> tuple[MutableMapping[Hashable, float], Hashable]:
        """Small work is judged by others of its size, and larger work only by its own runs.

        A pinned instance may leave most of a GPU idle, and take far longer than its size suggests.
        """
        moved_bytes, steps, _, is_large, effort, graph, _ = load
        if effort > _SMALL_BYTES:
            return self._recent_s_by_graph, graph
        size = moved_bytes.bit_length(), effort.bit_length(), steps.bit_length(), is_large
        return self._recent_s_by_size, size

    def _run_on_lanes(self, work: Callable[[], T], load: Load) -> T:
        with ExitStack() as lanes:
            with self._entrance:
                for _ in range(self._lanes if load.is_exclusive else 1):
                    lanes.enter_context(self._free_lanes)
            return self.run(work, load)
