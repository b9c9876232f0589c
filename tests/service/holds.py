"""Points at which a server waits for the test, so that no test races a clock or a job.

The server imports this module too. Each `hold_` function changes it before it starts.
"""

import os
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from tests.service.support import after

_POLL_S = 0.01


class Hold:
    """Whoever comes to it waits for as long as one file exists, and says so with another."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.closed, self.waiting = self.folder / "closed", self.folder / "waiting"

    @contextmanager
    def held(self):
        """Gives a condition: that something is waiting."""
        self.waiting.unlink(missing_ok=True)
        self.closed.touch()
        try:
            yield self.waiting.exists
        finally:
            self.closed.unlink()

    def stops(self):
        if is_closed := self.closed.exists():
            self.waiting.touch()
        return is_closed

    def wait(self):
        while self.stops():
            time.sleep(_POLL_S)


def holding(**holds):
    """A prefix for a server. Each keyword names a function below, and gives it its `Hold`."""
    changes = [
        f"sys.path.append({str(Path(__file__).parents[2])!r})",
        "from tests.service.holds import *",
        *(f"hold_{name}(Hold({str(hold.folder)!r}))" for name, hold in holds.items()),
    ]
    return after("; ".join(changes))


def hold_jobs(hold):
    """A job waits once it has the device."""
    from kernelserve_kernels.engine import Engine

    execute = Engine.execute

    def held(engine, job):
        hold.wait()
        return execute(engine, job)

    Engine.execute = held


def hold_parses(hold):
    """Large JSON waits in the process that is to parse it."""
    from kernelserve_service.http import messages

    messages.read_array = partial(_parse, hold, os.getpid(), messages.read_array)


def _parse(hold, server_pid, read_array, *arguments):
    assert os.getpid() != server_pid, "this parse would take the event loop's GIL"
    hold.wait()
    return read_array(*arguments)


def hold_fault_grace(hold):
    """The time between a fault and the exit lasts as long as the hold."""
    from kernelserve_service import server

    def sleep(seconds):
        return hold.wait() if seconds == server._FAULT_GRACE_S else time.sleep(seconds)

    server.time = SimpleNamespace(sleep=sleep)


def hold_head_timeout(hold):
    """The time for a request's head is up as soon as the hold ends, if its timer still runs."""
    from kernelserve_service.http import protocol

    time_out = protocol.Connection.timeout_keep_alive_handler

    def held(connection):
        if hold.stops():
            connection.timeout_keep_alive_task = connection.loop.call_later(
                _POLL_S, held, connection
            )
        else:
            time_out(connection)

    protocol.HEAD_TIMEOUT_S = _POLL_S
    protocol.Connection.timeout_keep_alive_handler = held


def hold_tensor_clock(hold):
    """Tensors do not age during the hold."""
    from kernelserve_service.node.residents import TensorStore

    now = 0

    def clock():
        nonlocal now
        return now if hold.stops() else (now := time.monotonic())

    TensorStore.__init__.__kwdefaults__["clock"] = clock
