"""Inputs, and the check of every element of a result. Both stay on the device that torch has."""

import math

import torch

from benchmarks.kernels import analysis, training
from benchmarks.kernels.cases import (
    ANALYSIS,
    EPSILON,
    GROUPS,
    TRAINING,
    Bounded,
    Case,
    Tensor,
    Tensors,
)


def make_inputs(case: Case, place: str) -> Tensors:
    random = torch.Generator(place).manual_seed(0)
    dtype = getattr(torch, case.dtype)
    inputs: Tensors = {
        field: torch.randn(shape, generator=random, device=place).to(dtype)
        for field, shape in case.operands.items()
    }
    return analysis.shaped(case, inputs) if case.group == ANALYSIS else inputs


def slices_last(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`x` with the reduced axes as its last one, which is how indices count them."""
    return x.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))


class Reference:
    """The results in float64, with the error that kernelserve's accuracy bounds allow."""

    def __init__(self, case: Case, inputs: Tensors) -> None:
        by_group = {ANALYSIS: analysis.expected, TRAINING: training.expected}
        self._expected = by_group.get(case.group, _expected)(case, inputs)
        rounded = "dx" if case.is_backward else "y"
        value, bound = self._expected.get(rounded, (None, None))
        if bound is not None:
            dtype = analysis.quantized_to(case)[0] if case.quantizes else case.dtype
            self._expected[rounded] = value, bound + _rounding(value, bound, getattr(torch, dtype))

    def error(self, outputs: Tensors) -> float:
        """The worst error as a share of its bound. A result is right if this is at most 1."""
        return max(_error(output, *self._expected[name]) for name, output in outputs.items())


def _rounding(value: Tensor, bound: Tensor, dtype: torch.dtype) -> Tensor:
    """The most that storing a result can change it by."""
    if not dtype.is_floating_point:
        return 0.5
    limits = torch.finfo(dtype)
    if dtype.itemsize > 1:
        return (value.abs() + limits.tiny) * (limits.eps / 2)
    # So few bits need the spacing itself, or a neighbouring code could pass.
    return (value.abs() + bound).clamp_(min=limits.tiny).log2_().floor_().exp2_() * (limits.eps / 2)


def _error(output: Tensor, value: Tensor, bound: Tensor | None) -> float:
    errors = (output.reshape(value.shape).double() - value).abs_()
    if bound is None:
        return math.inf if errors.any() else 0
    worst = errors.div_(bound).max()
    return math.inf if worst.isnan() else float(worst)


def _expected(case: Case, inputs: Tensors) -> Bounded:
    x = inputs["x"]
    if case.is_reduction:
        return _reduce(case, x)
    if case.has_unusual_axis:
        moved = _transform(case, x.double().movedim(case.axes[0], case.usual_axis), inputs)
        y, bound = (each.movedim(case.usual_axis, case.axes[0]) for each in moved)
        return {"y": (y, bound)}
    if case.work != "residual":
        return {"y": _transform(case, x.double(), inputs)}
    total = x + inputs["residual"]
    return {"y": _transform(case, total.double(), inputs), "sum": (total, None)}


def _reduce(case: Case, x: Tensor) -> Bounded:
    if case.work == "ADD":
        total, magnitudes = (v.sum(case.axes, dtype=torch.float64) for v in (x, x.abs()))
        return {"y": (total, 1e-5 * magnitudes)}
    if case.work == "NORM2":
        norm = x.double().square_().sum(case.axes).sqrt()
        return {"y": (norm, 1e-5 * norm)}
    if case.work == "AMAX":
        return {"y": (x.abs().amax(case.axes), None)}
    top, indices = slices_last(x, case.axes).max(-1)
    return {"y": (top, None), "indices": (indices, None)}


def _transform(case: Case, x: Tensor, inputs: Tensors) -> tuple[Tensor, Tensor]:
    if case.work == "swish":
        y = x * x.sigmoid()
        return y, 4 * 2.0**-23 * y.abs()
    if case.work == "softmax":
        y = x.softmax(-1)
        return y, 2e-5 * y
    rows = x.reshape((len(x) * GROUPS, -1) if case.work == "groupnorm" else (-1, x.shape[-1]))
    if case.work != "rmsnorm":
        rows = rows - rows.mean(-1, keepdim=True)
    normal = (rows * (rows.square().mean(-1, keepdim=True) + EPSILON).rsqrt()).reshape(x.shape)
    by_channel = (-1, *[1] * (x.ndim - 1 - case.usual_axis))
    gamma = inputs["gamma"].double().reshape(by_channel)
    beta = inputs["beta"].double().reshape(by_channel) if "beta" in inputs else gamma * 0
    bound = (normal.abs() + 1) * (2e-5 * gamma.abs()) + 2.0**-23 * beta.abs()
    return normal * gamma + beta, bound
