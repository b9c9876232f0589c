"""The compiler for a caller's source, by the architecture that it is for."""

import os
import shutil
from functools import cache, lru_cache
from pathlib import Path

from kernelserve_api.errors import DeviceError, InvalidRequest
from kernelserve_kernels.confinement import loaded_libraries
from kernelserve_kernels.jit.compilers import Compiler, Recipe
from kernelserve_kernels.jit.compilers.hiprtc import HiprtcCompiler
from kernelserve_kernels.jit.compilers.host import HostCompiler, find_toolchain
from kernelserve_kernels.jit.compilers.nvrtc import NvrtcCompiler
from kernelserve_kernels.jit.compilers.process import CompilerCommand
from kernelserve_kernels.jit.custom.dialect import simulator_flags


def compiler_for(arch: str | None, own: Compiler) -> Compiler:
    """`own` is the device's compiler. Any other must be installed, but needs no GPU."""
    return own if arch is None or arch == own.fingerprint.split()[0] else _another(arch)


@lru_cache(maxsize=32)
def _another(arch: str) -> Compiler:
    try:
        return NvrtcCompiler(arch) if arch.startswith("sm_") else HiprtcCompiler(arch)
    except DeviceError as error:
        raise InvalidRequest(
            f"this node cannot compile for {arch}: {error}", field="arch"
        ) from None


def recipe_for(arch: str | None, own: Compiler) -> Recipe:
    """Where the device is no GPU, a caller's source is built for the simulator."""
    compiler = compiler_for(arch, own)
    return _for_simulator() if isinstance(compiler, HostCompiler) else compiler.recipe


@cache
def _for_simulator() -> Recipe:
    toolchain = find_toolchain()
    recipe = HostCompiler(toolchain).recipe
    return recipe._replace(flags=tuple(simulator_flags(toolchain)), files=_files_of(recipe.command))


def _files_of(command: tuple[str, ...]) -> tuple[str, ...]:
    """A host compiler's programs, and the folders of its libraries. None has a header."""

    def find(name: str) -> Path:
        return Path(shutil.which(name) or name).resolve()

    def ask(option: str) -> Path:
        return find(CompilerCommand(command[0], command).ask(option).strip())

    programs = [find(command[0]), *(ask(f"-print-prog-name={name}") for name in ("as", "ld"))]
    files = [ask("-print-prog-name=cc1plus"), ask("-print-file-name=libgcc.a")]
    files += [Path(path) for path in loaded_libraries() if "/libc.so" in path]
    folders = [file.parent for file in files if file.exists()]
    # One that is not the system's has its parts beside it.
    if (home := programs[0].parent) != Path("/usr/bin"):
        folders += [home, home.parent / "lib"]
    return tuple(sorted({*map(os.fspath, programs + folders), "/etc/ld.so.cache"}))
