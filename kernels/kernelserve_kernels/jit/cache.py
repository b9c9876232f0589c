"""The kernel cache: loaded programs in memory, over binaries on disk, over a compiler."""

import hashlib
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, get_args

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.jit.compilers import CompileAbandoned, Compiler
from kernelserve_kernels.jit.disk import DEFAULT_LIMIT_BYTES, DiskCache
from kernelserve_kernels.jit.source import render

Tier: TypeAlias = Literal["memory", "disk", "compiled"]
"""Where a kernel came from, the fastest first."""

_TIERS: tuple[Tier, ...] = get_args(Tier)

log = logging.getLogger(__name__)


class Program(Protocol):
    """A loaded kernel. It is unloaded with its last reference."""


Loaded: TypeAlias = tuple[Program, Tier]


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
        compilers: int = 1,
        max_programs: int = 2048,
        max_disk_bytes: int = DEFAULT_LIMIT_BYTES,
    ) -> None:
        self._disk = None if directory is None else DiskCache(Path(directory), max_disk_bytes)
        self._compiler = compiler
        self._load = load
        self._max_programs = max_programs
        self._lock = threading.RLock()
        self._programs: OrderedDict[Kernel, Program] = OrderedDict()  # least recently used first
        self._tickets: dict[Kernel, list[Future[Loaded]]] = {}
        self.compilers = compilers
        # A kernel that is on disk must not wait behind compiles.
        self._readers = ThreadPoolExecutor(2, "reader")
        self._compilers = ThreadPoolExecutor(compilers, "compiler")
        self.counts = dict.fromkeys(_TIERS, 0)
        """How many times each tier has served a kernel."""
        self.compile_seconds = 0.0

    def warm(self, kernel: Kernel) -> Program | None:
        """The program, if it is loaded."""
        with self._lock:
            if (program := self._programs.get(kernel)) is not None:
                self._programs.move_to_end(kernel)
                self.counts["memory"] += 1
            return program

    def request(self, kernel: Kernel) -> Future[Loaded]:
        """A ticket for the program. One compile serves all tickets, and ends if none is left."""
        ticket: Future[Loaded] = Future()
        with self._lock:
            if (program := self.warm(kernel)) is not None:
                ticket.set_result((program, "memory"))
            else:
                if kernel not in self._tickets:
                    self._readers.submit(self._serve, kernel, may_compile=False)
                self._tickets.setdefault(kernel, []).append(ticket)
        return ticket

    def program(self, kernel: Kernel) -> Loaded:
        return self.request(kernel).result()

    def binary(
        self, kernel: Kernel, is_wanted: Callable[[], bool] = lambda: True
    ) -> tuple[bytes, Tier]:
        """From the disk or the compiler, on the calling thread."""
        source = render(kernel)
        if self._disk is None:
            return self._compile(kernel, source, is_wanted), "compiled"
        if stored := self._stored(source):
            return stored
        with self._disk.lock(key := self._key(source), is_wanted):
            if stored := self._stored(source):  # Another process has compiled it meanwhile.
                return stored
            binary = self._compile(kernel, source, is_wanted)
            self._disk.write(key, binary, source, _about(kernel, self._compiler.fingerprint))
        return binary, "compiled"

    def describe(self, kernels: bool = False) -> dict[str, Any]:
        return {
            "compiler": self._compiler.fingerprint,
            "served": dict(self.counts),
            "compile_seconds": self.compile_seconds,
            "memory": {"entries": len(self._programs), "max_entries": self._max_programs},
            "disk": self._disk and self._disk.describe(kernels),
        }

    def _serve(self, kernel: Kernel, may_compile: bool) -> None:
        def is_wanted() -> bool:
            with self._lock:
                return not all(ticket.cancelled() for ticket in self._tickets[kernel])

        outcome: Loaded | BaseException | None = None
        try:
            if not is_wanted():
                raise CompileAbandoned
            found = self.binary(kernel, is_wanted) if may_compile else self._stored(render(kernel))
            outcome = found and self._admit(kernel, *found)
        except CompileAbandoned:
            pass
        except BaseException as error:
            outcome = error
        with self._lock:
            if outcome is None and is_wanted():  # It is not on disk, or is wanted again.
                self._compilers.submit(self._serve, kernel, may_compile=True)
                return
            tickets = self._tickets.pop(kernel)
        for ticket in filter(Future.set_running_or_notify_cancel, tickets):
            if isinstance(outcome, BaseException):
                ticket.set_exception(outcome)
            elif outcome:
                ticket.set_result(outcome)

    def _key(self, source: str) -> str:
        return hashlib.sha256(f"{self._compiler.fingerprint}\0{source}".encode()).hexdigest()

    def _stored(self, source: str) -> tuple[bytes, Tier] | None:
        if self._disk is None or (binary := self._disk.read(self._key(source))) is None:
            return None
        with self._lock:
            self.counts["disk"] += 1
        return binary, "disk"

    def _admit(self, kernel: Kernel, binary: bytes, tier: Tier) -> Loaded:
        program = self._load(binary)
        with self._lock:
            self._programs[kernel] = program
            is_full = len(self._programs) > self._max_programs
            evicted = self._programs.popitem(last=False) if is_full else None
        del evicted  # Unloading can wait for the device, so it happens outside the lock.
        return program, tier

    def _compile(self, kernel: Kernel, source: str, is_wanted: Callable[[], bool]) -> bytes:
        start = time.perf_counter()
        try:
            binary = self._compiler.compile(source, is_wanted)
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
