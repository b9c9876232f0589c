"""A worker on a GPU. It has a context of its own, and serves one program after another.

A kernel can reach its host process: ROCm runs any host function that it names, and some GPUs can
write to host memory. So the worker keeps only the files and calls that a driver needs.
"""

import ctypes
import errno
import fcntl
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from glob import glob

from kernelserve_api.errors import DeviceError, InvalidRequest
from kernelserve_kernels.confinement import drop_capabilities
from kernelserve_kernels.confinement.calls import Filter, Only
from kernelserve_kernels.confinement.files import keep_only
from kernelserve_kernels.devices.base import Dispatch
from kernelserve_kernels.devices.cuda import CudaDriver
from kernelserve_kernels.devices.driver import Driver, DriverError, Handle, Invocation
from kernelserve_kernels.devices.hip import HipDriver
from kernelserve_kernels.devices.lane import GpuProgram, Lane
from kernelserve_kernels.devices.pool import Block, Pool
from kernelserve_kernels.sandbox.orders import Open, Run, Start, parameters_of

_READABLE = (
    *("/usr", "/lib", "/lib64", "/opt/rocm*", "/opt/amdgpu", "/etc/ld.so.cache", "/sys"),
    *(f"/proc/{name}" for name in ("self", "driver", "sys", "*info", "devices", "modules")),
    "/dev/urandom",
)
_AMD_FILES = ("/dev/kfd", "/dev/dri", "/dev/dxg", os.devnull)
_NVIDIA_FILES = ("/dev/nvidia*", "/dev/shm", "/proc/self/task")  # It names its threads.
_CLONE_THREAD, _F_SETOWN_EX, _FIOSETOWN, _SIOCSPGRP = 0x10000, 15, 0x8901, 0x8902
_REFUSED: tuple[str | Only, ...] = (
    *("execve", "execveat", "fork", "vfork", "ptrace", "io_uring_setup"),
    Only.without("clone", 0, _CLONE_THREAD),
    Only.unless("prlimit64", 0, 0),
    *("kill", "tkill", "pidfd_send_signal", "rt_sigqueueinfo", "rt_tgsigqueueinfo"),
    # The owner of a descriptor is sent signals too.
    *(Only.given("fcntl", 1, command) for command in (fcntl.F_SETOWN, _F_SETOWN_EX)),
    *(Only.given("ioctl", 1, command) for command in (_FIOSETOWN, _SIOCSPGRP)),
    # Landlock does not cover a file's attributes.
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "fchown", "lchown", "fchownat"),
    *("truncate", "utime", "utimes", "utimensat", "futimesat", "setxattrat", "removexattrat"),
    *(f"{way}{change}xattr" for way in ("", "l", "f") for change in ("set", "remove")),
    Only.unless("socket", 0, socket.AF_UNIX),  # ROCm may share memory through one of those.
)
_BALLAST_PER_CACHE, _BALLAST_THREADS, _BALLAST_BLOCKS_PER_UNIT = 2, 256, 8


@contextmanager
def confined(scratch: str) -> Iterator[None]:
    """Open the driver within this block. Files go before it starts threads, and calls after.

    ROCm compiles its own kernels as it starts, in the folder `scratch`.
    """
    os.environ["TMPDIR"] = scratch
    searched = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    ours = (*sys.path, sys.prefix, sys.base_prefix, os.environ.get("ROCM_PATH", ""), *searched)
    writable = (*_AMD_FILES, *(_NVIDIA_FILES if glob("/dev/nvidia*") + glob("/dev/dxg") else ()))
    calls = Filter()
    drop_capabilities()
    keep_only(
        [*ours, *(path for pattern in _READABLE for path in glob(pattern))],
        [scratch, *(path for pattern in writable for path in glob(pattern))],
    )
    yield
    calls.refuse([*_REFUSED, Only.unless("tgkill", 0, os.getpid())])
    calls.refuse(["clone3"], errno.ENOSYS)  # A filter cannot read its flags, and libc has `clone`.


@contextmanager
def _failing_as(code: str, what: str) -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        kind = DeviceError if code == "device_error" else InvalidRequest
        raise kind(f"{what}: {error}", code=code) from None


class GpuRunner:
    def __init__(self, order: Start) -> None:
        backend, _, number = order.device.partition(":")
        with (
            confined(os.getcwd()),
            _failing_as("device_error", f"a worker cannot use {order.device}"),
        ):
            self._driver: Driver = (HipDriver if backend == "hip" else CudaDriver)(int(number))
            self._prepare(*order.support)

    def open(self, order: Open) -> None:
        assert isinstance(order.handle, bytes)
        self._program = order
        with _failing_as("device_error", "a worker cannot map the tensors"):
            self._base = self._driver.attach(order.handle)
        self._load()

    def run(self, order: Run) -> float:
        if order.reloads:
            self._unload()
            self._load()
        eviction = [self._eviction] if order.evicts else []
        try:
            with _failing_as("kernel_launch_error", "the GPU refused a launch's sizes"):
                self._lane.launch([eviction, self._invocations], None)
        finally:  # A refusal may only be the first sign of an earlier kernel's fault.
            with _failing_as("kernel_fault", "a kernel made an illegal access, or trapped"):
                self._lane.drain()
        return self._lane.step_ms()[1]

    def close(self) -> None:
        self._unload()
        with _failing_as("device_error", "a worker cannot unmap the tensors"):
            self._driver.detach(self._base)

    def _prepare(self, gate: bytes, evict: bytes) -> None:
        driver, facts = self._driver, self._driver.facts
        driver.activate()
        self._support = gate, evict  # HIP may read a binary for as long as it is loaded.
        holding, reading = (driver.function(driver.load(code), b"kernel") for code in self._support)
        pinned = Pool(
            "pinned host memory",
            lambda size: Block(driver.allocate_pinned(size), size),
            capacity=1 << 20,
            idle_limit=0,
        )
        self._lane = Lane(driver, pinned, GpuProgram(holding))
        nbytes = facts.cache_bytes * _BALLAST_PER_CACHE
        ballast = struct.pack("Pq", driver.allocate(nbytes), nbytes // 16)
        blocks = facts.compute_units * _BALLAST_BLOCKS_PER_UNIT
        self._eviction = Dispatch(GpuProgram(reading), blocks, _BALLAST_THREADS, ballast)

    def _load(self) -> None:
        driver, program = self._driver, self._program
        self._invocations: list[Invocation] = []
        self._parameters: list[object] = []  # keeps them alive
        with _failing_as("kernel_launch_error", "the GPU refused the binary or its shared memory"):
            self._module: Handle = driver.load(program.code)
            for call in program.calls:
                function = driver.function(self._module, str(call.symbol).encode())
                most = max(
                    each.shared_bytes for each in program.calls if each.symbol == call.symbol
                )
                driver.allow_shared_bytes(function, most)
                values = parameters_of(call, self._base, program.tensors)
                self._parameters.append(pointers := (ctypes.c_char_p * (len(values) + 1))(*values))
                geometry = call.grid, call.block, call.shared_bytes
                self._invocations.append(
                    Invocation(function, *geometry, ctypes.addressof(pointers))
                )

    def _unload(self) -> None:
        with _failing_as("device_error", "a worker cannot unload a program"):
            self._driver.unload(self._module)
