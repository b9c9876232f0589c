"""Run small hand-written kernels straight on a device."""

import struct

import numpy as np

from kernelserve_kernels.devices.base import Call


def pack(*words):
    """Integers as they are, and device memory as its address."""
    return struct.pack(f"{len(words)}q", *(getattr(word, "address", word) for word in words))


def build(device, source):
    return device.load(device.compiler.compile(source))


def launch(device, program, blocks, threads, *words):
    return device.run([Call(program, blocks, threads, pack(*words))])


def put(device, array):
    return device.upload(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def fetch(device, memory, dtype):
    return device.download(memory, 0, memory.nbytes).view(dtype)
