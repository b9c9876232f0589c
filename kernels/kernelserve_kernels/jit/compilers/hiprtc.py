"""AMD's run-time compiler. It runs in a child process, because some targets make it crash."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.jit.compilers.process import run_compiler, scratch_directory

_FLAGS = ("-O3", "-std=c++17", "-fuse-cuid=none")
_CHILD = Path(__file__).with_name("hiprtc_child.py")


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
            f"ROCm was not found: install it, or add its lib folder to LD_LIBRARY_PATH ({error})"
        ) from error
    if status:
        raise DeviceError(f"hipRuntimeGetVersion failed with {status.name}")
    return f"{number // 10_000_000}.{number // 100_000 % 100}.{number % 100_000}"


class HiprtcCompiler:
    def __init__(self, architecture: str) -> None:
        target, version = bare_architecture(architecture), rocm_version()
        self._name = f"hiprtc {version} for {target}"
        # With -P, the child's imports do not look in this folder, which has a `hiprtc` of its own.
        self._command = (sys.executable, "-P", str(_CHILD), f"--offload-arch={target}", *_FLAGS)
        self.fingerprint = " ".join((target, "hiprtc", version, *_FLAGS))

    def compile(self, source: str) -> bytes:
        with scratch_directory() as scratch:
            output = scratch / "kernel.hsaco"
            run_compiler(
                self._name,
                (*self._command, str(output)),
                source,
                scratch,
                crash_hint="This version of ROCm may not know that architecture.",
            )
            return output.read_bytes()
