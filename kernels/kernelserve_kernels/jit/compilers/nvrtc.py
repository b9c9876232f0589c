"""NVIDIA's run-time compiler. It makes machine code, so that the driver has nothing to compile."""

from typing import Any

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.jit.compilers.process import compile_failed

# NVRTC has a cache of its own, which would start the driver and keep a second copy of each kernel.
_FLAGS = ("--std=c++17", "-default-device", "--no-cache")


class NvrtcCompiler:
    def __init__(self, architecture: str) -> None:
        try:
            from cuda.bindings import nvrtc

            self._nvrtc = nvrtc
            major, minor = self._call("nvrtcVersion")
        except (ImportError, RuntimeError) as error:
            raise DeviceError(
                f"NVRTC was not found: install kernelserve with its `cuda` extra ({error})"
            ) from error
        self._name = f"NVRTC {major}.{minor} for {architecture}"
        self._flags = [flag.encode() for flag in (f"--gpu-architecture={architecture}", *_FLAGS)]
        self.fingerprint = " ".join((architecture, "nvrtc", f"{major}.{minor}", *_FLAGS))

    def compile(self, source: str) -> bytes:
        (program,) = self._call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
        try:
            (status,) = self._nvrtc.nvrtcCompileProgram(program, len(self._flags), self._flags)
            if status:
                log = self._fetch("ProgramLog", program).decode(errors="replace").rstrip("\0")
                raise compile_failed(f"{self._name} failed", log or status.name)
            return self._fetch("CUBIN", program)
        finally:
            self._call("nvrtcDestroyProgram", program)

    def _fetch(self, product: str, program: Any) -> bytes:
        (size,) = self._call(f"nvrtcGet{product}Size", program)
        content = bytearray(size)
        self._call(f"nvrtcGet{product}", program, content)
        return bytes(content)

    def _call(self, name: str, *arguments: Any) -> list[Any]:
        status, *results = getattr(self._nvrtc, name)(*arguments)
        if status:
            raise compile_failed(f"{name} failed with {status.name}")
        return list(results)
