"""Device functions, and how an error grows along a chain of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_kernels.reference.estimates import (
    Array,
    Estimate,
    overflow,
    ulp,
)

Step: TypeAlias = str | Mapping[str, Any]

ULPS_PER_STEP, GELU_ULPS = 4, 32
FAST_PLAUSIBILITY = 2.0**-10
"""Fast functions promise no accuracy. This, times 1 + |result|, catches only gross errors."""

_TERMS = 200  # of a series or a continued fraction


def _erf_series(x: Array) -> Array:
    """For |x| up to 2."""
    total = np.zeros_like(x)
    for n in range(_TERMS, 0, -1):
        total = 2 * x * x / (2 * n + 1) * (1 + total)
    return np.asarray(x * (1 + total) * np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1))))


def _erfc(x: Array) -> Array:
    size = fraction = np.abs(x)
    for n in range(_TERMS, 0, -1):
        fraction = size + n / 2 / fraction
    tail = np.exp(-x * x) / fraction / np.sqrt(4 * np.arctan(x.dtype.type(1)))
    return np.where(size < 1.5, 1 - _erf_series(x), np.where(x < 0, 2 - tail, tail))


def _gated(x: Array, share: Array) -> Array:
    return np.where(x == -np.inf, -0.0, x * share)


def _gelu_tanh(x: Array) -> Array:
    one = x.dtype.type(1)
    z = np.sqrt(2 / np.arctan(one)) * (x + one * 44_715 / 1_000_000 * x**3)
    return _gated(x, 1 / (1 + np.exp(-z)))


_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "abs": np.abs,
    "neg": np.negative,
    "square": np.square,
    "exp": np.exp,
    "exp10": lambda x: np.power(10, x),
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "sincos": np.cos,
    "sqrt": np.sqrt,
    "sqrt_rd": np.sqrt,
    "sqrt_ru": np.sqrt,
    "sqrt_rz": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    **dict.fromkeys(("swish", "silu"), lambda x: _gated(x, 1 / (1 + np.exp(-x)))),
    "gelu": lambda x: _gated(x, _erfc(-x / np.sqrt(x.dtype.type(2))) / 2),
    "gelu_tanh": _gelu_tanh,
    "erf": lambda x: np.where(np.abs(x) < 1.5, _erf_series(x), 1 - _erfc(x)),
    "tanh": np.tanh,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "reciprocal": np.reciprocal,
    "relu": lambda x: np.where(x < 0, 0, x),
    "sign": np.sign,
    "round": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
}
_EXACT = {"abs", "neg", "relu"}
_WHOLE = {"sign", "round", "floor", "ceil"}
_ROUNDS_UP = {"sqrt_rd": False, "sqrt_rz": False, "sqrt_ru": True}


def chain(estimate: Estimate, steps: Sequence[Step], fast: bool, acc: DType) -> Estimate:
    for step in steps:
        estimate = _apply(estimate, step, fast, acc)
    return estimate


def name_of(step: Step) -> str:
    return step if isinstance(step, str) else str(step["fn"])


def _function(step: Step) -> Callable[[Array], Array]:
    if isinstance(step, str) or step["fn"] != "pow":
        return _FUNCTIONS[name_of(step)]
    if step.get("base") is not None:
        return lambda x: np.power(step["base"], x)
    return lambda x: np.power(x, step["exponent"])


def _apply(estimate: Estimate, step: Step, fast: bool, acc: DType) -> Estimate:
    name, function = name_of(step), _function(step)
    x, allowed = estimate
    if name in _EXACT or (name in _WHOLE and estimate.is_exact):
        return Estimate(function(x), allowed)
    if name in _ROUNDS_UP and estimate.is_exact:
        return Estimate(_directed_root(x, acc, up=_ROUNDS_UP[name]))

    value = np.asarray(function(x))
    inherited: Array | float = 0.0
    if not estimate.is_exact:
        below, above = function(x - allowed), function(x + allowed)
        inherited = np.fmax(np.abs(below - value), np.abs(above - value))
    reach = np.abs(value) + inherited
    ulps = GELU_ULPS if name.startswith("gelu") else ULPS_PER_STEP
    own = FAST_PLAUSIBILITY * (1 + reach) if fast else ulps * ulp(reach, acc)
    return Estimate(overflow(value, acc), inherited + own)


def _directed_root(x: Array, acc: DType, *, up: bool) -> Array:
    """The nearest root, moved one step if its square is on the wrong side of `x`."""
    nearest = np.sqrt(x.astype(acc.numpy))
    root = nearest.astype(x.dtype)
    # In two halves, the root's square takes no rounding that could change the sign of `excess`.
    fraction, exponent = np.frexp(root)
    high = np.ldexp(np.rint(np.ldexp(fraction, 26)), exponent - 26)
    low = root - high
    excess = (high * high - x) + 2 * high * low + low * low
    neighbour = np.nextafter(nearest, acc.numpy.type(np.inf if up else 0))
    return np.asarray(np.where(excess < 0 if up else excess > 0, neighbour, root))
