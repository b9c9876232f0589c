"""The C++ compiler that builds shared libraries for this machine's own processor."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.jit.compilers import Recipe
from kernelserve_kernels.jit.compilers.process import CompilerCommand

_NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_WIDE_VECTORS = "-mevex512"
_FLAGS = (
    *("-std=c++17", "-fPIC", "-shared", "-pipe", "-g0", "-fno-exceptions", "-fno-rtti"),
    # Nothing may reorder arithmetic or assume that it is finite.
    *("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
    # Kernels have many names in common, and each must mean its own.
    *("-fno-semantic-interposition", "-Wl,-Bsymbolic"),
)
_CLANG_FLAGS = ("-ffp-contract=on",)  # with "fast", it would ignore a pragma that forbids fusing
_GCC_FLAGS = (
    *("-fno-gnu-unique", "-nodefaultlibs", "-lc", "-lgcc"),
    "-ffp-contract=fast",
    # A test of a formula's constant must leave the loop over lanes, or that is not vectorised.
    "-funswitch-loops",
    # These turn a formula's few selects into many branches, which vectorise badly.
    *("-fno-thread-jumps", "-fno-tree-pre"),
    # A short loop that straddles two cache lines can cost a kernel a fifth of its speed.
    "-falign-loops=64",
)
# By the macro that announces it: an instruction set, and the float32 lanes of its vectors.
_VECTOR_UNITS = {
    "__AVX512F__": ("avx512", 16),
    "__AVX2__": ("avx2", 8),
    "__AVX__": ("avx", 8),
    "__SSE2__": ("sse2", 4),
    "__ARM_NEON": ("neon", 4),
}
_ADVICE = (
    "Install g++ or clang++ (on Debian and Ubuntu: apt install g++), set CXX, or install "
    "kernelserve with its `cpu` extra, which brings a compiler: pip install '.[cpu]'"
)


@dataclass(frozen=True)
class Toolchain:
    """A working compiler. Its predefined macros tell its version and the processor's features."""

    command: tuple[str, ...]
    macros: dict[str, str]

    @property
    def is_clang(self) -> bool:
        return "__clang__" in self.macros

    @property
    def version(self) -> str:
        version = self.macros["__VERSION__"].strip('"')
        return version if self.is_clang else f"GCC {version}"

    @property
    def target(self) -> str:
        return f"{platform.machine()}-{self._vector_unit[0]}"

    @property
    def lanes(self) -> int:
        return self._vector_unit[1]

    @property
    def _vector_unit(self) -> tuple[str, int]:
        units = (unit for macro, unit in _VECTOR_UNITS.items() if macro in self.macros)
        return next(units, ("generic", 4))


def find_toolchain() -> Toolchain:
    """`CXX` if it is set, and otherwise the first of the system's compilers and zig that works."""
    if chosen := os.environ.get("CXX", "").strip():
        try:
            return _probe(tuple(shlex.split(chosen)))
        except (DeviceError, ValueError) as error:
            raise DeviceError(f"CXX={chosen} is not a working C++ compiler: {error}") from error
    failures = ""
    for command in _installed():
        try:
            return _probe(command)
        except DeviceError as error:
            failures += f"\n{error}"
    raise DeviceError(f"no C++ compiler was found. {_ADVICE}{failures}")


def _installed() -> Iterator[tuple[str, ...]]:
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            yield (path,)
    if (zig := importlib.util.find_spec("ziglang")) and zig.origin:
        # `zig c++` would first spend minutes on building a standard library that no kernel uses.
        yield (str(Path(zig.origin).with_name("zig")), "cc")


@cache
def _probe(command: tuple[str, ...]) -> Toolchain:
    options = (_NATIVE, "-std=c++17", "-dM", "-E", "-x", "c++", os.devnull)
    listing = CompilerCommand(command[0], command).ask(*options)
    definitions = (line.removeprefix("#define ").partition(" ") for line in listing.splitlines())
    macros = {name: value for name, _, value in definitions}
    if "__GNUC__" not in macros:
        raise DeviceError(f"{command[0]} is neither GCC nor Clang")
    # On a processor that is newer than itself, zig 0.13 finds AVX-512 but not its wide registers.
    if "__EVEX256__" in macros and "__EVEX512__" not in macros and _WIDE_VECTORS not in command:
        return _probe((*command, _WIDE_VECTORS))
    return Toolchain(command, macros)


def host_flags(toolchain: Toolchain, flags: Sequence[str]) -> list[str]:
    """All the flags of a library that needs only libc and libm."""
    common = [_NATIVE, *_FLAGS, "-lm", *(_CLANG_FLAGS if toolchain.is_clang else _GCC_FLAGS)]
    if "__AVX512F__" in toolchain.macros:
        # A loop over lanes must fill whole registers, or its halves meet in memory.
        common.append("-mprefer-vector-width=512")
    if "__x86_64__" in toolchain.macros and not toolchain.is_clang:
        # With this tuning, GCC 11 and 12 can drop a mask of 0xffff0000 on a float's bits.
        common.append("-mtune-ctrl=^fast_prefix")
    return [*common, *flags]


class HostCompiler:
    """Builds `before + source + after` into a library."""

    def __init__(
        self,
        toolchain: Toolchain,
        flags: Sequence[str] = ("-O2",),
        *,
        before: str = "",
        after: str = "",
    ) -> None:
        self._toolchain = toolchain
        self._flags = host_flags(toolchain, flags)
        self._before, self._after = before, after
        macros = sorted(toolchain.macros.items())
        details = (toolchain.command[1:], macros, self._flags, before, after)
        digest = hashlib.sha256(repr(details).encode()).hexdigest()
        self.fingerprint = f"{toolchain.target} {toolchain.version} {digest}"
        self.recipe = Recipe("host", toolchain.command, tuple(self._flags), self.fingerprint)

    def unit(self, source: str) -> str:
        return f'{self._before}\n#line 1 "kernel.cpp"\n{source}\n{self._after}'

    def compile(self, source: str, is_wanted: Callable[[], bool] = lambda: True) -> bytes:
        command = self._toolchain.command
        return CompilerCommand(command[0], command).build(self.unit(source), self._flags, is_wanted)
