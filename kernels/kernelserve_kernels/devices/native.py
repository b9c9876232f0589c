"""Native code in this process: shared libraries loaded from bytes, and the threads that run it."""

import ctypes
import fcntl
import itertools
import os
import struct
import threading
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_double, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.jit.cache import KernelCache
from kernelserve_kernels.jit.compilers.host import HostCompiler, Toolchain

_SEALABLE = 3  # MFD_CLOEXEC | MFD_ALLOW_SEALING, which only Linux has
_HEADER = struct.Struct("Pqq")

_serial_numbers = itertools.count()
_support_libraries: dict[str, "Library"] = {}
_support_lock = threading.Lock()


@cache
def _dlclose() -> Any:
    return ctypes.CFUNCTYPE(c_int, c_void_p)(("dlclose", ctypes.CDLL(None)))


class Library:
    """A shared library that never touches a disk, which may be full or mounted `noexec`."""

    def __init__(
        self, binary: bytes, mode: int = os.RTLD_LOCAL, first: Callable[[], None] = lambda: None
    ) -> None:
        """`first` is called just before any of the library's code can run."""
        self.binary = binary
        # `dlopen` takes a path that it has seen for the library that it loaded then, and descriptor
        # numbers come round again. So each load spells its path differently.
        detour = f"{next(_serial_numbers):b}".replace("0", "/").replace("1", "./")
        try:
            with open(os.memfd_create("kernelserve", _SEALABLE), "wb") as file:
                file.write(binary)
                file.flush()
                fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)  # or its code could fill it
                first()
                self._library = ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}", mode)
        except OSError as error:
            raise DeviceError(f"cannot load a compiled kernel: {error}") from error
        # At exit a daemon thread may still be running the code.
        weakref.finalize(self, _dlclose(), self._library._handle).atexit = False

    def function(self, name: str, result: Any, *arguments: Any) -> Any:
        """Calls release the GIL. The function is valid for as long as the library is."""
        try:
            return ctypes.CFUNCTYPE(result, *arguments)((name, self._library))
        except AttributeError as error:
            raise DeviceError(f"the compiled kernel does not export `{name}`") from error

    def address(self, name: str) -> int:
        return ctypes.cast(self.function(name, None), c_void_p).value or 0


def support_binary(path: str, toolchain: Toolchain, cache_dir: Path | None) -> bytes:
    """A part of the runtime that is written in C++."""
    if path in _support_libraries and cache_dir is None:
        return _support_libraries[path].binary
    # Even if it is loaded, the next process that uses this cache should not have to compile it.
    compiler = HostCompiler(toolchain, ("-O2", "-pthread"))
    return KernelCache(cache_dir, compiler).binary(Kernel.of(path))[0]


def support_library(path: str, binary: bytes) -> Library:
    """Each is loaded once, for good, and globally."""
    with _support_lock:
        if path not in _support_libraries:
            _support_libraries[path] = Library(binary, os.RTLD_GLOBAL)
        return _support_libraries[path]


class Threads:
    """The threads of `host/threads.cpp`. The caller of `run` is one of the `count`."""

    SOURCE = "host/threads.cpp"

    def __init__(self, count: int, binary: bytes) -> None:
        library = support_library(self.SOURCE, binary)
        self._run = library.function("ks_threads_run", c_double, c_void_p, c_char_p, c_int64)
        self._stop = library.function("ks_threads_stop", None, c_void_p)
        self._team = library.function("ks_threads_start", c_void_p, c_int)(count)
        if not self._team:
            raise DeviceError(f"cannot start {count} threads: set KERNELSERVE_THREADS to fewer")
        free = library.function("ks_threads_free", None, c_void_p)
        weakref.finalize(self, free, self._team).atexit = False

    @staticmethod
    def pack(function: int, tasks: int, arguments: bytes) -> bytes:
        return _HEADER.pack(function, tasks, len(arguments)) + arguments

    def run(self, packed: bytes) -> float:
        """Run packed launches in order, and return the milliseconds taken."""
        milliseconds: float = self._run(self._team, packed, len(packed))
        return milliseconds

    def stop(self) -> None:
        """Later launches run on their caller alone."""
        self._stop(self._team)
