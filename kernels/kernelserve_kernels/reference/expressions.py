"""Expressions, in their JSON form with arrays for tensors.

Exact functions of exact arguments are NumPy's, in the type that a kernel computes in, and a kernel
must give the same bits. Any other result is an estimate in higher precision.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_kernels.reference.estimates import (
    Array,
    Estimate,
    Expected,
    Tolerance,
    overflow,
    round_to,
    ulp,
    widen,
)
from kernelserve_kernels.reference.functions import ULPS_PER_STEP, Step, chain, name_of
from kernelserve_kernels.reference.registry import reference

Tensor: TypeAlias = Array | Mapping[str, Any]
F32, F64 = DType.FLOAT32, DType.FLOAT64

_CONTINUOUS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "neg": np.negative,
    "square": np.square,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "clamp": np.clip,
    "where": np.where,
    "relu": lambda x: np.where(x < 0, np.zeros_like(x), x),
}
_EXACT: dict[str, Callable[..., Any]] = {
    **_CONTINUOUS,
    "sign": np.sign,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "isfinite": np.isfinite,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "not": np.logical_not,
    "and": np.logical_and,
    "or": np.logical_or,
    "round": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
}


class Value(NamedTuple):
    """Floats are widened, unless they are a tensor's own."""

    dtype: DType
    array: Array
    tolerance: Tolerance = 0.0

    def estimate(self, acc: DType) -> Estimate:
        return Estimate(widen(self.array, acc), self.tolerance)

    def exactly(self, acc: DType) -> Array:
        """In the type that a kernel holds it in."""
        if not Estimate(self.array, self.tolerance).is_exact:
            raise ValueError("an inexact value can go only into arithmetic, map or reduce")
        return self.array.astype(held(self.dtype, acc).numpy)


def held(dtype: DType, acc: DType) -> DType:
    return acc if dtype.is_float and dtype is not F64 else dtype


def evaluate(x: Tensor, acc: DType = F32, fast: bool = False) -> Value:
    if not isinstance(x, Mapping):
        return Value(DType.of(x.dtype), x)
    fn = x["fn"]
    arguments = [a if isinstance(a, int | float) else evaluate(a, acc, fast) for a in x["args"]]
    if len(arguments) > 1:
        return _combine(fn, arguments, acc)
    (only,) = arguments
    value = only if isinstance(only, Value) else evaluate(np.asarray(only))
    if fn == "cast":
        return _cast(value.exactly(acc), DType(x["dtype"]))
    if fn in ("round", "floor", "ceil") and not value.dtype.is_float:
        return value
    if fn in _EXACT:
        return _combine(fn, [value], acc)
    dtype = value.dtype.as_float
    if fn == "reciprocal":
        return _combine("div", [1, value._replace(dtype=dtype)], acc)
    return Value(dtype, *with_steps(value, [fn], fast, held(dtype, acc)))


def with_steps(value: Value, steps: Sequence[Step], fast: bool, acc: DType) -> Estimate:
    """An integer first becomes the nearest float."""
    start = value if value.dtype.is_float else Value(acc, value.array.astype(acc.numpy))
    return chain(start.estimate(acc), steps, fast, acc)


@reference
def map_(
    x: Tensor,
    steps: Sequence[Step] = (),
    fast: bool = False,
    out_dtype: str | None = None,
    acc_dtype: str | None = None,
) -> dict[str, Expected]:
    value = evaluate(x, DType(acc_dtype or F32), fast)
    acc = held(value.dtype.as_float, DType(acc_dtype or F32))
    is_float = value.dtype.is_float or bool(steps)
    dtype = DType(out_dtype or (value.dtype.as_float if is_float else value.dtype))
    if not dtype.is_float:
        return {"y": Expected(dtype, _cast(value.exactly(acc), dtype).array)}
    if not is_float:
        return {"y": Expected(dtype, _cast(value.array, dtype).array)}
    chains = {"y": steps}
    if "sincos" in (names := [name_of(step) for step in steps]):
        chains["sin"] = [*steps[: names.index("sincos")], "sin"]
    return {
        name: with_steps(value, each, fast, acc).stored(dtype, acc) for name, each in chains.items()
    }


def _cast(x: Array, dtype: DType) -> Value:
    if dtype is DType.BOOL:
        return Value(dtype, np.asarray(x != 0))
    if dtype.is_float:
        return Value(dtype, round_to(widen(x, F64), dtype))
    limits = np.iinfo(dtype.numpy)
    # Python's integers have no limits.
    whole = np.frompyfunc(lambda v: 0 if v != v else int(min(max(v, limits.min), limits.max)), 1, 1)
    return Value(dtype, np.asarray(whole(x), dtype.numpy))


def _combine(fn: str, arguments: Sequence[Value | float], acc: DType) -> Value:
    function, is_logic = _EXACT[fn], fn in ("not", "and", "or")
    conditions = len(arguments) if is_logic else fn == "where"
    truths = [(a.exactly(acc) if isinstance(a, Value) else a) != 0 for a in arguments[:conditions]]
    values = arguments[conditions:]
    stand_ins = [_stand_in(a.dtype) if isinstance(a, Value) else a for a in values]
    dtype = _type_of(function(*[True] * conditions, *stand_ins), values)
    is_float = dtype.is_float or any(np.result_type(each).kind == "f" for each in stand_ins)
    if not is_float:
        exact = [a.array if isinstance(a, Value) else a for a in values]
        return Value(
            dtype, np.asarray((_integer_power if fn == "pow" else function)(*truths, *exact))
        )

    common = held(dtype if dtype.is_float else _type_of(np.result_type(*stand_ins), values), acc)
    estimates = [_rounded(a, common, is_constant_exact=fn == "pow") for a in values]
    if all(each.is_exact for each in estimates) and fn != "pow":
        narrow = (each.value.astype(common.numpy) for each in estimates)
        return Value(dtype, np.asarray(function(*truths, *narrow)))
    if fn not in _CONTINUOUS:
        raise ValueError(f"{fn} of an inexact value has no bound")
    value = np.asarray(function(*truths, *(each.value for each in estimates)))
    corners = product(*((centre - error, centre + error) for centre, error in estimates))
    inherited = np.fmax.reduce(
        [np.abs(function(*truths, *at) - value) for at in corners], initial=0
    )
    own = (ULPS_PER_STEP if fn == "pow" else 1) * ulp(np.abs(value) + inherited, common)
    return Value(dtype, overflow(value, common), inherited + own)


def _rounded(value: Value | float, common: DType, *, is_constant_exact: bool) -> Estimate:
    if isinstance(value, Value):
        return with_steps(value, (), False, common)
    number = np.asarray(float(value), np.float64 if is_constant_exact else common.numpy)
    return Estimate(widen(number, common))


def _integer_power(base: Any, exponent: Any) -> Array:
    """NumPy refuses negative powers. Their true values are truncated."""
    is_negative = np.less(exponent, 0)
    if not is_negative.any():
        return np.asarray(np.power(base, exponent))
    power = np.power(base, np.where(is_negative, exponent & 1, exponent))
    return np.where(is_negative & (base != 1) & (base != -1), 0, power)


def _stand_in(dtype: DType) -> Array:
    """For NumPy's promotion, which does not know the floats of ml_dtypes."""
    known = (
        DType.FLOAT16 if dtype is DType.BFLOAT16 else dtype.as_float if dtype.is_float else dtype
    )
    return np.ones(1, known.numpy)


def _type_of(promoted: Any, values: Sequence[Value | float]) -> DType:
    dtype, given = DType.of(np.result_type(promoted)), {getattr(v, "dtype", None) for v in values}
    if dtype is DType.FLOAT16 and DType.BFLOAT16 in given:
        return F32 if DType.FLOAT16 in given else DType.BFLOAT16
    return dtype
