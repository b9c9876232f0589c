"""Print each case's counts for one target, as JSON: `counts TARGET CACHE_DIR [CASE...]`."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any

from benchmarks.machine_code.path import trips_to_memory, usual_path
from kernelserve_api.dtypes import DType
from kernelserve_api.errors import DeviceError
from kernelserve_kernels.devices.machine import thread_count
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.jit.cache import KernelCache
from kernelserve_kernels.jit.compilers import code_object
from kernelserve_kernels.jit.compilers.disassembly import Instruction, disassemble
from kernelserve_kernels.jit.compilers.hiprtc import HiprtcCompiler
from kernelserve_kernels.profiler.ahead_of_time import Typical, gpus_of, kernels_of

F16, BF16, F32 = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32
# The parameters whose product is the number of elements that a thread holds.
_THREAD_SHARE = ("M_SLICE", "K_SLICE", "ROWS", "UNROLL", "VECTOR", "PACKS", "LANES")
_NON_TEMPORAL = re.compile(r"\b(nt|slc|TH_(LOAD|STORE)_NT)\b")  # as each generation spells it


def _layernorm(length: int) -> Typical:
    return Typical("layernorm", {"x": (8192, length), "gamma": (length,), "beta": (length,)})


def _groupnorm(*shape: int, channel_axis: int = 1) -> Typical:
    tensors = {"x": shape} | dict.fromkeys(("gamma", "beta"), (shape[channel_axis],))
    return Typical("groupnorm", tensors, {"groups": 32, "channel_axis": channel_axis})


# Each takes one kernel, which does not loop over its input.
CASES = {
    "float32 row sum": (Typical("reduce", {"x": (8192, 4096)}, {"op": "ADD", "axes": 1}), F32),
    "float32 layernorm": (_layernorm(4096), F32),
    "float16 layernorm": (_layernorm(4096), F16),
    "bfloat16 layernorm": (_layernorm(4096), BF16),
    "bfloat16 layernorm, odd rows": (_layernorm(1023), BF16),
    "bfloat16 layernorm, short rows": (_layernorm(504), BF16),
    "bfloat16 softmax": (Typical("softmax", {"x": (8192, 4096)}), BF16),
    "float16 groupnorm": (_groupnorm(32, 320, 32, 32), F16),
    "float16 groupnorm, channels last": (_groupnorm(32, 16, 16, 1280, channel_axis=-1), F16),
    "bfloat16 swish": (Typical("map", {"x": (8192, 4096)}, {"steps": ["swish"]}), BF16),
}


def _named(listing: list[Instruction], prefix: str) -> list[Instruction]:
    return [instruction for instruction in listing if instruction.name.startswith(prefix)]


def _streamed(accesses: list[Instruction]) -> int:
    return sum(bool(_NON_TEMPORAL.search(access.operands)) for access in accesses)


def _bytes_a_thread(kernel: Kernel, dtype: DType) -> int:
    """Those of x, and of y unless the kernel is a reduction."""
    parameters: dict[str, Any] = dict(kernel.parameters)
    elements: int = prod(parameters.get(name, 1) for name in _THREAD_SHARE)
    return elements * dtype.itemsize * (1 if "reduce" in kernel.path else 2)


def count(case: str, target: str, cache: KernelCache) -> dict[str, float]:
    request, dtype = CASES[case]
    (kernel,) = kernels_of(request, dtype, gpus_of(target)[-1:])
    binary, _ = cache.binary(kernel)
    listing, about = disassemble(binary, target), code_object.read(binary)
    path = usual_path(listing)
    return {
        "per_byte": round(len(_named(path, "v_")) / _bytes_a_thread(kernel, dtype), 2),
        "bpermutes": len(_named(listing, "ds_bpermute")),
        "swizzles": len(_named(listing, "ds_swizzle")),
        "trips": trips_to_memory(path, target),
        "streamed_loads": _streamed(_named(path, "global_load")),
        "streamed_stores": _streamed(_named(path, "global_store")),
        "registers": about.vector_registers,
        "spills": about.scalar_spills + max(about.vector_spills, about.scratch_bytes // 4),
    }


def main(target: str, cache_dir: str, *chosen: str) -> None:
    cases, cache = chosen or CASES, KernelCache(cache_dir, HiprtcCompiler(target))
    with ThreadPoolExecutor(thread_count()) as compilers:
        counts = compilers.map(lambda case: count(case, target, cache), cases)
        print(json.dumps(dict(zip(cases, counts, strict=True))))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except DeviceError as error:
        sys.exit(f"error: {error}")
