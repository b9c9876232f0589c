"""A server whose device has the fault that a file names.

Its kernels really run, but their times are made up, so no verdict depends on the machine's load.
"""

import os
import signal
import sys
import weakref
from dataclasses import replace
from pathlib import Path

from kernelserve_kernels.devices.base import Completion, Submission, Ticket
from kernelserve_kernels.devices.pool import view
from tests.held import serve

FLIPPED = (5, 7)
"""The row and column of the float32 whose last bit flips."""

_LONG_BATCH = 32  # Only a burn-in's calls have more steps.
_RESULT_BYTES = 512 << 10


class PlantedDevice:
    """`slow` doubles each time, and `throttle` a burn-in's. `flip` and `die` strike in its second
    call, when the first results have passed."""

    slice_effort = 1 << 60

    def __init__(self, device, fault):
        self._device, self._fault = device, fault
        self.facts = replace(device.facts, memory_bytes=64 << 20, cache_bytes=64 << 10)

    def __getattr__(self, name):
        return getattr(self._device, name)

    def allocate(self, nbytes):
        memory = self._device.allocate(nbytes)
        if nbytes >= _RESULT_BYTES:
            self._result = weakref.ref(memory)
        return memory

    def submit(self, work):
        fault, is_burn_in = self._fault.read_text(), len(work.steps) > _LONG_BATCH
        rest = work
        if is_burn_in and fault in ("flip", "die"):
            self._fault.write_text(f"{fault} next")
        elif is_burn_in and fault == "die next":
            os.kill(os.getpid(), signal.SIGKILL)
        elif is_burn_in and fault == "flip next":
            self._fault.write_text("")
            self._device.submit(Submission(work.uploads, work.steps[:1])).wait()
            view(self._result()).view("u4").reshape(-1, 4096)[FLIPPED] ^= 1
            rest = work._replace(uploads=(), steps=work.steps[1:])
        downloads = self._device.submit(rest).wait().downloads
        ms = 2.0 if fault == "slow" or (fault == "throttle" and is_burn_in) else 1.0
        return Ticket(lambda: Completion([ms] * len(work.steps), downloads))


def prefix(fault):
    """It makes a `Server` use this device."""
    return ["env", "--chdir", Path(__file__).parents[3], sys.executable, "-m", __name__, fault]


if __name__ == "__main__":
    serve(sys.argv, lambda device: PlantedDevice(device, Path(sys.argv[1])))
