"""The two protocols of a backend: a compiler, which needs no device, and a device."""

from collections.abc import Mapping, Sequence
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

    @property
    def address(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


def check_range(memory: Memory, offset: int, nbytes: int) -> None:
    if not 0 <= offset <= offset + nbytes <= memory.nbytes:
        raise DeviceError(f"{nbytes} bytes at {offset} lie outside a buffer of {memory.nbytes}")


class Call(NamedTuple):
    """A launch that is ready to run: `arguments` is the kernel's `Args`, packed."""

    program: Program
    blocks: int
    threads: int
    arguments: bytes


class Device(Protocol):
    """Every method is safe to call from any thread, and blocks until its work is done.

    Failures are `OutOfMemory`, after which the device still works, or `DeviceError`.
    """

    @property
    def facts(self) -> Facts: ...

    @property
    def compiler(self) -> Compiler: ...

    @property
    def fault(self) -> str | None:
        """Why the device can no longer be used, once a fatal error has happened."""

    def load(self, binary: bytes) -> Program: ...

    def allocate(self, nbytes: int) -> Memory:
        """Pooled memory with undefined contents."""

    def host_buffer(self, nbytes: int) -> Bytes:
        """Pooled host memory, 64-byte aligned, that the device copies from at full speed."""

    def upload(self, data: Bytes, *, borrow: bool = False) -> Memory:
        """With `borrow`, a device that can read `data` in place may refer to it and not copy."""

    def download(self, memory: Memory, offset: int, nbytes: int) -> Bytes:
        """Bytes of device memory, to read only: they may be the memory itself."""

    def run(self, calls: Sequence[Call]) -> float:
        """Run the calls in order, and return the device's time in milliseconds."""

    def describe(self) -> Mapping[str, Any]:
        """Diagnostics beyond the facts, with `memory_used_bytes` and `memory_pooled_bytes`."""

    def close(self) -> None: ...
