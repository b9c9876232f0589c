"""NVIDIA's run-time compiler. It makes machine code, so that the driver has nothing to compile."""

from collections.abc import Callable

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.jit.compilers import Recipe
from kernelserve_kernels.jit.compilers.process import RTC_CHILD, CompilerCommand

# NVRTC has a cache of its own, which would start the driver and keep a second copy of each kernel.
_FLAGS = ("--std=c++17", "-default-device", "--no-cache")


class NvrtcCompiler:
    def __init__(self, architecture: str) -> None:
        try:
            from cuda.bindings import nvrtc
            from cuda.pathfinder import load_nvidia_dynamic_lib

            _, major, minor = nvrtc.nvrtcVersion()
            _, targets = nvrtc.nvrtcGetSupportedArchs()
            library = str(load_nvidia_dynamic_lib("nvrtc").abs_path)
        except (ImportError, RuntimeError) as error:
            raise DeviceError(
                f"NVRTC was not found: install kernelserve with its `cuda` extra ({error})"
            ) from error
        if int(architecture.removeprefix("sm_").rstrip("af")) not in targets:
            raise DeviceError(
                f"NVRTC {major}.{minor}, of the `cuda` extra, cannot build for {architecture}: "
                f"it needs a GPU from sm_{min(targets)} to sm_{max(targets)}"
            )
        self.major_version: int = major
        name = f"NVRTC {major}.{minor} for {architecture}"
        self._command = CompilerCommand(name, (*RTC_CHILD, "nvrtc", library))
        self._flags = (f"--gpu-architecture={architecture}", *_FLAGS)
        self.fingerprint = " ".join((architecture, "nvrtc", f"{major}.{minor}", *_FLAGS))
        self.recipe = Recipe("nvrtc", (library,), self._flags, self.fingerprint)

    def compile(self, source: str, is_wanted: Callable[[], bool] = lambda: True) -> bytes:
        return self._command.build(source, self._flags, is_wanted)
