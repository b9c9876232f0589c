"""The C interfaces of HIP and of the CUDA driver, as far as we use them, over a `PretendGpu`."""

import ctypes
import json
import os
import struct
import sys
import traceback
from ctypes import c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from functools import cache, partial
from pathlib import Path

from tests.system.hip.pretend_gpu import INVALID_VALUE, NOT_FOUND, UNKNOWN, Failure, PretendGpu

_CUDA_VERSION = 13000
_CONTEXT = 0xC0DE

CALLBACKS = {}

# A worker inherits few variables, so those of `stand_in.py` also lie beside its libraries.
if folder := os.environ.get("GPU_STAND_IN"):
    for name, value in json.loads(Path(folder, "variables.json").read_text()).items():
        os.environ.setdefault(name, value)


@cache
def gpu():
    architecture = os.environ["STAND_IN_ARCH"]
    return PretendGpu(architecture, 64 if architecture.startswith("gfx9") else 32)


def address_of(name):
    return ctypes.cast(CALLBACKS[name], c_void_p).value


def export(names, function, *parameters, result=None):
    """As C functions that return a status, and write any result through their first argument."""

    def call(*arguments):
        try:
            if result is None:
                function(*arguments)
            else:
                result.from_address(arguments[0]).value = function(*arguments[1:])
        except Failure as failure:
            if str(failure):
                print(f"stand-in: {names}: {failure}", file=sys.stderr)
            return failure.status
        except Exception:
            traceback.print_exc()
            return UNKNOWN
        return 0

    signature = ctypes.CFUNCTYPE(c_int, *([c_void_p] if result else []), *parameters)
    CALLBACKS.update(dict.fromkeys(names.split(), signature(call)))


def in_context(method, *arguments):
    gpu().require_context()
    return getattr(gpu(), method)(*arguments)


def export_method(names, method, *parameters, result=None):
    export(names, partial(in_context, method), *parameters, result=result)


def ignoring_flags(method):
    return lambda *arguments: in_context(method, *arguments[:-1])


# Where the two agree.
_COPY = (c_void_p, c_void_p, c_size_t, c_void_p)
_LAUNCH = (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)
export("hipInit cuInit", lambda flags: gpu(), c_uint)
export("hipGetDeviceCount cuDeviceGetCount", lambda: 1, result=c_int)
export_method("hipMalloc cuMemAlloc", "allocate", c_size_t, result=c_void_p)
export_method("hipFree cuMemFree", "free", c_void_p)
export(
    "hipHostMalloc cuMemHostAlloc",
    ignoring_flags("allocate_pinned"),
    c_size_t,
    c_uint,
    result=c_void_p,
)
export_method("hipHostFree cuMemFreeHost", "free_pinned", c_void_p)
export_method("hipMemcpyHtoDAsync cuMemcpyHtoDAsync", "copy_to_device", *_COPY)
export_method("hipMemcpyDtoHAsync cuMemcpyDtoHAsync", "copy_to_host", *_COPY)
export_method("hipStreamCreateWithFlags cuStreamCreate", "create_stream", c_uint, result=c_void_p)
export_method("hipStreamSynchronize cuStreamSynchronize", "synchronize", c_void_p)
export_method("hipStreamDestroy cuStreamDestroy", "destroy", c_void_p)
export_method("hipEventCreateWithFlags cuEventCreate", "create_event", c_uint, result=c_void_p)
export_method("hipEventDestroy cuEventDestroy", "destroy", c_void_p)
export_method("hipEventRecord cuEventRecord", "record", c_void_p, c_void_p)
export(
    "hipStreamWaitEvent cuStreamWaitEvent", ignoring_flags("wait_for"), c_void_p, c_void_p, c_uint
)
export_method(
    "hipEventElapsedTime cuEventElapsedTime", "elapsed_ms", c_void_p, c_void_p, result=c_float
)
export_method("hipModuleLoadData cuModuleLoadData", "load", c_void_p, result=c_void_p)
export_method("hipModuleUnload cuModuleUnload", "destroy", c_void_p)
export_method(
    "hipModuleGetFunction cuModuleGetFunction", "function", c_void_p, c_char_p, result=c_void_p
)
export_method("hipModuleLaunchKernel cuLaunchKernel", "launch", *_LAUNCH)
export("hipHostRegister cuMemHostRegister", ignoring_flags("register"), c_void_p, c_size_t, c_uint)
export_method("hipHostUnregister cuMemHostUnregister", "unregister", c_void_p)
export_method("hipStreamBeginCapture cuStreamBeginCapture", "begin_capture", c_void_p, c_int)
export_method("hipStreamEndCapture cuStreamEndCapture", "end_capture", c_void_p, c_void_p)
export_method(
    "hipGraphInstantiateWithFlags cuGraphInstantiateWithFlags",
    "instantiate",
    c_void_p,
    c_size_t,
    result=c_void_p,
)
export_method("hipGraphLaunch cuGraphLaunch", "launch_graph", c_void_p, c_void_p)
export_method(
    "hipGraphDestroy hipGraphExecDestroy cuGraphDestroy cuGraphExecDestroy", "destroy", c_void_p
)
export_method("hipIpcCloseMemHandle cuIpcCloseMemHandle", "detach", c_void_p)
export("cuFuncSetAttribute", lambda function, which, value: None, c_void_p, c_int, c_int)


class IpcHandle(ctypes.Structure):
    """Passed by value, it is on the stack, of which the trampoline forwards only the start."""

    _fields_ = (("segment", c_int), ("nbytes", c_size_t), ("unused", ctypes.c_char * 48))


def get_handle(handle, address):
    handle[0] = IpcHandle(*in_context("export", address))


def open_handle(handle, flags):
    if flags != 1:
        raise Failure(INVALID_VALUE, "the only flag is lazy peer access, and it is required")
    return in_context("attach", handle.segment, handle.nbytes)


export("hipIpcGetMemHandle cuIpcGetMemHandle", get_handle, ctypes.POINTER(IpcHandle), c_void_p)
export("hipIpcOpenMemHandle cuIpcOpenMemHandle", open_handle, IpcHandle, c_uint, result=c_void_p)


def hip_version():
    """The real runtime's, since it belongs to the real compiler."""
    if pretended := os.environ.get("STAND_IN_HIP_VERSION"):
        return int(pretended)
    version = c_int()
    ctypes.CDLL(os.environ["STAND_IN_REAL_RUNTIME"]).hipRuntimeGetVersion(ctypes.byref(version))
    return version.value


def hip_multiprocessors():
    """A Radeon counts workgroup processors, each of which is a pair of compute units."""
    units = int(os.environ.get("STAND_IN_COMPUTE_UNITS", gpu().compute_units))
    is_paired = gpu().wave_size == 32 and os.environ.get("GPU_ENABLE_WGP_MODE") != "0"
    return units // 2 if is_paired else units


def hip_properties(address, number):
    """The offsets are those of `hipDeviceProp_t` since ROCm 6."""
    properties = (ctypes.c_char * 1472).from_address(address)
    properties.raw = bytes(len(properties))
    for offset, layout, value in (
        (0, "256s", gpu().name.encode()),
        (288, "Q", gpu().memory_bytes),
        (308, "i", gpu().wave_size),
        (388, "i", hip_multiprocessors()),
        (616, "i", gpu().cache_bytes),
        (1160, "256s", gpu().architecture.encode()),
    ):
        struct.pack_into(layout, properties, offset, value)


export("hipRuntimeGetVersion", hip_version, result=c_int)
export("hipGetDevicePropertiesR0600", hip_properties, c_void_p, c_int)
export("hipSetDevice", lambda number: gpu().activate(number), c_int)
export("hipEventCreate", lambda: in_context("create_event", 0), result=c_void_p)


def cuda_attribute(which, device):
    major, minor = divmod(int(gpu().architecture.removeprefix("sm_")), 10)
    known = {10: gpu().wave_size, 16: gpu().compute_units, 38: gpu().cache_bytes}
    if (value := (known | {75: major, 76: minor}).get(which)) is None:
        raise Failure(INVALID_VALUE, f"attribute {which}")
    return value


def cuda_name(address, length, device):
    (ctypes.c_char * length).from_address(address).value = gpu().name.encode()


def cuda_lookup(name, address, version, flags, found):
    """How cuda-bindings and the forwarding library find every other function."""
    is_known = name.decode() in CALLBACKS
    c_void_p.from_address(address).value = address_of(name.decode()) if is_known else None
    if found:
        c_int.from_address(found).value = 0 if is_known else 1
    elif not is_known:
        raise Failure(NOT_FOUND)


export("cuGetProcAddress_v2", cuda_lookup, c_char_p, c_void_p, c_int, c_size_t, c_void_p)
export("cuDriverGetVersion", lambda: _CUDA_VERSION, result=c_int)
export("cuDeviceGet", lambda number: number, c_int, result=c_int)
export("cuDeviceGetName", cuda_name, c_void_p, c_int, c_int)
export("cuDeviceGetAttribute", cuda_attribute, c_int, c_int, result=c_int)
export("cuDeviceTotalMem", lambda device: gpu().memory_bytes, c_int, result=c_size_t)
export("cuDevicePrimaryCtxRetain", lambda device: _CONTEXT + device, c_int, result=c_void_p)
export("cuCtxSetCurrent", lambda context: gpu().activate(context - _CONTEXT), c_size_t)
