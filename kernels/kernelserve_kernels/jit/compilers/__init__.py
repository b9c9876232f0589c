"""Compilers turn a kernel's source into a binary. None of them needs a device."""

from collections.abc import Callable
from typing import NamedTuple, Protocol


class CompileAbandoned(Exception):
    """Nobody wants the kernel any more."""


class Recipe(NamedTuple):
    """How a compiler is called, for a process that does that by itself."""

    api: str
    """hiprtc, nvrtc or host."""
    command: tuple[str, ...]
    """The library, or the program."""
    flags: tuple[str, ...]
    fingerprint: str
    files: tuple[str, ...] = ()
    """What a program must be able to read."""


class Compiler(Protocol):
    fingerprint: str
    """All that shapes a binary besides its source: target (first), version, flags, prelude."""
    recipe: Recipe

    def compile(self, source: str, is_wanted: Callable[[], bool] = lambda: True) -> bytes:
        """Safe to call from several threads. Raises `DeviceError` with the compiler's log.

        It asks `is_wanted` about every 50 ms. At a no, it stops and raises `CompileAbandoned`.
        """
