"""The `analysis` cases: each work's request, its data, its right answer, and the peers' spelling.

A peer does no more than its users would: it leaves out `describe`'s counts, and of `compare` it
only counts the mismatches.
"""

from typing import Any

import numpy as np
import torch

from benchmarks.kernels.cases import EPSILON, Bounded, Case, Tensor, Tensors

BINS, REACH = 2048, 4
"""A histogram's range is from -REACH to REACH."""
QUANTILE = 0.9
TOLERANCE = 1e-2
GROUP_SIZE = 128
QUANTIZED = {"int8": ("int8", 127), "fp8": ("float8_e4m3fn", 448)}
"""By the end of a work's name: the type, and its largest value."""


def request_fields(case: Case) -> tuple[str, dict[str, Any]]:
    """The operation, and its fields. A tensor's id is its name in `case.operands`."""
    x, b = {"id": "x"}, {"id": "b"}
    slices = {"x": x, "axes": case.axes}
    match case.work.split("-"):
        case ["multiply", "add"]:
            return "map", {"x": _call("add", _call("mul", x, b), 1)}
        case ["max", "difference"]:
            return "reduce", slices | {"x": _call("abs", _call("sub", x, b)), "op": "max"}
        case ["compare"]:
            return "compare", slices | {"expected": b, "rtol": TOLERANCE, "atol": TOLERANCE}
        case ["histogram", *_]:
            return "histogram", slices | {"bins": BINS, "range": (-REACH, REACH)}
        case ["quantile"]:
            return "quantile", slices | {"q": QUANTILE, "method": "lower"}
        case ["quantize", *groups, to]:
            size = GROUP_SIZE if groups else None
            return "quantize", {"x": x, "out_dtype": QUANTIZED[to][0], "group_size": size}
        case ["rmsnorm", to]:
            norm = {"x": x, "gamma": {"id": "gamma"}, "epsilon": EPSILON}
            return "rmsnorm", norm | {"quantize": QUANTIZED[to][0]}
    return case.work, slices


def _call(fn: str, *args: object) -> dict[str, object]:
    return {"fn": fn, "args": args}


def shaped(case: Case, normal: Tensors) -> Tensors:
    """A case's inputs, from normal noise."""
    x = normal["x"]
    if case.work == "histogram-one-bin":
        return {"x": (x.tanh() / 4 + 0.5) * (2 * REACH / BINS)}
    if case.work != "compare":
        return normal
    # As in two runs that agree but for a few elements. None lies near its tolerance.
    near = x * (1 + normal["b"].tanh() * (TOLERANCE / 10))
    near.view(-1)[::1009] += 1
    near.view(-1)[near.numel() // 2] += 8
    return {"x": x, "b": near}


def expected(case: Case, inputs: Tensors) -> Bounded:
    x, axes = inputs["x"].double(), case.axes
    match case.work.split("-"):
        case ["multiply", "add"]:
            product = x * inputs["b"]
            return {"y": (product + 1, 2.0**-23 * (product.abs() + 1))}
        case ["max", "difference"]:
            largest = (x - inputs["b"]).abs_().max()
            return {"y": (largest, 2.0**-23 * largest)}
        case ["compare"]:
            return _comparison(x, inputs["b"].double())
        case ["describe"]:
            std, mean = torch.std_mean(x, axes, correction=0)
            none = torch.zeros_like(mean)
            counts = {"finite_count": none + case.length, "nan_count": none, "inf_count": none}
            exact = counts | {"min": x.amin(axes), "max": x.amax(axes)}
            bounded = {"mean": (mean, 2e-5 * std), "std": (std, 2e-5 * std)}
            return {name: (value, None) for name, value in exact.items()} | bounded
        case ["logsumexp"]:
            y = x.logsumexp(axes)
            return {"y": (y, 2e-5 * (1 + y.abs()))}
        case ["histogram", *_]:
            bins = x[x.abs() <= REACH].mul_(BINS / 2 / REACH).floor_().long().add_(BINS // 2)
            counts = bins.clamp_(max=BINS - 1).bincount(minlength=BINS)
            edges = (torch.arange(BINS + 1).to(x) - BINS // 2) * (2 * REACH / BINS)
            return {"counts": (counts, None), "edges": (edges, None)}
        case ["quantile"]:
            return {"y": (inputs["x"].sort(0).values[_rank(x)].clone(), None)}
        case ["rmsnorm", _]:
            normal = x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt()
            gamma = inputs["gamma"].double()
            return _quantized(case, normal * gamma, (normal.abs() + 1) * (2e-5 * gamma.abs()))
    return _quantized(case, _slices(case, x), torch.zeros(1).to(x))


def _comparison(x: Tensor, b: Tensor) -> Bounded:
    error = x - b
    excess = error.abs() - TOLERANCE * (1 + b.abs())
    largest, relative = error.abs().max(), error.norm() / b.norm()
    return {
        "mismatches": ((excess > 0).sum(), None),
        "worst": (excess.argmax(), None),
        "max_abs_error": (largest, 2.0**-23 * largest),
        "rel_l2_error": (relative, 2e-5 * relative),
        "bias": (error.mean(), 2e-5 * error.abs().mean()),
    }


def _quantized(case: Case, v: Tensor, bound: Tensor) -> Bounded:
    """`v` has a slice in each row, and may be off by `bound`. y is left unrounded."""
    scale = v.abs().amax(-1, keepdim=True) / quantized_to(case)[1]
    drift = bound.amax(-1, keepdim=True) / quantized_to(case)[1] / scale + 2.0**-23
    y = v / scale
    slack = bound / scale + y.abs() * (drift + 2.0**-22)
    return {"y": (y, slack), "scale": (scale, scale * drift)}


def quantized_to(case: Case) -> tuple[str, int]:
    return QUANTIZED[case.work.rpartition("-")[2]]


def _slices(case: Case, x: Tensor) -> Tensor:
    return x.reshape(-1, GROUP_SIZE) if "groups" in case.work else x


def _rank(x: Tensor) -> int:
    return int(QUANTILE * (len(x) - 1))


def by_torch(case: Case, inputs: Tensors, out: Tensors) -> Tensors:
    x, b, axes = inputs["x"], inputs.get("b"), case.axes
    match case.work.split("-"):
        case ["multiply", "add"]:
            return {"y": torch.addcmul(x.new_ones(()), x, b, out=out.get("y"))}
        case ["max", "difference"]:
            return {"y": (x - b).abs_().max()}
        case ["compare"]:
            close = torch.isclose(x, b, TOLERANCE, TOLERANCE, equal_nan=True)
            return {"mismatches": x.numel() - close.count_nonzero()}
        case ["describe"]:
            std, mean = torch.std_mean(x, axes, correction=0)
            # On a CPU, aminmax along an axis is several times slower than the two apart.
            is_fused = x.is_cuda or len(axes) > 1
            axis = axes[0] if len(axes) == 1 else None
            low, high = x.aminmax(dim=axis) if is_fused else (x.amin(axes), x.amax(axes))
            return {"min": low, "max": high, "mean": mean, "std": std}
        case ["logsumexp"]:
            return {"y": x.logsumexp(axes)}
        case ["histogram", *_]:
            # It counts in the type of its input.
            return {
                "counts": torch.histc(x.float() if x.element_size() < 4 else x, BINS, -REACH, REACH)
            }
        case ["quantile"]:
            return {"y": x.kthvalue(_rank(x) + 1, 0).values}
        case ["rmsnorm", _]:
            x = torch.nn.functional.rms_norm(x, x.shape[1:], inputs["gamma"], EPSILON)
    x, (dtype, qmax) = _slices(case, x), quantized_to(case)
    scale = x.abs().amax(-1, keepdim=True).float() / qmax
    y = (x / scale).round_() if dtype == "int8" else x / scale
    return {"y": y.to(getattr(torch, dtype)), "scale": scale}


def by_numpy(case: Case, inputs: Tensors, scratch: Tensor) -> Tensors:
    """`scratch` is like x. NumPy has no bfloat16, and so none of the cases that quantize."""
    x, axes = inputs["x"], case.axes
    match case.work.split("-"):
        case ["multiply", "add"]:
            return {"y": np.add(np.multiply(x, inputs["b"], out=scratch), 1, out=scratch)}
        case ["max", "difference"]:
            return {"y": np.abs(np.subtract(x, inputs["b"], out=scratch), out=scratch).max()}
        case ["compare"]:
            close = np.isclose(x, inputs["b"], TOLERANCE, TOLERANCE, equal_nan=True)
            return {"mismatches": x.size - np.count_nonzero(close)}
        case ["describe"]:
            mean = x.mean(axes, keepdims=True)
            std = np.sqrt(np.square(np.subtract(x, mean, out=scratch), out=scratch).mean(axes))
            return {"min": x.min(axes), "max": x.max(axes), "mean": mean, "std": std}
        case ["logsumexp"]:
            top = x.max(axes, keepdims=True)
            terms = np.exp(np.subtract(x, top, out=scratch), out=scratch)
            return {"y": np.log(terms.sum(axes, keepdims=True)) + top}
        case ["histogram", *_]:
            return {"counts": np.histogram(x, BINS, (-REACH, REACH))[0]}
    return {"y": np.partition(x, _rank(x), 0)[_rank(x)]}
