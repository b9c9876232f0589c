"""Device functions, and how an error grows along a chain of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_kernels.reference.estimates import (
    Array,
    Estimate,
    Expected,
    accumulator,
    overflow,
    ulp,
    widen,
)
from kernelserve_kernels.reference.registry import reference

Step: TypeAlias = str | Mapping[str, Any]

ULPS_PER_STEP = 4
FAST_PLAUSIBILITY = 2.0**-10
"""Fast functions promise no accuracy. This, times 1 + |result|, catches only gross errors."""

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
    "swish": lambda x: np.where(x == -np.inf, -0.0, x / (1 + np.exp(-x))),
}
_EXACT = {"abs", "neg"}
_ROUNDS_UP = {"sqrt_rd": False, "sqrt_rz": False, "sqrt_ru": True}


@reference
def map_(
    x: Array,
    steps: Sequence[Step],
    fast: bool = False,
    out_dtype: str | None = None,
    acc_dtype: str | None = None,
) -> dict[str, Expected]:
    acc = accumulator(x, acc_dtype)
    estimate = Estimate(widen(x, acc))
    sines = {}
    for step in steps:
        if _name(step) == "sincos":
            sines["sin"] = _apply(estimate, "sin", fast, acc)
        estimate = _apply(estimate, step, fast, acc)
    dtype = DType(out_dtype or DType.of(x.dtype))
    return {name: result.stored(dtype, acc) for name, result in {"y": estimate, **sines}.items()}


def chain(estimate: Estimate, steps: Sequence[Step], fast: bool, acc: DType) -> Estimate:
    for step in steps:
        estimate = _apply(estimate, step, fast, acc)
    return estimate


def _name(step: Step) -> str:
    return step if isinstance(step, str) else str(step["fn"])


def _function(step: Step) -> Callable[[Array], Array]:
    if isinstance(step, str) or step["fn"] != "pow":
        return _FUNCTIONS[_name(step)]
    if step.get("base") is not None:
        return lambda x: np.power(step["base"], x)
    return lambda x: np.power(x, step["exponent"])


def _apply(estimate: Estimate, step: Step, fast: bool, acc: DType) -> Estimate:
    name, function = _name(step), _function(step)
    x, allowed = estimate
    if name in _EXACT:
        return Estimate(function(x), allowed)
    if name in _ROUNDS_UP and estimate.is_exact:
        return Estimate(_directed_root(x, acc, up=_ROUNDS_UP[name]))

    value = np.asarray(function(x))
    inherited: Array | float = 0.0
    if not estimate.is_exact:
        below, above = function(x - allowed), function(x + allowed)
        inherited = np.fmax(np.abs(below - value), np.abs(above - value))
    reach = np.abs(value) + inherited
    own = FAST_PLAUSIBILITY * (1 + reach) if fast else ULPS_PER_STEP * ulp(reach, acc)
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
