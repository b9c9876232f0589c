"""Builds the interpreter's C++, and runs instructions on it."""

import ctypes
import hashlib
import os
import struct
import subprocess
import tempfile
from array import array
from ctypes import c_char, c_char_p, c_int, c_uint64, c_void_p
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.devices.native import Library
from kernelserve_kernels.jit.compilers.host import find_toolchain
from kernelserve_kernels.jit.disk import DiskCache
from tests.system.hip.interpreter.decoder import VECTOR, Unknown, decode

_HERE = Path(__file__).parent
_FLAGS = (
    *("-std=c++20", "-O1", "-ftree-vectorize", "-march=native", "-shared", "-fPIC"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv"),
)


class Region(NamedTuple):
    start: int
    size: int
    is_writable: bool


class Resources(NamedTuple):
    vector_registers: int = 512
    first_accumulator: int = 256
    lds_bytes: int = 0
    scratch_bytes: int = 0


class _Launch(ctypes.Structure):
    """`Launch` of `launch.cpp`."""

    _fields_ = (
        ("instructions", c_char_p),
        ("addresses", c_char_p),
        *((name, c_uint64) for name in ("instruction_count", "entry")),
        ("regions", c_char_p),
        *((name, c_uint64) for name in ("region_count", "arguments", "blocks", "threads")),
        *((name, c_uint64) for name in ("vector_registers", "lds_bytes", "scratch_bytes")),
        *((name, c_uint64) for name in ("patience", "block", "wave", "instruction")),
        ("error", c_char * 256),
    )


class Machine:
    def __init__(self, cache_dir):
        self._library = Library(_binary(cache_dir))
        self._library.function("define_opcodes", None)()
        self._opcode_number = cache(self._library.function("opcode_number", c_int, c_char_p))
        self.run = self._library.function("run", None, c_void_p)
        self.translate = lru_cache(1 << 16)(self._translate)

    def _translate(self, text, first_accumulator, architecture):
        """The instruction, and how many vector registers it needs."""
        instruction = decode(text, first_accumulator, architecture)
        if (opcode := self._opcode_number(instruction.name.encode())) < 0:
            raise Unknown("unknown instruction")
        ends = (each.number + each.words for each in instruction.operands if each.kind == VECTOR)
        return instruction.pack(opcode), max(ends, default=0)


class Program:
    """`listing` has each instruction's text, by its address. A fault is a `DeviceError`."""

    patience = 200_000_000

    def __init__(self, machine, name, listing, entry, resources, architecture="gfx942"):
        self._architecture = architecture
        self._machine, self._name, self._entry, self._resources = machine, name, entry, resources
        self._addresses = array("Q", listing)
        self._text = "\n".join(listing.values())
        self._instructions = b"".join(map(self._translate, range(len(listing)), listing.values()))

    def run(self, blocks, threads, arguments, regions):
        """`arguments` is their address. No memory exists outside `regions`."""
        launch = _Launch(
            instructions=self._instructions,
            addresses=self._addresses.tobytes(),
            instruction_count=len(self._addresses),
            entry=self._entry,
            regions=b"".join(struct.pack("3Q", *region) for region in regions),
            region_count=len(regions),
            arguments=arguments,
            blocks=blocks,
            threads=threads,
            vector_registers=self._resources.vector_registers,
            lds_bytes=self._resources.lds_bytes,
            scratch_bytes=self._resources.scratch_bytes,
            patience=self.patience,
        )
        self._machine.run(ctypes.byref(launch))
        if launch.error:
            why = f"in wave {launch.wave} of block {launch.block}, {launch.error.decode()}"
            raise self._fault(launch.instruction, why)

    def _translate(self, index, text):
        try:
            instruction, registers = self._machine.translate(
                text, self._resources.first_accumulator, self._architecture
            )
        except Unknown as why:
            raise self._fault(index, why) from None
        if registers > self._resources.vector_registers:
            raise self._fault(index, "a register that the kernel's descriptor does not ask for")
        return instruction

    def _fault(self, index, why):
        text, offset = self._text.split("\n")[index], self._addresses[index] - self._entry
        return DeviceError(f"{self._name}: `{text}` at kernel{offset:+#x}: {why}")


def _binary(cache_dir):
    """A worker can neither compile nor read the cache, so a copy lies beside a stand-in GPU."""
    if not (folder := os.environ.get("GPU_STAND_IN")):
        return _build(cache_dir)
    if not (copy := Path(folder, "interpreter.so")).exists():
        (draft := copy.with_suffix(f".{os.getpid()}")).write_bytes(_build(cache_dir))
        draft.replace(copy)
    return copy.read_bytes()


def _build(cache_dir):
    toolchain = find_toolchain()
    sources = [
        path.read_text() for path in sorted(_HERE.glob("*")) if path.suffix in (".h", ".cpp")
    ]
    inputs = repr((sources, _FLAGS, sorted(toolchain.macros.items())))
    key = hashlib.sha256(inputs.encode()).hexdigest()
    with tempfile.TemporaryDirectory() as scratch:
        disk = DiskCache(Path(cache_dir or scratch))
        with disk.lock(key):
            if (binary := disk.read(key)) is None:
                library = Path(scratch, "interpreter.so")
                command = (*toolchain.command, *_FLAGS, _HERE / "launch.cpp", "-o", library)
                subprocess.run(command, check=True)
                about = {"kernel": "interpreter", "parameters": {}, "compiler": toolchain.target}
                disk.write(key, binary := library.read_bytes(), "", about)
    return binary
