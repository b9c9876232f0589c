"""What the devices that run on the host's own processor and memory have in common."""

import fcntl
import mmap
import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.devices import machine
from kernelserve_kernels.devices.base import (
    Bytes,
    Completion,
    Dispatch,
    Memory,
    Shared,
    Span,
    Submission,
    Ticket,
)
from kernelserve_kernels.devices.native import Threads
from kernelserve_kernels.devices.pool import Pool, host_block, view
from kernelserve_kernels.ir.descriptor import ceil_div
from kernelserve_kernels.jit.compilers.host import find_toolchain


class HostDevice(ABC):
    """The thread that submits does the work, so there is nothing to overlap it with."""

    lanes = 1
    fault: str | None = None
    _threads: Threads

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise DeviceError(f"kernels run on Linux only, and this is {sys.platform}")
        self._toolchain = find_toolchain()
        self._thread_count = machine.thread_count()
        self._memory_bytes = machine.memory_bytes()
        self._pool = Pool(
            "memory", host_block, capacity=self._memory_bytes, idle_limit=machine.idle_host_bytes()
        )

    def host_buffer(self, nbytes: int) -> Bytes:
        return view(self._pool.take(nbytes))

    def register(self, pages: Bytes) -> Bytes:
        return pages

    def record(self, step: Sequence[Dispatch]) -> Sequence[Dispatch]:
        return step

    def limit_idle_host_memory(self, nbytes: int) -> None:
        self._pool.limit_idle(nbytes)

    def share(self, nbytes: int) -> Shared:
        descriptor = os.memfd_create("kernelserve", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        memory = Span(0, ceil_div(nbytes, mmap.PAGESIZE) * mmap.PAGESIZE)
        weakref.finalize(memory, os.close, descriptor)
        os.ftruncate(descriptor, memory.nbytes)
        # If the other process could shrink it, this one would crash at its next read.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        memory.owner = pages = np.frombuffer(mmap.mmap(descriptor, memory.nbytes), np.uint8)
        memory.address = pages.ctypes.data
        return Shared(memory, descriptor)

    def borrow(self, data: Bytes) -> Memory | None:
        return None

    def submit(self, submission: Submission) -> Ticket:
        submission.check()
        for memory, data in submission.uploads:
            view(memory)[: data.nbytes] = data
        step_ms = [self._run(step) for step in submission.steps]
        downloads = list(map(view, submission.downloads))
        for at, landing in submission.landings.items():
            if landing.ctypes.data != submission.downloads[at].address:
                landing[:] = downloads[at]
            downloads[at] = landing
        return Ticket(lambda: Completion(step_ms, downloads))

    @abstractmethod
    def _run(self, step: Sequence[Dispatch]) -> float:
        """Run the kernels in order, and return their milliseconds."""

    def describe(self) -> Mapping[str, Any]:
        return {
            "compiler": self._toolchain.version,
            "threads": self._thread_count,
            "memory_used_bytes": self._pool.used_bytes,
            "memory_pooled_bytes": self._pool.idle_bytes,
        }

    def close(self) -> None:
        self._threads.stop()
        self._pool.close()
