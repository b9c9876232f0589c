"""Runs kernels by `sim/scheduler.cpp`. Once started, it needs no file and no compiler."""

import ctypes
import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from ctypes import c_char, c_char_p, c_int64, c_uint, c_void_p
from pathlib import Path

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.devices.base import Dispatch, Span
from kernelserve_kernels.devices.native import Library, Threads, support_binary, support_library
from kernelserve_kernels.jit.compilers.host import find_toolchain
from kernelserve_kernels.jit.custom.dialect import SOURCE_NAME, entry_name
from kernelserve_kernels.jit.custom.lines import line_of

MAX_THREADS = 1024
MAX_DYNAMIC_BYTES = 64 << 10

_SCHEDULER = "sim/scheduler.cpp"
_PARAMETER_ALIGNMENT = 128

_serial_numbers = itertools.count(1)


class _Buffer(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("bytes", c_int64), ("name", c_char_p))


class _Launch(ctypes.Structure):
    """`Launch` of `sim/block.h`."""

    _fields_ = (
        ("entry", c_void_p),
        ("prepare", c_void_p),
        ("arguments", c_char_p),
        ("argument_bytes", c_int64),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("buffer_count", c_int64),
        ("dynamic_bytes", c_int64),
        ("wave_size", c_int64),
        ("grid", c_uint * 3),
        ("extent", c_uint * 3),
        ("blocks", c_int64),
        ("threads", c_int64),
        ("is_strict", c_int64),
        ("serial", c_int64),
        ("has_failed", c_int64),
        ("failed_call", c_int64),
        ("message", c_char * 512),
    )


def support_binaries(cache_dir: Path | None) -> tuple[bytes, bytes]:
    """The compiled thread pool and scheduler."""
    toolchain = find_toolchain()
    return (
        support_binary(Threads.SOURCE, toolchain, cache_dir),
        support_binary(_SCHEDULER, toolchain, cache_dir),
    )


class Simulator:
    """Make it before loading a kernel's library, which links to the scheduler."""

    def __init__(self, wave_size: int, thread_count: int, support: tuple[bytes, bytes]) -> None:
        threads, scheduler = support
        self._wave_size = wave_size
        self._run_block = support_library(_SCHEDULER, scheduler).address("ks_sim_run_block")
        self.threads = Threads(thread_count, threads)

    def run(
        self,
        library: Library,
        entry: int,
        grid: tuple[int, int, int],
        block: tuple[int, int, int],
        shared_bytes: int,
        parameters: Sequence[bytes],
        buffers: Mapping[str, tuple[int, int]],
    ) -> None:
        """Run a caller's kernel. `entry` is its position among the kernels of `dialect.unit`."""
        if min(*grid, *block) < 1 or math.prod(block) > MAX_THREADS or math.prod(grid) >= 1 << 32:
            raise DeviceError(
                f"the simulator cannot launch a grid of {grid} blocks of {block}",
                code="kernel_launch_error",
            )
        if not 0 <= shared_bytes <= MAX_DYNAMIC_BYTES:
            raise DeviceError(
                f"the simulator has {MAX_DYNAMIC_BYTES} bytes of dynamic shared memory, "
                f"and the launch asks for {shared_bytes}",
                code="kernel_launch_error",
            )
        arguments = _pointers_and_values(parameters)
        launch = _Launch(
            entry=library.address(entry_name(entry)),
            prepare=library.address("ks_sim_prepare"),
            arguments=ctypes.addressof(arguments),
            argument_bytes=len(arguments),
            dynamic_bytes=shared_bytes,
            grid=tuple(grid),
            extent=tuple(block),
        )
        named = [_Buffer(*span, f"tensor `{name}`".encode()) for name, span in buffers.items()]
        self._launch(launch, named)
        if launch.has_failed:
            call = launch.failed_call
            line = call and line_of(library.binary, call - 1, SOURCE_NAME)
            raise self._failure(launch, f"line {line}: " if line else "")

    def run_strictly(
        self, entry: int, prepare: int, dispatch: Dispatch, buffers: Sequence[Span]
    ) -> float:
        """Run a built-in kernel by its functions' addresses, and return its milliseconds."""
        launch = _Launch(
            entry=entry,
            prepare=prepare,
            arguments=dispatch.arguments,
            argument_bytes=len(dispatch.arguments),
            grid=(dispatch.blocks, 1, 1),
            extent=(dispatch.threads, 1, 1),
            is_strict=True,
        )
        unnamed = [_Buffer(each.address, each.nbytes, b"a buffer") for each in buffers]
        milliseconds = self._launch(launch, unnamed)
        if launch.has_failed:
            raise self._failure(launch)
        return milliseconds

    def _launch(self, launch: _Launch, buffers: Sequence[_Buffer]) -> float:
        launch.buffers, launch.buffer_count = (_Buffer * len(buffers))(*buffers), len(buffers)
        launch.blocks, launch.threads = math.prod(launch.grid), math.prod(launch.extent)
        launch.wave_size, launch.serial = self._wave_size, next(_serial_numbers)
        pointer = struct.pack("P", ctypes.addressof(launch))
        return self.threads.run(Threads.pack(self._run_block, launch.blocks, pointer))

    def _failure(self, launch: _Launch, place: str = "") -> DeviceError:
        message = launch.message.decode(errors="replace")
        return DeviceError(f"sim:{self._wave_size} stopped a kernel: {place}{message}")


def _pointers_and_values(parameters: Sequence[bytes]) -> ctypes.Array[c_char]:
    """A pointer to each parameter and then their values, in one range that the kernel may read."""
    offset = 8 * len(parameters)
    room = sum(len(value) + _PARAMETER_ALIGNMENT for value in parameters)
    memory = ctypes.create_string_buffer(offset + room)
    start = ctypes.addressof(memory)
    for position, value in enumerate(parameters):
        offset += -(start + offset) % _PARAMETER_ALIGNMENT
        struct.pack_into("P", memory, 8 * position, start + offset)
        ctypes.memmove(start + offset, value, len(value))
        offset += len(value)
    return memory
