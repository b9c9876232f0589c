"""Runs the CPU planner's plans on NumPy views as they lie, for any compiler and instruction set."""

import ctypes
import mmap
import subprocess
from functools import cache
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from kernelserve_api.dtypes import DType
from kernelserve_kernels.devices.native import Library
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.jit.cache import KernelCache
from kernelserve_kernels.jit.source import render

FACTS = Facts("cpu", "test", "any", 8, compute_units=4, cache_bytes=32 << 20, memory_bytes=1 << 34)
POISON = 0xFF  # NaN in every float type


class Inputs(dict):
    """The bytes that each view spans, by buffer name."""

    def describe(self, array):
        if array is None:
            return None
        low, high = byte_bounds(array)
        name = f"input{len(self)}"
        self[name] = ctypes.string_at(low, high - low)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        offset = (array.ctypes.data - low) // array.itemsize
        return Descriptor(name, DType.of(array.dtype), array.shape, strides, offset)


class Machine:
    def run(self, plan, inputs, outputs):
        contents = inputs | {name: bytes([POISON]) * size for name, size in plan.buffers.items()}
        memory = self.place(contents)
        routine = Routine(plan)
        for call in routine.bind(routine.kernels, memory):
            self.launch(call)
        return {
            name: memory[output.buffer].data.view(output.dtype.numpy).reshape(output.shape).copy()
            for name, output in outputs.items()
        }


class Native(Machine):
    """Every buffer ends at a page that cannot be touched, and tasks run last to first."""

    def __init__(self, compiler, cache_dir):
        self.cache = KernelCache(cache_dir, compiler, Library)

    def place(self, contents):
        return {name: guarded(content) for name, content in contents.items()}

    def launch(self, call):
        library, _ = self.cache.program(call.program)
        entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(library.address("kernel"))
        for task in reversed(range(call.blocks)):
            entry(call.arguments, task)


def guarded(content):
    size = -(-len(content) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(pages.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    data = pages[size - len(content) : size]
    data[:] = np.frombuffer(content, np.uint8)
    return SimpleNamespace(address=guard.value - len(content), data=data)


class Emulated(Machine):
    """Each launch is a program of another architecture, which maps a file of the buffers."""

    BASE = 1 << 36
    MAIN = f"""
        #include <fcntl.h>
        #include <stdlib.h>
        #include <sys/mman.h>
        #include <unistd.h>
        int main(int, char** words) {{
          static Args args;
          const int file = open(words[1], O_RDWR), access = PROT_READ | PROT_WRITE;
          mmap((void*){BASE}, lseek(file, 0, SEEK_END), access, MAP_SHARED | MAP_FIXED, file, 0);
          if (read(0, &args, sizeof args) <= 0) return 1;
          for (int task = 0; task < atoi(words[2]); ++task) kernel(&args, task);
        }}
    """

    def __init__(self, compiler, emulator, directory):
        self.compiler, self.emulator, self.directory = compiler, emulator, directory
        self.build = cache(self._build)

    def _build(self, kernel):
        program = self.directory / f"program{self.build.cache_info().misses}"
        flags = ("-std=c++17", "-O2", "-fno-strict-aliasing", "-fno-exceptions", "-static")
        command = (self.compiler, *flags, "-x", "c++", "-", "-o", program)
        subprocess.run(command, input=render(kernel) + self.MAIN, text=True, check=True)
        return program

    def place(self, contents):
        size = sum(map(len, contents.values())) + 64 * len(contents)
        arena = np.asarray(np.memmap(self.directory / "arena", mode="w+", shape=size))
        memory, start = {}, 0
        for name, content in contents.items():
            data = arena[start : start + len(content)]
            data[:] = np.frombuffer(content, np.uint8)
            memory[name] = SimpleNamespace(address=self.BASE + start, data=data)
            start += len(content) + -len(content) % 64
        return memory

    def launch(self, call):
        command = (self.emulator, self.build(call.program), self.directory / "arena")
        subprocess.run((*command, str(call.blocks)), input=call.arguments, check=True, timeout=60)
