"""AMD's run-time compiler."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.jit.compilers import Recipe
from kernelserve_kernels.jit.compilers.process import RTC_CHILD, CompilerCommand, compile_failed

_FLAGS = ("-O3", "-std=c++17", "-fuse-cuid=none")
_EMPTY_KERNEL = 'extern "C" __global__ void kernel() {}'
_ALWAYS_KNOWN = "gfx90a"


def bare_architecture(name: str) -> str:
    """gfx942 for `gfx942:sramecc+:xnack-`. Code built for it runs in every such mode."""
    return name.partition(":")[0]


def hip_runtime() -> Any:
    """hip-python's module. It loads ROCm's library on the first call."""
    return import_module("rocm.bindings.hip")


def rocm_version() -> str:
    """The HIP runtime's version, which needs no GPU. hiprtc's own number never changes."""
    try:
        status, number = hip_runtime().hipRuntimeGetVersion()
    except ImportError as error:
        raise DeviceError(f"hip-python is not installed ({error})") from error
    except RuntimeError as error:
        raise DeviceError(
            "ROCm was not found: install 6.3 or later in /opt/rocm or as the rocm_sdk wheels, "
            f"or set ROCM_PATH to its folder and add $ROCM_PATH/lib to LD_LIBRARY_PATH ({error})"
        ) from error
    if status:
        raise DeviceError(f"hipRuntimeGetVersion failed with {status.name}")
    return f"{number // 10_000_000}.{number // 100_000 % 100}.{number % 100_000}"


def _flags(target: str) -> tuple[str, ...]:
    return f"--offload-arch={target}", *_FLAGS


class HiprtcCompiler:
    def __init__(self, architecture: str) -> None:
        target, version = bare_architecture(architecture), rocm_version()
        library = import_module("rocm.bindings.util.paths").get_library_path("hiprtc")
        self._command = CompilerCommand(
            f"hiprtc {version} for {target}",
            (*RTC_CHILD, "hiprtc", os.fsdecode(library)),
            # ROCm 7 would keep a second copy of each kernel, in the home folder.
            {"AMD_COMGR_CACHE": "0"},
        )
        self._target = target
        self.fingerprint = " ".join((target, "hiprtc", version, *_FLAGS))
        self.recipe = Recipe("hiprtc", (os.fsdecode(library),), _flags(target), self.fingerprint)

    def compile(self, source: str, is_wanted: Callable[[], bool] = lambda: True) -> bytes:
        try:
            return self._build(source, self._target, is_wanted)
        except DeviceError as error:
            # hiprtc has no list of its targets, and ROCm 6 crashes on any other without a word.
            if self._knows(self._target, is_wanted) or not self._knows(_ALWAYS_KNOWN, is_wanted):
                raise
            raise compile_failed(
                f"{self._command.name} failed: this ROCm does not know that architecture. "
                "Install a ROCm that supports it; gfx950 needs ROCm 7"
            ) from error

    def _knows(self, target: str, is_wanted: Callable[[], bool]) -> bool:
        try:
            self._build(_EMPTY_KERNEL, target, is_wanted)
        except DeviceError:
            return False
        return True

    def _build(self, source: str, target: str, is_wanted: Callable[[], bool]) -> bytes:
        return self._command.build(source, _flags(target), is_wanted)
