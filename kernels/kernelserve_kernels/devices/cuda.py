"""NVIDIA GPUs, through cuda-bindings."""

import ctypes

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.devices.driver import (
    IPC_HANDLE_BYTES,
    DriverError,
    Handle,
    Invocation,
    check_number,
    checked,
)
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.jit.compilers.nvrtc import NvrtcCompiler

_NEEDS = "the `cuda` extra needs a CUDA 13 driver (580 or later) and a GPU of sm_75 or later"


class CudaDriver:
    def __init__(self, number: int) -> None:
        try:
            from cuda.bindings import driver as cuda
        except ImportError as error:
            raise DeviceError("cuda-bindings is not installed: use the `cuda` extra") from error

        self._cuda = cuda
        try:
            checked(cuda.cuInit, 0)
        except DriverError as error:
            raise DeviceError(f"{_NEEDS} ({error})") from error
        check_number(number, checked(cuda.cuDeviceGetCount))
        device = checked(cuda.cuDeviceGet, number)

        def attribute(name: str) -> int:
            which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(cuda.cuDeviceGetAttribute, which, device))

        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.facts = Facts(
            name=f"cuda:{number}",
            model=checked(cuda.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(),
            target=f"sm_{major}{minor}",
            wave_size=attribute("WARP_SIZE"),
            compute_units=attribute("MULTIPROCESSOR_COUNT"),
            cache_bytes=attribute("L2_CACHE_SIZE"),
            memory_bytes=checked(cuda.cuDeviceTotalMem, device),
        )
        self.compiler = NvrtcCompiler(self.facts.target)
        version = checked(cuda.cuDriverGetVersion)
        self.details = {"cuda_version": f"{version // 1000}.{version // 10 % 100}"}
        if version // 1000 < self.compiler.major_version:
            raise DeviceError(f"the driver is for CUDA {self.details['cuda_version']}: {_NEEDS}")
        # It is never released, because memory on loan may outlive the device.
        self._context = checked(cuda.cuDevicePrimaryCtxRetain, device)

    def activate(self) -> None:
        checked(self._cuda.cuCtxSetCurrent, self._context)

    def allocate(self, nbytes: int) -> int:
        return int(checked(self._cuda.cuMemAlloc, nbytes))

    def free(self, address: int) -> None:
        checked(self._cuda.cuMemFree, address)

    def allocate_pinned(self, nbytes: int) -> int:
        return int(checked(self._cuda.cuMemHostAlloc, nbytes, self._cuda.CU_MEMHOSTALLOC_DEVICEMAP))

    def free_pinned(self, address: int) -> None:
        checked(self._cuda.cuMemFreeHost, address)

    def register(self, address: int, nbytes: int) -> None:
        checked(self._cuda.cuMemHostRegister, address, nbytes, 0)

    def unregister(self, address: int) -> None:
        checked(self._cuda.cuMemHostUnregister, address)

    def export(self, address: int) -> bytes:
        handle = checked(self._cuda.cuIpcGetMemHandle, address)
        return ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES)

    def attach(self, handle: bytes) -> int:
        opened = self._cuda.CUipcMemHandle()
        ctypes.memmove(opened.getPtr(), handle, IPC_HANDLE_BYTES)
        flags = int(self._cuda.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return int(checked(self._cuda.cuIpcOpenMemHandle, opened, flags))

    def detach(self, address: int) -> None:
        checked(self._cuda.cuIpcCloseMemHandle, address)

    def copy_to_device(self, to: int, source: int, nbytes: int, stream: Handle) -> None:
        checked(self._cuda.cuMemcpyHtoDAsync, to, source, nbytes, stream)

    def copy_to_host(self, to: int, source: int, nbytes: int, stream: Handle) -> None:
        checked(self._cuda.cuMemcpyDtoHAsync, to, source, nbytes, stream)

    def create_stream(self) -> Handle:
        flags = int(self._cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return checked(self._cuda.cuStreamCreate, flags)

    def destroy_stream(self, stream: Handle) -> None:
        checked(self._cuda.cuStreamDestroy, stream)

    def synchronize(self, stream: Handle) -> None:
        checked(self._cuda.cuStreamSynchronize, stream)

    def create_timing_event(self) -> Handle:
        return checked(self._cuda.cuEventCreate, 0)

    def create_ordering_event(self) -> Handle:
        flags = int(self._cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return checked(self._cuda.cuEventCreate, flags)

    def destroy_event(self, event: Handle) -> None:
        checked(self._cuda.cuEventDestroy, event)

    def record(self, event: Handle, stream: Handle) -> None:
        checked(self._cuda.cuEventRecord, event, stream)

    def wait_for(self, event: Handle, stream: Handle) -> None:
        checked(self._cuda.cuStreamWaitEvent, stream, event, 0)

    def elapsed_ms(self, start: Handle, end: Handle) -> float:
        return float(checked(self._cuda.cuEventElapsedTime, start, end))

    def load(self, binary: bytes) -> Handle:
        return checked(self._cuda.cuModuleLoadData, binary)

    def unload(self, module: Handle) -> None:
        checked(self._cuda.cuModuleUnload, module)

    def function(self, module: Handle, name: bytes) -> Handle:
        return checked(self._cuda.cuModuleGetFunction, module, name)

    def allow_shared_bytes(self, function: Handle, nbytes: int) -> None:
        most = self._cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(self._cuda.cuFuncSetAttribute, function, most, nbytes)

    def launch(self, invocation: Invocation, stream: Handle) -> None:
        function, grid, block, shared, parameters = invocation
        checked(self._cuda.cuLaunchKernel, function, *grid, *block, shared, stream, parameters, 0)

    def begin_capture(self, stream: Handle) -> None:
        mode = self._cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(self._cuda.cuStreamBeginCapture, stream, mode)

    def end_capture(self, stream: Handle) -> Handle:
        captured = checked(self._cuda.cuStreamEndCapture, stream)
        try:
            return checked(self._cuda.cuGraphInstantiate, captured, 0)
        finally:
            checked(self._cuda.cuGraphDestroy, captured)

    def launch_graph(self, graph: Handle, stream: Handle) -> None:
        checked(self._cuda.cuGraphLaunch, graph, stream)

    def destroy_graph(self, graph: Handle) -> None:
        checked(self._cuda.cuGraphExecDestroy, graph)
