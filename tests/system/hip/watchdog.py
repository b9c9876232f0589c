"""A server's watchdog with its time in the test's hands, so that no stall can pass for a hang."""

import os
from pathlib import Path
from types import SimpleNamespace

from tests.service.holds import Hold, hold_fault_grace
from tests.service.support import after


class Watchdog:
    def __init__(self, folder):
        self._folder = Path(folder)
        self._clock = self._folder / "clock"  # its length is the time, so it changes atomically
        self.grace = Hold(folder)
        """The time between a fault and the exit."""

    def prefix(self, change="pass"):
        """Starts a server at time 0, as `after` does."""
        self._clock.touch()
        return after(f"import {__name__} as m; m.Watchdog('{self._folder}').install(); {change}")

    def set_time(self, seconds):
        os.truncate(self._clock, seconds)

    def install(self):
        from kernelserve_service.node import worker

        worker.time = SimpleNamespace(monotonic=lambda: self._clock.stat().st_size)
        hold_fault_grace(self.grace)
