"""What the devices that run on the host's own processor and memory have in common."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.devices import machine
from kernelserve_kernels.devices.base import Bytes, Memory, check_range
from kernelserve_kernels.devices.native import Threads
from kernelserve_kernels.devices.pool import Pool, host_block, view
from kernelserve_kernels.jit.compilers.host import find_toolchain


class HostDevice:
    fault: str | None = None

    def __init__(self, cache_dir: Path | None) -> None:
        if sys.platform != "linux":
            raise DeviceError(f"kernels run on Linux only, and this is {sys.platform}")
        self._toolchain = find_toolchain()
        self._thread_count = machine.thread_count()
        self._threads = Threads(self._thread_count, self._toolchain, cache_dir)
        self._memory_bytes = machine.memory_bytes()
        self._pool = Pool(
            "memory", host_block, capacity=self._memory_bytes, idle_limit=machine.idle_host_bytes()
        )

    def host_buffer(self, nbytes: int) -> Bytes:
        return view(self._pool.take(nbytes))

    def download(self, memory: Memory, offset: int, nbytes: int) -> Bytes:
        check_range(memory, offset, nbytes)
        return view(memory)[offset : offset + nbytes]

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
