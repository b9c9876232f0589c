"""The kernel cache: loaded programs in memory, over binaries on disk, over a compiler."""

import hashlib
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, get_args

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.jit.compilers import Compiler
from kernelserve_kernels.jit.disk import DEFAULT_LIMIT_BYTES, DiskCache
from kernelserve_kernels.jit.source import render

Tier: TypeAlias = Literal["memory", "disk", "compiled"]
"""Where a kernel came from, the fastest first."""

_TIERS: tuple[Tier, ...] = get_args(Tier)

log = logging.getLogger(__name__)


class Program(Protocol):
    """A loaded kernel. It is unloaded with its last reference."""


def slowest(tiers: Iterable[Tier]) -> Tier:
    return max(tiers, key=_TIERS.index, default="memory")


class KernelCache:
    """Safe to share between threads. With no directory it has only the memory tier."""

    def __init__(
        self,
        directory: Path | str | None,
        compiler: Compiler,
        load: Callable[[bytes], Program] = bytes,
        *,
        max_programs: int = 2048,
        max_disk_bytes: int = DEFAULT_LIMIT_BYTES,
    ) -> None:
        self._disk = None if directory is None else DiskCache(Path(directory), max_disk_bytes)
        self._compiler = compiler
        self._load = load
        self._max_programs = max_programs
        self._lock = threading.Lock()
        self._programs: OrderedDict[Kernel, Program] = OrderedDict()  # least recently used first
        self._loading: dict[Kernel, Future[tuple[Program, Tier]]] = {}
        self.counts = dict.fromkeys(_TIERS, 0)
        """How many times each tier has served a kernel."""
        self.compile_seconds = 0.0

    def warm(self, kernel: Kernel) -> Program | None:
        """The program, if it is loaded. This only looks: it counts as no use."""
        return self._programs.get(kernel)

    def program(self, kernel: Kernel) -> tuple[Program, Tier]:
        """Callers that want the same cold kernel share one compile, and its result or error."""
        with self._lock:
            if (program := self._programs.get(kernel)) is not None:
                self._programs.move_to_end(kernel)
                self.counts["memory"] += 1
                return program, "memory"
            is_first = kernel not in self._loading
            outcome = self._loading.setdefault(kernel, Future())
        if is_first:
            try:
                outcome.set_result(self._admit(kernel))
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                with self._lock:
                    del self._loading[kernel]
        return outcome.result()

    def binary(self, kernel: Kernel) -> tuple[bytes, Tier]:
        source = render(kernel)
        if self._disk is None:
            return self._compile(kernel, source), "compiled"
        fingerprint = self._compiler.fingerprint
        key = hashlib.sha256(f"{fingerprint}\0{source}".encode()).hexdigest()
        if (binary := self._disk.read(key)) is None:
            with self._disk.lock(key):
                # Another process may have compiled it while we waited.
                if (binary := self._disk.read(key)) is None:
                    binary = self._compile(kernel, source)
                    self._disk.write(key, binary, source, _about(kernel, fingerprint))
                    return binary, "compiled"
        with self._lock:
            self.counts["disk"] += 1
        return binary, "disk"

    def describe(self) -> dict[str, Any]:
        report: dict[str, Any] = {
            "compiler": self._compiler.fingerprint,
            "served": dict(self.counts),
            "compile_seconds": self.compile_seconds,
            "memory": {"entries": len(self._programs), "max_entries": self._max_programs},
            "disk": None,
        }
        if disk := self._disk:
            entries, nbytes = disk.usage()
            report["disk"] = {
                "directory": str(disk.path),
                "entries": entries,
                "bytes": nbytes,
                "max_bytes": disk.limit_bytes,
                "problem": disk.problem,
            }
        return report

    def _admit(self, kernel: Kernel) -> tuple[Program, Tier]:
        binary, tier = self.binary(kernel)
        program = self._load(binary)
        with self._lock:
            self._programs[kernel] = program
            is_full = len(self._programs) > self._max_programs
            evicted = self._programs.popitem(last=False) if is_full else None
        del evicted  # Unloading can wait for the device, so it happens outside the lock.
        return program, tier

    def _compile(self, kernel: Kernel, source: str) -> bytes:
        start = time.perf_counter()
        try:
            binary = self._compiler.compile(source)
        except DeviceError as error:
            raise DeviceError(f"{kernel.path}: {error}", code=error.code) from None
        seconds = time.perf_counter() - start
        log.debug("compiled %s in %.2f s", kernel.path, seconds)
        with self._lock:
            self.counts["compiled"] += 1
            self.compile_seconds += seconds
        return binary


def _about(kernel: Kernel, fingerprint: str) -> dict[str, Any]:
    return {"kernel": kernel.path, "parameters": dict(kernel.parameters), "compiler": fingerprint}
