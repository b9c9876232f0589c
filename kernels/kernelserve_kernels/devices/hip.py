"""AMD GPUs, through hip-python."""

import ctypes
import logging
import os
import resource

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.devices.diagnosis import why_rocm_finds_no_gpu
from kernelserve_kernels.devices.driver import (
    IPC_HANDLE_BYTES,
    DriverError,
    Handle,
    Invocation,
    check_number,
    checked,
)
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.jit.compilers.hiprtc import (
    HiprtcCompiler,
    bare_architecture,
    hip_runtime,
    rocm_version,
)

# Without it, each event flushes the caches. hip-python has no name for it.
_EVENT_DISABLE_SYSTEM_FENCE = 0x20000000
# HIP reports the L2 cache alone. Behind it these have an Infinity Cache, of at most this many MiB.
_INFINITY_CACHE_MIB = {
    "gfx942": 256,
    "gfx950": 256,
    "gfx1030": 128,
    "gfx1100": 96,
    "gfx1101": 64,
    "gfx1102": 32,
    "gfx1151": 32,
    "gfx1200": 32,
    "gfx1201": 64,
}

log = logging.getLogger(__name__)


def wave_size_of(architecture: str) -> int:
    """For where there is no device to ask: Instinct (gfx9) has 64 lanes, and RDNA 32."""
    return 64 if architecture.startswith("gfx9") else 32


def _units_per_processor(target: str) -> int:
    """HIP counts RDNA's workgroup processors, which are pairs of compute units."""
    is_rdna = target.startswith(("gfx10", "gfx11", "gfx120"))
    return 2 if is_rdna and os.environ.get("GPU_ENABLE_WGP_MODE") not in ("0", "false") else 1


def _check_version(version: str) -> None:
    release = tuple(map(int, version.split(".")))
    if release < (6,):
        raise DeviceError(f"HIP {version} is too old: install ROCm 6.3 or later")
    if release < (6, 3):
        log.warning("HIP %s is untested: ROCm 6.3 is the oldest that is supported", version)


class HipDriver:
    def __init__(self, number: int) -> None:
        version = rocm_version()  # This explains a missing hip-python or ROCm.
        _check_version(version)
        hip = hip_runtime()
        self._hip, self._number = hip, number
        try:
            checked(hip.hipInit, 0)
            check_number(number, checked(hip.hipGetDeviceCount))
        except DriverError as error:
            raise DeviceError(f"{why_rocm_finds_no_gpu()} (HIP {version}: {error})") from error
        properties = checked(hip.hipGetDeviceProperties, number)
        target = bare_architecture(properties.gcnArchName)
        units_per_processor = _units_per_processor(target)
        self.facts = Facts(
            name=f"hip:{number}",
            model=properties.name,
            target=target,
            wave_size=properties.warpSize,
            compute_units=properties.multiProcessorCount * units_per_processor,
            cache_bytes=max(properties.l2CacheSize, _INFINITY_CACHE_MIB.get(target, 0) << 20),
            memory_bytes=properties.totalGlobalMem,
            units_per_processor=units_per_processor,
        )
        self.compiler = HiprtcCompiler(target)
        self.details = {"architecture": properties.gcnArchName, "hip_version": version}
        # If it may dump core, ROCm 7 answers a fault by writing out the GPU's memory and aborting.
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))

    def activate(self) -> None:
        checked(self._hip.hipSetDevice, self._number)

    def allocate(self, nbytes: int) -> int:
        return int(checked(self._hip.hipMalloc, nbytes))

    def free(self, address: int) -> None:
        checked(self._hip.hipFree, address)

    def allocate_pinned(self, nbytes: int) -> int:
        return int(checked(self._hip.hipHostMalloc, nbytes, self._hip.hipHostMallocDefault))

    def free_pinned(self, address: int) -> None:
        checked(self._hip.hipHostFree, address)

    def register(self, address: int, nbytes: int) -> None:
        checked(self._hip.hipHostRegister, address, nbytes, self._hip.hipHostRegisterDefault)

    def unregister(self, address: int) -> None:
        checked(self._hip.hipHostUnregister, address)

    def export(self, address: int) -> bytes:
        handle = checked(self._hip.hipIpcGetMemHandle, address)
        return ctypes.string_at(int(handle), IPC_HANDLE_BYTES)

    def attach(self, handle: bytes) -> int:
        opened = self._hip.hipIpcMemHandle_t()
        ctypes.memmove(int(opened), handle, IPC_HANDLE_BYTES)
        flags = self._hip.hipIpcMemLazyEnablePeerAccess
        return int(checked(self._hip.hipIpcOpenMemHandle, opened, flags))

    def detach(self, address: int) -> None:
        checked(self._hip.hipIpcCloseMemHandle, address)

    def copy_to_device(self, to: int, source: int, nbytes: int, stream: Handle) -> None:
        checked(self._hip.hipMemcpyHtoDAsync, to, source, nbytes, stream)

    def copy_to_host(self, to: int, source: int, nbytes: int, stream: Handle) -> None:
        checked(self._hip.hipMemcpyDtoHAsync, to, source, nbytes, stream)

    def create_stream(self) -> Handle:
        return checked(self._hip.hipStreamCreateWithFlags, self._hip.hipStreamNonBlocking)

    def destroy_stream(self, stream: Handle) -> None:
        checked(self._hip.hipStreamDestroy, stream)

    def synchronize(self, stream: Handle) -> None:
        checked(self._hip.hipStreamSynchronize, stream)

    def create_timing_event(self) -> Handle:
        return checked(self._hip.hipEventCreateWithFlags, _EVENT_DISABLE_SYSTEM_FENCE)

    def create_ordering_event(self) -> Handle:
        return checked(self._hip.hipEventCreateWithFlags, self._hip.hipEventDisableTiming)

    def destroy_event(self, event: Handle) -> None:
        checked(self._hip.hipEventDestroy, event)

    def record(self, event: Handle, stream: Handle) -> None:
        checked(self._hip.hipEventRecord, event, stream)

    def wait_for(self, event: Handle, stream: Handle) -> None:
        checked(self._hip.hipStreamWaitEvent, stream, event, 0)

    def elapsed_ms(self, start: Handle, end: Handle) -> float:
        return float(checked(self._hip.hipEventElapsedTime, start, end))

    def load(self, binary: bytes) -> Handle:
        return checked(self._hip.hipModuleLoadData, binary)

    def unload(self, module: Handle) -> None:
        checked(self._hip.hipModuleUnload, module)

    def function(self, module: Handle, name: bytes) -> Handle:
        return checked(self._hip.hipModuleGetFunction, module, name)

    def allow_shared_bytes(self, function: Handle, nbytes: int) -> None:
        """AMD's GPUs need no leave."""

    def launch(self, invocation: Invocation, stream: Handle) -> None:
        function, grid, block, shared, parameters = invocation
        launch = self._hip.hipModuleLaunchKernel
        checked(launch, function, *grid, *block, shared, stream, parameters, None)

    def begin_capture(self, stream: Handle) -> None:
        mode = self._hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed
        checked(self._hip.hipStreamBeginCapture, stream, mode)

    def end_capture(self, stream: Handle) -> Handle:
        captured = checked(self._hip.hipStreamEndCapture, stream)
        try:
            return checked(self._hip.hipGraphInstantiateWithFlags, captured, 0)
        finally:
            checked(self._hip.hipGraphDestroy, captured)

    def launch_graph(self, graph: Handle, stream: Handle) -> None:
        checked(self._hip.hipGraphLaunch, graph, stream)

    def destroy_graph(self, graph: Handle) -> None:
        checked(self._hip.hipGraphExecDestroy, graph)
