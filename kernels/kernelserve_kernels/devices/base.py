"""What every device offers: memory, programs, and work that is submitted and then awaited once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.jit.cache import Program
from kernelserve_kernels.jit.compilers import Compiler

Bytes: TypeAlias = NDArray[np.uint8]
"""Flat host memory. If it is pooled, it is reused only when no view of it is left."""


class Memory(Protocol):
    """Device memory, aligned to `BUFFER_ALIGNMENT`. It is released with its last reference."""

    address: int
    nbytes: int


@dataclass(eq=False)
class Span:
    """Memory that lies in something else, which it keeps alive."""

    address: int
    nbytes: int
    owner: object = None


class Shared(NamedTuple):
    """Memory that another process can map."""

    memory: Memory
    handle: bytes | int
    """A GPU's handle, or a file descriptor. It is valid for as long as the memory is held."""


class Dispatch(NamedTuple):
    """A launch that is ready to run: `arguments` is the kernel's `Args`, packed."""

    program: Program
    blocks: int
    threads: int
    arguments: bytes


class Recording(list[Dispatch]):
    """A step that its device has made ready to run many times, with one call each time."""

    handle: Any = None
    """The device's own form of the launches."""


class Submission(NamedTuple):
    """Work that a device does in this order. Each step is timed by itself."""

    uploads: Sequence[tuple[Memory, Bytes]] = ()
    steps: Sequence[Sequence[Dispatch]] = ()
    downloads: Sequence[Memory] = ()
    landings: Mapping[int, Bytes] = {}
    """Where some downloads go, by their position. Each is a part of what `register` gave."""

    def check(self) -> None:
        for memory, data in self.uploads:
            if data.nbytes > memory.nbytes:
                raise DeviceError(f"{data.nbytes} bytes reach outside a buffer of {memory.nbytes}")
        for at, data in self.landings.items():
            if data.nbytes != self.downloads[at].nbytes:
                raise DeviceError("a download and its landing differ in size")


class Completion(NamedTuple):
    step_ms: list[float]
    downloads: list[Bytes]
    """To read only: they may be the device's own memory."""


class Ticket(NamedTuple):
    wait: Callable[[], Completion]
    """Call this once, and keep the memory that the kernels use until it returns or raises."""


class Device(Protocol):
    """Every method is safe to call from any thread.

    Failures are `OutOfMemory`, after which the device still works, or `DeviceError`.
    """

    facts: Facts
    lanes: int
    """How many submissions can be in progress at once. Another waits until one is awaited."""
    slice_effort: int
    """How much of a routine's `effort` it does in a tenth of a second, at its slowest."""
    fault: str | None
    """Why the device can no longer be used, once a fatal error has happened."""

    @property
    def compiler(self) -> Compiler: ...

    def load(self, binary: bytes) -> Program: ...

    def allocate(self, nbytes: int) -> Memory:
        """Pooled memory with undefined contents."""

    def share(self, nbytes: int) -> Shared:
        """At least this much memory, with undefined contents. Its handle opens no other."""

    def borrow(self, data: Bytes) -> Memory | None:
        """`data` as device memory, if kernels can read it where it lies."""

    def host_buffer(self, nbytes: int) -> Bytes:
        """Pooled host memory, 64-byte aligned, that the device copies from at full speed."""

    def register(self, pages: Bytes) -> Bytes:
        """The same host memory, which the device now copies to and from at full speed."""

    def record(self, step: Sequence[Dispatch]) -> Sequence[Dispatch]:
        """The same step, in the form that is quickest to submit again. Run it once at a time."""

    def limit_idle_host_memory(self, nbytes: int) -> None:
        """Keep no more than this in the pool, for later."""

    def submit(self, submission: Submission) -> Ticket:
        """Start the work. If this raises, none of it is still running."""

    def describe(self) -> Mapping[str, Any]:
        """Diagnostics beyond the facts, with `memory_used_bytes` and `memory_pooled_bytes`."""

    def close(self) -> None: ...
