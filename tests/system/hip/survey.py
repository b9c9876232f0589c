"""Compile the default plans of sample requests with the real hiprtc, and print what came out.

    python -m tests.system.hip.survey ARCHITECTURE CACHE_DIR

KERNELSERVE_TEST_FULL_SURVEY=1 adds every default tile and every kernel of `cache build`.
"""

import json
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import product

from kernelserve_api.dtypes import DType
from kernelserve_api.functions import FUNCTION_NAMES
from kernelserve_kernels.devices.machine import thread_count
from kernelserve_kernels.jit.cache import KernelCache
from kernelserve_kernels.jit.compilers import code_object
from kernelserve_kernels.jit.compilers.disassembly import disassemble
from kernelserve_kernels.jit.compilers.hiprtc import HiprtcCompiler
from kernelserve_kernels.profiler import ahead_of_time
from kernelserve_kernels.profiler.ahead_of_time import Typical

F16, BF16, F32, F64 = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64
ARGMAX = {"op": "MAX", "indices": "FLATTENED_INDICES"}
SKIP_NAN = {"nan_propagation": "NOT_PROPAGATE_NAN"}
PER_CHANNEL = {"gamma": (320,), "beta": (320,)}
FP8_GROUPS = {"quantize": {"out_dtype": "float8_e4m3fnuz", "group_size": 128}}
LAST = {"channel_axis": -1}
PAIR = ("x", "expected")
TRANSPOSED = [{"permute": [1, 0]}, {"reshape": [-1]}]
EVERY_FUNCTION = [{"fn": "pow", "base": 2}, {"fn": "pow", "exponent": 3}]
EVERY_FUNCTION += [name for name in FUNCTION_NAMES if name != "pow"]


def affine(operation, rows, length, *others, **fields):
    tensors = {"x": (rows, length), "gamma": (length,)}
    tensors |= {name: (length,) if name == "beta" else (rows, length) for name in others}
    return Typical(operation, tensors, fields)


def outer(operation, length, columns, *others, **fields):
    tensors = dict.fromkeys(("x", *others), (8, length, columns))
    weights = dict.fromkeys(("gamma", "beta") if operation == "layernorm" else (), (length,))
    return Typical(operation, tensors | weights, {"axes": 1, **fields})


def backward(norm, shape, axis=-1, *others, **fields):
    tensors = dict.fromkeys(("x", "dy", *others), shape)
    weights = {} if norm == "softmax" else {"gamma": (shape[axis],)}
    return Typical(f"{norm}_backward", tensors | weights, fields)


def reduction(shape, axes, **fields):
    return Typical("reduce", {"x": shape}, {"axes": axes, **fields})


# Every kernel file, in the instances that need the most registers.
SAMPLES = {
    "aligned layernorm": (affine("layernorm", 4096, 4096, "beta"), F32),
    "aligned longest layernorm": (affine("layernorm", 4096, 32768, "beta"), BF16),
    "odd layernorm": (affine("layernorm", 4096, 32767, "beta", "residual", stats=True), F16),
    "aligned cooperative softmax": (Typical("softmax", {"x": (64, 131072)}), F32),
    "aligned split rmsnorm": (affine("rmsnorm", 2, 1 << 25), F16),
    "rmsnorm, quantized in groups": (affine("rmsnorm", 4096, 7168, "residual", **FP8_GROUPS), BF16),
    "groupnorm": (Typical("groupnorm", {"x": (2, 320, 64, 64)} | PER_CHANNEL, {"groups": 32}), F16),
    "groupnorm, channels last": (
        Typical("groupnorm", {"x": (2, 64, 64, 320)} | PER_CHANNEL, {"groups": 32, **LAST}),
        F16,
    ),
    "layernorm of an outer axis": (outer("layernorm", 1024, 3136), BF16),
    "aligned longest layernorm backward": (backward("layernorm", (4096, 16384)), BF16),
    "float64 rmsnorm backward": (backward("rmsnorm", (4096, 768)), F64),
    "batchnorm backward, channels last": (backward("batchnorm", (65536, 320), **LAST), F16),
    "batchnorm backward, in the cache": (backward("batchnorm", (11, 512, 14, 14), 1), F16),
    "aligned row reduction": (reduction((65536, 2048), 1, **ARGMAX), F16),
    "aligned split column reduction": (reduction((65536, 2048), 0, op="NORM2"), F32),
    "columns, skipping NaN": (reduction((8192, 4096), 0, op="MIN", **SKIP_NAN), BF16),
    "short slices": (reduction((1 << 20, 3), 1, op="ADD"), F64),
    "described columns": (Typical("describe", {"x": (512, 65536)}, {"axes": 0}), BF16),
    "aligned comparison": (Typical("compare", dict.fromkeys(PAIR, (4096, 2048)), {"axes": 1}), F32),
    "histogram": (Typical("histogram", {"x": (1 << 24,)}, {"bins": 2048, "range": (0, 1)}), F32),
    "sorted quantile": (Typical("quantile", {"x": (4096, 300)}, {"q": 0.5, "axes": 1}), F64),
    "selected quantile": (Typical("quantile", {"x": (1 << 24,)}, {"q": 0.5}), F64),
    "aligned map": (Typical("map", {"x": (1 << 20,)}, {"steps": ["sqrt_rd", "exp"]}), F32),
    "power": (Typical("map", {"x": (1 << 20,)}, {"steps": [{"fn": "pow", "base": -2}]}), F32),
    "gather": (Typical("map", {"x": (512, 3)}, {"steps": []}, TRANSPOSED), F16),
    "transpose": (Typical("map", {"x": (512, 300)}, {"steps": []}, TRANSPOSED), F16),
    "every function": (Typical("map", {"x": (99,)}, {"steps": EVERY_FUNCTION}), F32),
    "every function, fast": (
        Typical("map", {"x": (99,)}, {"steps": EVERY_FUNCTION, "fast": True}),
        F32,
    ),
}


def full_survey():
    for dtype in ahead_of_time.DTYPES:
        yield from ((request, dtype) for request in ahead_of_time.typical_requests())
        for step in EVERY_FUNCTION[:2]:
            yield Typical("map", {"x": (1 << 20,)}, {"steps": [step]}), dtype
    for dtype in (F16, F32, F64):
        for power in range(1, 18):
            for length in (2**power - 1, 2**power, 3 * 2 ** (power - 1)):
                yield affine("layernorm", 4096, length, "beta"), dtype
        for length in (1023, 4096, 32768):
            yield affine("layernorm", 4096, length, "beta", "residual", stats=True), dtype
            yield Typical("layernorm", {"x": (length, 4096)}, {"axes": 0}), dtype
        for norm in ("layernorm", "softmax"):
            for length, columns in product((8, 96, 512, 768, 2048, 5120), (49, 3136, 9362)):
                yield outer(norm, length, columns), dtype
            for length, columns in product((8, 17, 68, 250, 500, 3000), (2, 3, 4, 6, 100, 196)):
                yield outer(norm, length, columns), dtype
            yield outer(norm, 16, 3136), dtype
        for length, columns in product((128, 256, 1024), (4, 49, 3136)):
            yield outer("layernorm", length, columns, "residual"), dtype
            yield outer("quantize", length, columns, out_dtype="int8"), dtype
        for length in (49, 77, 129, 197, 257, 577, 16385, 32001, 50257):
            yield affine("layernorm", 4096, length, "beta"), dtype
            yield Typical("softmax", {"x": (4096, length)}), dtype
        for side, channels in product((8, 16, 64), (320, 1280)):
            tensors = {"x": (8, side, side, channels), "gamma": (channels,), "beta": (channels,)}
            yield Typical("groupnorm", tensors, {"groups": 32, **LAST}), dtype
        for norm in ("layernorm", "rmsnorm", "softmax"):
            for length in (3, 128, 768, 1023, 4096, 8191, 8192, 16384, 32768, 50257):
                yield backward(norm, (4096, length)), dtype
            yield backward(norm, (4096, 4096), 0, axes=0), dtype
        for shape in ((64, 512, 14, 14), (16, 512, 13, 13), (256, 512, 16, 16)):
            yield backward("batchnorm", shape, 1), dtype
            yield backward("groupnorm", shape, 1, groups=32), dtype
            yield Typical("batchnorm", {"x": shape, "gamma": (512,), "beta": (512,)}), dtype
        yield backward("layernorm", (4096, 8192), -1, "dsum"), dtype
        for axis, side in product((1, -1), (4, 7, 14, 64)):
            shape = (64, 320, side, side) if axis == 1 else (64, side, side, 320)
            yield backward("groupnorm", shape, axis, groups=32, channel_axis=axis), dtype
            yield backward("batchnorm", shape, axis, channel_axis=axis), dtype
            yield Typical("batchnorm", {"x": shape} | PER_CHANNEL, {"channel_axis": axis}), dtype
    for dtype in (F16, F32, F64, DType.INT8, DType.INT64):
        for fields in ({"op": "NORM2"}, ARGMAX, {"op": "MIN", **SKIP_NAN}):
            for shape in ((1 << 20, 3), (1 << 20, 8), (65536, 1023), (65536, 2048), (1024, 7168)):
                yield from ((reduction(shape, axis, **fields), dtype) for axis in (0, 1))
            yield reduction((256, 128, 56, 56), (0, 2, 3), **fields), dtype


def main(architecture, cache_dir):
    samples = dict(SAMPLES)
    if os.environ.get("KERNELSERVE_TEST_FULL_SURVEY"):
        samples |= {request.describe(dtype): (request, dtype) for request, dtype in full_survey()}
    gpus = ahead_of_time.gpus_of(architecture)[-2:]
    kernels = {}
    for name, sample in samples.items():
        for kernel in ahead_of_time.kernels_of(*sample, gpus):
            kernels.setdefault(kernel, name)
    cache = KernelCache(cache_dir, HiprtcCompiler(architecture))
    with ThreadPoolExecutor(thread_count()) as compilers:
        for kernel, (binary, _) in zip(kernels, compilers.map(cache.binary, kernels), strict=True):
            instructions = Counter(each.name for each in disassemble(binary, architecture))
            loads = {name: n for name, n in instructions.items() if name.startswith("global_load")}
            about = {"sample": kernels[kernel], "path": kernel.path, "loads": loads}
            print(json.dumps(about | asdict(code_object.read(binary))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
