"""A device and a clock that a test can hold, so that no test races a job or a timer.

A server gets them through its constructor. Files carry their state between the two processes.
"""

import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from kernelserve_kernels.devices import open_device


class Hold:
    """Whoever comes to it waits for as long as one file exists, and says so with another."""

    def __init__(self, folder):
        self.closed, self.waiting = Path(folder, "closed"), Path(folder, "waiting")

    @contextmanager
    def held(self):
        """Gives a condition: that something is waiting."""
        self.waiting.unlink(missing_ok=True)
        self.closed.touch()
        try:
            yield self.waiting.exists
        finally:
            self.closed.unlink()

    def wait(self):
        while self.closed.exists():
            self.waiting.touch()
            time.sleep(0.01)


class HeldDevice:
    """Another device, whose submissions first wait at a hold."""

    def __init__(self, device, hold):
        self._device, self._hold = device, hold

    def submit(self, submission):
        self._hold.wait()
        return self._device.submit(submission)

    def __getattr__(self, name):
        return getattr(self._device, name)


class HeldClock:
    """It stands still until it is advanced. Its file's length is the time, in seconds."""

    def __init__(self, folder):
        self._file = Path(folder, "clock")
        self._file.touch()

    def __call__(self):
        return self._file.stat().st_size

    def advance(self, seconds):
        os.truncate(self._file, self() + seconds)


class Held:
    """The test's end of both. `prefix` makes a `Server` use them."""

    def __init__(self, folder):
        self.device, self.clock = Hold(folder), HeldClock(folder)
        self.prefix = [sys.executable, "-P", __file__, folder]


def serve(command, wrap, clock=time.monotonic):
    """Do as the command line of a `Server` says, but on the device that `wrap` makes of its own."""
    from kernelserve_cli.serve import announce
    from kernelserve_service.server import Server
    from kernelserve_service.settings import Settings

    flags = command[command.index("serve") + 1 :]
    names = (flag.removeprefix("--").replace("-", "_") for flag in flags[::2])
    server = Server(
        Settings.load(**dict(zip(names, flags[1::2], strict=True))),
        lambda name, cache_dir: wrap(open_device(name, cache_dir)),
        clock,
    )
    announce(server.device, server.url, server.needs_token)
    server.run()


if __name__ == "__main__":
    held = Held(sys.argv[1])
    serve(sys.argv, lambda device: HeldDevice(device, held.device), held.clock)
