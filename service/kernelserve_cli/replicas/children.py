"""Child processes that end with their parent, and may be started again when they end before it."""

import ctypes
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from subprocess import Popen

from kernelserve_api.errors import DeviceError, KernelServeError

START_TIMEOUT_S = 300
STRAGGLER_S = 30
"""How long the others are waited for, once one child has started."""

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 60
_STEADY_S = 60  # A child that has run for this long starts over with the first pause.
_POLL_S = 0.02
_KILL_TIMEOUT_S = 5  # A process that is stuck in a driver outlasts even SIGKILL.
_SIGNAL_AT_PARENTS_DEATH = 1

_log = logging.getLogger(__name__)


class Child:
    """A process, and the thread that starts it and waits for it.

    `launch` starts it with the `preexec_fn` that it is given. `greet` waits until it serves, and
    gives its URL.
    """

    def __init__(
        self,
        name: str,
        launch: Callable[..., Popen[bytes]],
        greet: Callable[[Popen[bytes]], str],
        *,
        restarts: bool,
    ) -> None:
        self.name = name
        self.url: str | None = None
        """None unless it serves."""
        self.failure: KernelServeError | None = None
        """Why it last failed to start, or ended."""
        self._launch, self._greet, self._restarts = launch, greet, restarts
        self._process: Popen[bytes] | None = None
        self._launching, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep, name=name, daemon=True)
        self._thread.start()

    def stop(self, how: signal.Signals) -> None:
        with self._launching:
            self._stopping.set()
            if self._process:
                self._process.send_signal(how)

    def wait(self, deadline: float) -> None:
        self._thread.join(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))

    def _keep(self) -> None:
        pause_s = 0.0
        while True:
            try:
                served_s = self._run()
            except (KernelServeError, OSError) as error:
                self.failure = (
                    error if isinstance(error, KernelServeError) else DeviceError(str(error))
                )
                served_s = 0
            if self._stopping.is_set() or not self._restarts:
                return
            pause_s = next_pause_s(pause_s, served_s)
            _log.error("%s starts again in %g s: %s", self.name, pause_s, self.failure)
            if self._stopping.wait(pause_s):
                return

    def _run(self) -> float:
        """Gives the time for which it served."""
        with self._launching:
            if self._stopping.is_set():
                return 0
            self._process = process = self._launch(preexec_fn=tied_to_this_thread())
        with process:
            deadline = time.monotonic() + START_TIMEOUT_S
            limit = threading.Timer(START_TIMEOUT_S, process.kill)
            limit.daemon = True
            limit.start()
            try:
                self.url = self._greet(process)
            except KernelServeError:
                if time.monotonic() >= deadline:
                    raise DeviceError(f"it did not start in {START_TIMEOUT_S} s") from None
                process.kill()
                raise
            finally:
                limit.cancel()
            started = time.monotonic()
            self.failure = DeviceError(f"it {ending(process.wait())}")
            self.url = None
        return time.monotonic() - started


def next_pause_s(last_pause_s: float, served_s: float) -> float:
    if served_s >= _STEADY_S:
        return FIRST_PAUSE_S
    return min(max(2 * last_pause_s, FIRST_PAUSE_S), LONGEST_PAUSE_S)


def await_start(children: Sequence[Child]) -> None:
    """Until each serves or has failed, except that one which hangs does not hold up the rest."""
    deadline = float("inf")
    while not all(child.url or child.failure for child in children):
        if any(child.url for child in children):
            deadline = min(deadline, time.monotonic() + STRAGGLER_S)
        if time.monotonic() > deadline:
            return
        time.sleep(_POLL_S)


def stop(children: Sequence[Child], how: signal.Signals, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    for child in children:
        child.stop(how)
    for child in children:
        child.wait(deadline)


@contextmanager
def family() -> Iterator[list[Child]]:
    """Those in the list are killed at the end, if they are still there."""
    children: list[Child] = []
    try:
        yield children
    finally:
        stop(children, signal.SIGKILL, _KILL_TIMEOUT_S)


def ending(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with code {status}"


def tied_to_this_thread() -> Callable[[], None]:
    """A `preexec_fn`: Linux kills the child when the thread that started it is gone."""
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def tie() -> None:
        prctl(_SIGNAL_AT_PARENTS_DEATH, ctypes.c_long(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)

    return tie


def replica_name(number: int) -> str:
    """As `haproxy.cfg` knows it."""
    return f"kernelserve-{number}"
