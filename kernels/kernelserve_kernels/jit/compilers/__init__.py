"""Compilers turn a kernel's source into a binary. None of them needs a device."""

from typing import Protocol


class Compiler(Protocol):
    fingerprint: str
    """All that shapes a binary besides its source: target (first), version, flags, prelude."""

    def compile(self, source: str) -> bytes:
        """Safe to call from several threads. Raises `DeviceError` with the compiler's log."""
