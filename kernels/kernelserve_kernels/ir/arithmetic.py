"""Building expressions: how each function is spelled in `common/`, and in which type."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np

from kernelserve_api import formulas
from kernelserve_api.dtypes import DType
from kernelserve_api.formulas import COMPARISONS, PREDICATES, Apply, Scalar
from kernelserve_api.functions import Function
from kernelserve_api.requests import OperationRequest
from kernelserve_kernels.ir.descriptor import Descriptor, cpp_type
from kernelserve_kernels.ir.formulas import COSTLY, Call, Expression, Formula, Noise, Terms
from kernelserve_kernels.ir.views import View

Readable: TypeAlias = Expression | View | Descriptor | Noise
_Value: TypeAlias = Expression | Scalar

_RENAMED = {
    "isnan": "is_nan",
    "isinf": "is_inf",
    "isfinite": "is_finite",
    "not": "negation",
    "and": "both",
    "or": "either",
    "silu": "swish",
    "sqrt_ru": "sqrt_up",
    "sqrt_rd": "sqrt_down",
    "sqrt_rz": "sqrt_down",  # no root is negative
}
_WRAPPING = {"add", "sub", "mul", "pow", "neg", "abs", "square"}
_INEXACT = set(formulas.FLOAT_FUNCTIONS) - {"reciprocal"}
# A CPU computes the other inexact functions one element at a time.
_VECTORIZED = {"exp", "expm1", "tanh", "sqrt", "rsqrt", "sigmoid", "swish", "gelu", "gelu_tanh"}
_SLOW = 4 * COSTLY


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """Call it with a function's name and arguments, as in `arithmetic("mul", x, 0.5)`."""

    acc: DType = DType.FLOAT32
    """The narrowest type in which floats are computed."""
    fast: bool = False

    @classmethod
    def of(cls, request: OperationRequest) -> Self:
        return cls(request.acc_dtype or DType.FLOAT32, request.fast)

    def __call__(self, fn: str, *arguments: Readable | Scalar) -> Expression:
        values = [a if isinstance(a, int | float) else self.read(a) for a in arguments]
        return self.apply(Apply(fn), values)

    def read(self, x: Readable) -> Expression:
        if isinstance(x, Expression):
            return x
        source = View.of(x) if isinstance(x, Descriptor) else x
        held = self._held(x.dtype)
        shape = source.shape if isinstance(source, View) else ()
        return Expression((source, _conversion(held)), shape, x.dtype, held)

    def cast(self, x: Readable, dtype: DType) -> Expression:
        return self.apply(Apply("cast", dtype), [self.read(x)])

    def apply(self, term: Apply, arguments: Sequence[_Value]) -> Expression:
        fn = term.fn
        kinds = list(map(_kind, arguments))
        shape = formulas.broadcast(term, [getattr(a, "shape", ()) for a in arguments])
        dtype, common = formulas.result_type(term, kinds), formulas.argument_type(fn, kinds)
        held = self._held(common.as_float if fn in PREDICATES else common)
        if fn == "cast":
            terms = self._cast(arguments[0], held, dtype)
        elif fn in COMPARISONS and not any(map(_is_float, kinds)):
            terms = _compare_integers(fn, arguments, common)
        elif fn == "pow" and common.is_float:
            terms = self._power(*arguments, held=held)
        else:
            types = [DType.BOOL, held, held] if fn == "where" else [held] * len(arguments)
            name = _RENAMED.get(fn, fn)
            call = self._inexact(name, 1) if fn in _INEXACT else _exact(name, len(arguments))
            terms = _called(call, arguments, types)
            if fn in _WRAPPING and held.itemsize < 4 and held is not DType.BOOL:
                terms += (Call(f"arithmetic::wrap<{cpp_type(held)}>"),)
        return Expression(terms, shape, dtype, self._held(dtype))

    def as_float(self, x: Readable) -> Expression:
        """Unlike a cast, it leaves a float unrounded."""
        y = self.read(x)
        held = self._held(dtype := y.dtype.as_float)
        return Expression(_as(y, held), y.shape, dtype, held)

    def chain(self, x: Readable, steps: Iterable[Function]) -> Expression:
        """Steps work on floats, whatever x is."""
        y = self.as_float(x)
        for step in steps:
            if step.fn != "pow":
                y = self("cos" if step.fn == "sincos" else step.fn, y)
            else:
                # Adding zero turns -0 into 0: as keys of the plan cache they are equal.
                y = self("pow", *(y if c is None else c + 0.0 for c in (step.base, step.exponent)))
        return y

    def _held(self, dtype: DType) -> DType:
        return self.acc if dtype.is_float and dtype is not DType.FLOAT64 else dtype

    def _inexact(self, name: str, arity: int) -> Call:
        struct, fast = "".join(map(str.capitalize, name.split("_"))), str(self.fast).lower()
        effort = COSTLY if name in _VECTORIZED else _SLOW
        return Call(f"functions::call<functions::{struct}, {fast}, OUTLINED>", arity, effort)

    def _power(self, base: _Value, exponent: _Value, *, held: DType) -> Terms:
        """A number stays a float64."""
        if not isinstance(exponent, Expression):
            name, types = "with_exponent", (held, DType.FLOAT64)
        elif not isinstance(base, Expression):
            name, types = "with_base", (DType.FLOAT64, held)
        else:
            name, types = "pow", (held, held)
        return _called(self._inexact(name, 2), (base, exponent), types)

    def _cast(self, x: _Value, held: DType, dtype: DType) -> Terms:
        if dtype.is_float:
            rounding = _exact(f"nearest<{cpp_type(dtype)}>", 1)
            return (*_as(x, held), rounding, _conversion(self._held(dtype)))
        if DType.BOOL in (held, dtype):
            return (*_as(x, held), replace(_conversion(dtype), effort=1))
        if held.is_float:
            return (*_as(x, held), _exact(f"truncate<{cpp_type(dtype)}>", 1))
        return (*_called(_exact("clamp", 3), [x, *_range(dtype)], [held] * 3), _conversion(dtype))


def chain(steps: Iterable[Function], fast: bool) -> Formula:
    """Steps as a formula of one float, which it computes in that float's type."""
    x = Expression((Noise(0, 0, 0),), (), DType.FLOAT32, DType.FLOAT32)  # any source would do
    return Formula.of(Arithmetic(fast=fast).chain(x, steps))[0]


def _compare_integers(fn: str, arguments: Sequence[_Value], common: DType) -> Terms:
    """Exactly, whatever the types. A number's value should not decide which kernel is needed."""
    numbers = [a for a in arguments if not isinstance(a, Expression)]
    if common.is_float:  # a uint64 and a signed type
        types = [DType.INT64 if _kind(a) is not DType.UINT64 else DType.UINT64 for a in arguments]
        order = _called(_exact("order", 2), arguments, types)
        return (*order, *_as(0, DType.INT32), _exact(fn, 2))
    if numbers and common.itemsize < 8:
        common = DType.INT32 if common.itemsize < 4 else DType.INT64
    elif any(not _range(common)[0] <= number <= _range(common)[1] for number in numbers):
        if len(numbers) == 1:
            arguments = [a if isinstance(a, Expression) else a * math.inf for a in arguments]
        common = DType.FLOAT64
    return _called(_exact(fn, 2), arguments, [common, common])


def _called(call: Call, arguments: Iterable[_Value], types: Iterable[DType]) -> Terms:
    return (*sum(map(_as, arguments, types), ()), call)


def _as(value: _Value, held: DType) -> Terms:
    """The value in another type. A number beyond an integer type's range becomes its end."""
    if isinstance(value, Expression):
        return value.terms if value.held is held else (*value.terms, _conversion(held))
    if held.is_float:
        return float(value), _conversion(held)
    number = value != 0 if held is DType.BOOL else sorted((value, *_range(held)))[1]
    return int(number), _conversion(held)


def _exact(name: str, arity: int) -> Call:
    return Call(f"arithmetic::{name}", arity, _SLOW if name == "pow" else 1)


def _conversion(held: DType) -> Call:
    carrier = "bool" if held is DType.BOOL else "i32" if held.itemsize < 4 else cpp_type(held)
    return Call(f"convert<{carrier}>")


def _range(dtype: DType) -> tuple[int, int]:
    limits = np.iinfo(dtype.numpy)
    return limits.min, limits.max


def _kind(value: _Value) -> formulas.Kind:
    return value.dtype if isinstance(value, Expression) else value


def _is_float(kind: formulas.Kind) -> bool:
    return kind.is_float if isinstance(kind, DType) else isinstance(kind, float)
