"""The other libraries, each given its best spelling of a case and outputs to reuse."""

import ctypes
import importlib.metadata
import multiprocessing
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

from benchmarks.kernels import analysis, onnx_peer, training
from benchmarks.kernels.cases import ANALYSIS, EPSILON, GROUPS, TRAINING, Case, Tensor, Tensors
from benchmarks.kernels.data import make_inputs, slices_last

Work: TypeAlias = Callable[[], Tensors]
"""Runs a case once. Its outputs are arrays of any library that torch can view."""


class Peer(NamedTuple):
    title: str
    modules: tuple[str, ...]
    set_up: Callable[[Case, Tensors], Work]
    """Raises NotImplementedError for a case that the library does not offer."""
    compiles: bool = False

    def version(self) -> str:
        """Raises ImportError if the library is missing."""
        *_, module = map(importlib.import_module, self.modules)
        stated = getattr(module, "__version__", None)
        return str(stated or importlib.metadata.version(module.__name__))


def as_torch(outputs: Tensors) -> Tensors:
    """NumPy gives a whole array's reduction as a scalar, which DLPack cannot carry."""

    def view(array: Tensor) -> Tensor:
        is_foreign = hasattr(array, "__dlpack__") and not torch.is_tensor(array)
        return torch.from_dlpack(array) if is_foreign else torch.as_tensor(array)

    return {name: view(array) for name, array in outputs.items()}


def _torch(case: Case, inputs: Tensors, out: Tensors) -> Tensors:
    if case.group == ANALYSIS:
        return analysis.by_torch(case, inputs, out)
    functional, x = torch.nn.functional, inputs["x"]
    gamma, beta, y = inputs.get("gamma"), inputs.get("beta"), out.get("y")
    if case.has_unusual_axis and case.work != "softmax":
        usual = replace(case, axes=(case.usual_axis,))
        y = _torch(usual, {**inputs, "x": x.movedim(*case.axes, *usual.axes)}, {})["y"]
        return {"y": y.movedim(*usual.axes, *case.axes).contiguous()}
    match case.work:
        case "ADD":
            return {"y": torch.sum(x, case.axes, out=y)}
        case "NORM2" | "AMAX":
            order = 2 if case.work == "NORM2" else float("inf")
            return {"y": torch.linalg.vector_norm(x, order, case.axes, out=y)}
        case "MAX+indices":
            x, axis = (x, case.axes[0]) if len(case.axes) == 1 else (slices_last(x, case.axes), -1)
            y, indices = torch.max(x, axis, out=(y, out["indices"]) if out else None)
            return {"y": y, "indices": indices}
        case "layernorm":
            return {"y": functional.layer_norm(x, x.shape[-1:], gamma, beta, EPSILON)}
        case "residual":
            x = torch.add(x, inputs["residual"], out=out.get("sum"))
            return {"y": functional.layer_norm(x, x.shape[-1:], gamma, beta, EPSILON), "sum": x}
        case "rmsnorm":
            return {"y": functional.rms_norm(x, x.shape[-1:], gamma, EPSILON)}
        case "groupnorm":
            return {"y": functional.group_norm(x, GROUPS, gamma, beta, EPSILON)}
        case "softmax":
            return {"y": torch.softmax(x, case.axes[0], out=y)}
    return {"y": functional.silu(x) if y is None else torch.ops.aten.silu.out(x, out=y)}


def _eager(case: Case, inputs: Tensors) -> Work:
    if case.group == TRAINING:
        return training.set_up(training.by_torch, case, inputs)
    return partial(_torch, case, inputs, _torch(case, inputs, {}))


def _compiled(case: Case, inputs: Tensors) -> Work:
    # Left alone, it would count the cases as recompilations, and soon fall back on eager.
    torch.compiler.reset()
    # A choice made while the warm-up's processes compete for the GPU must not be kept.
    settings: Any = importlib.import_module("torch._inductor.config")
    settings.autotune_local_cache = False
    compiled = torch.compile(fullgraph=True, dynamic=False)
    if case.group != TRAINING:
        return partial(compiled(lambda given: _torch(case, given, {})), inputs)
    # A backward pass that may overwrite what was saved for it can run only once.
    settings = importlib.import_module("torch._functorch.config")
    settings.donated_buffer = False
    return training.set_up(compiled(training.by_torch), case, inputs)


def _liger(case: Case, inputs: Tensors) -> Work:
    if case.group != TRAINING or case.work.startswith("batchnorm"):
        raise NotImplementedError("it is a peer only in backward passes, and has no batchnorm")
    return training.set_up(training.by_liger, case, inputs)


def _arrays(module: str, case: Case, tensors: Tensors) -> Work:
    """NumPy or CuPy, which have one interface."""
    if case.group == ANALYSIS and module != "numpy":
        raise NotImplementedError("it is no peer in expressions, statistics and quantization")
    if case.group == TRAINING:
        raise NotImplementedError("it is no peer in training")
    if case.dtype == "bfloat16":
        raise NotImplementedError("no bfloat16")
    if case.has_unusual_axis and case.work != "softmax":
        raise NotImplementedError("it is no peer in norms of an outer axis, or channels last")
    xp = importlib.import_module(module)
    inputs = {name: xp.from_dlpack(tensor) for name, tensor in tensors.items()}
    if case.group == ANALYSIS:
        return partial(analysis.by_numpy, case, inputs, xp.empty_like(inputs["x"]))
    if not case.is_reduction:
        return partial(_array_transform, xp, case, inputs, xp.empty_like(inputs["x"]))
    x, axes = inputs["x"], case.axes
    y = xp.empty([n for axis, n in enumerate(case.shape) if axis not in axes], x.dtype)
    # NumPy would add up float16 in float16. CuPy widens it unasked.
    wider = xp.float32 if module == "numpy" else None
    total, terms = xp.empty(y.shape, wider or x.dtype), xp.empty_like(x)

    def reduce() -> Tensors:
        if case.work == "ADD":
            return {"y": x.sum(axes, wider, total)}
        if case.work == "NORM2":
            return {"y": xp.sqrt(xp.square(x, out=terms).sum(axes, wider, total), out=total)}
        if case.work == "AMAX":
            return {"y": xp.abs(x, out=terms).max(axes, out=y)}
        rows = xp.moveaxis(x, axes, tuple(range(-len(axes), 0))).reshape(*y.shape, -1)
        indices = rows.argmax(-1, keepdims=True)
        return {"y": xp.take_along_axis(rows, indices, -1), "indices": indices}

    return reduce


def _array_transform(xp: Any, case: Case, inputs: Tensors, y: Tensor) -> Tensors:
    x, outputs = inputs["x"], {"y": y}
    if case.work == "swish":
        xp.exp(xp.negative(x, out=y), out=y)
        return {"y": xp.divide(x, xp.add(y, 1, out=y), out=y)}
    if case.work == "softmax":
        xp.exp(xp.subtract(x, x.max(case.axes, keepdims=True), out=y), out=y)
        return {"y": xp.divide(y, y.sum(case.axes, keepdims=True), out=y)}
    if case.work == "residual":
        x = outputs["sum"] = x + inputs["residual"]
    count = len(x) * (GROUPS if case.work == "groupnorm" else 1)
    rows, out = x.reshape(count, -1), y.reshape(count, -1)
    if case.work != "rmsnorm":
        rows = xp.subtract(rows, rows.mean(-1, keepdims=True), out=out)
    xp.multiply(rows, 1 / xp.sqrt(xp.square(rows).mean(-1, keepdims=True) + EPSILON), out=out)
    by_channel = (-1, *[1] * (x.ndim - 2))
    y *= inputs["gamma"].reshape(by_channel)
    if "beta" in inputs:
        y += inputs["beta"].reshape(by_channel)
    return outputs


PEERS = {
    "torch": Peer("PyTorch", ("torch",), _eager),
    "compile": Peer("torch.compile", ("torch",), _compiled, compiles=True),
    "liger": Peer("Liger", ("liger_kernel",), _liger, compiles=True),
    "cupy": Peer("CuPy", ("cupy",), partial(_arrays, "cupy"), compiles=True),
    "numpy": Peer("NumPy", ("numpy",), partial(_arrays, "numpy")),
    "onnx": Peer("ONNX Runtime", ("onnx", "onnxruntime"), onnx_peer.set_up),
}
CPU_PEERS = ("numpy", "torch", "onnx")
GPU_PEERS = ("torch", "compile", "liger", "cupy")
MOST_PROCESSES = 14
"""Each holds a case in device memory, and a context besides."""


def reuse_freed_memory() -> None:
    """Have glibc pool large blocks, as the engine does, so that no peer pays for page faults."""
    trim_threshold, mmap_max = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)


def fill_compile_caches(
    names: Iterable[str], cases: Sequence[Case], place: str, processes: int
) -> None:
    """Run the peers that compile in several processes, so that the timed run finds their code."""
    # In reverse, so that the longest compile, of Liger's groupnorm, does not start last.
    jobs = list(product([name for name in names if PEERS[name].compiles], cases))[::-1]
    # Otherwise each process starts a pool of compilers of its own.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Otherwise torch.compile moves Triton's cache, and Liger finds nothing there.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton/cache"))
    if processes > 1 and len(jobs) > 2:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(min(processes, len(jobs)), context) as pool:
            list(pool.map(partial(_run_once, place), jobs))


def _run_once(place: str, job: tuple[str, Case]) -> None:
    name, case = job
    if place != "cpu":
        torch.cuda.set_device(place)
    with suppress(Exception):  # The timed run meets the same failure, and reports it.
        PEERS[name].set_up(case, make_inputs(case, place))()
    torch.cuda.empty_cache()
