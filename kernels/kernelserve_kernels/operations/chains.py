"""How a request's functions are spelled in `common/functions.h`. No other text reaches it."""

from collections.abc import Iterable

from kernelserve_api.functions import FUNCTION_NAMES, Function
from kernelserve_kernels.ir.problems import Chain

_STEPS = {name: name.capitalize() for name in FUNCTION_NAMES} | {
    "sincos": "Cos",
    "sqrt_rd": "SqrtDown",
    "sqrt_ru": "SqrtUp",
    "sqrt_rz": "SqrtDown",  # no root is negative
}


def step(name: str, constant: float = 0.0) -> tuple[str, float]:
    # Adding zero turns -0 into 0: they are equal as keys of the plan cache, so must act alike.
    return f"functions::{name}", constant + 0.0


def chain(functions: Iterable[Function], fast: bool) -> Chain:
    return Chain(tuple(map(_step_of, functions)), fast)


def _step_of(function: Function) -> tuple[str, float]:
    if function.exponent is not None:
        return step("WithExponent", function.exponent)
    if (base := function.base) is not None:
        return step("WithPositiveBase" if base > 0 and base != 1 else "WithBase", base)
    return step(_STEPS[function.fn])
