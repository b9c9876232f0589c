"""Run small hand-written kernels straight on a device."""

import struct

import numpy as np

from kernelserve_kernels.devices.base import Dispatch, Submission


def pack(*words):
    """Integers as they are, and device memory as its address."""
    return struct.pack(f"{len(words)}q", *(getattr(word, "address", word) for word in words))


def build(device, source):
    return device.load(device.compiler.compile(source))


def run(device, *dispatches):
    """Gives their time."""
    return device.submit(Submission(steps=[dispatches])).wait().step_ms[0]


def launch(device, program, blocks, threads, *words):
    return run(device, Dispatch(program, blocks, threads, pack(*words)))


def put(device, array):
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    memory = device.allocate(data.nbytes)
    device.submit(Submission(uploads=[(memory, data)])).wait()
    return memory


def fetch(device, memory, dtype=np.uint8):
    return device.submit(Submission(downloads=[memory])).wait().downloads[0].view(dtype)
