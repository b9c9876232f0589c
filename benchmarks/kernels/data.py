"""Inputs, and the check of every element of a result. Both stay on the device that torch has."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from benchmarks.kernels.cases import EPSILON, GROUPS, Case

Tensor: TypeAlias = Any
Tensors: TypeAlias = Mapping[str, Tensor]


def make_inputs(case: Case, place: str) -> Tensors:
    random = torch.Generator(place).manual_seed(0)
    dtype = getattr(torch, case.dtype)
    return {
        field: torch.randn(shape, generator=random, device=place).to(dtype)
        for field, shape in case.operands.items()
    }


def slices_last(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`x` with the reduced axes as its last one, which is how indices count them."""
    return x.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))


class Reference:
    """The results in float64, with the error that kernelserve's accuracy bounds allow."""

    def __init__(self, case: Case, inputs: Tensors) -> None:
        self._exact: dict[str, Tensor] = {}
        x = inputs["x"]
        if case.work == "residual":
            x = self._exact["sum"] = x + inputs["residual"]
        if case.is_reduction:
            self._value, bound = self._reduce(case, x)
        else:
            self._value, bound = _transform(case, x.double(), inputs)
        limits = torch.finfo(x.dtype)
        self._bound = bound + (self._value.abs() + limits.tiny) * (limits.eps / 2)

    def error(self, outputs: Tensors) -> float:
        """The worst error as a share of its bound. A result is right if this is at most 1."""
        for name, exact in self._exact.items():
            if not bool((outputs[name].reshape(exact.shape) == exact).all()):
                return float("inf")
        errors = outputs["y"].reshape(self._value.shape) - self._value
        worst = errors.abs_().div_(self._bound).max()
        return float("inf") if worst.isnan() else float(worst)

    def _reduce(self, case: Case, x: Tensor) -> tuple[Tensor, Tensor]:
        if case.work == "ADD":
            total, magnitudes = (v.sum(case.axes, dtype=torch.float64) for v in (x, x.abs()))
            return total, 1e-5 * magnitudes
        if case.work == "NORM2":
            norm = x.double().square_().sum(case.axes).sqrt()
            return norm, 1e-5 * norm
        if case.work == "AMAX":
            top = x.abs().amax(case.axes)
        else:
            top, self._exact["indices"] = slices_last(x, case.axes).max(-1)
        self._exact["y"] = top
        return top.double(), 0


def _transform(case: Case, x: Tensor, inputs: Tensors) -> tuple[Tensor, Tensor]:
    if case.work == "swish":
        y = x * x.sigmoid()
        return y, 4 * 2.0**-23 * y.abs()
    if case.work == "softmax":
        y = x.softmax(-1)
        return y, 2e-5 * y
    rows = x.reshape(len(x) * (GROUPS if case.work == "groupnorm" else 1), -1)
    if case.work != "rmsnorm":
        rows = rows - rows.mean(-1, keepdim=True)
    normal = (rows * (rows.square().mean(-1, keepdim=True) + EPSILON).rsqrt()).reshape(x.shape)
    by_channel = (-1, *[1] * (x.ndim - 2))
    gamma = inputs["gamma"].double().reshape(by_channel)
    beta = inputs["beta"].double().reshape(by_channel) if "beta" in inputs else gamma * 0
    bound = (normal.abs() + 1) * (2e-5 * gamma.abs()) + 2.0**-23 * beta.abs()
    return normal * gamma + beta, bound
