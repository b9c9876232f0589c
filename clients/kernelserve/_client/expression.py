"""Expressions in Python's and NumPy's spelling."""

# A torch tensor is also like an array, and the overload for it comes first.
# mypy: disable-error-code=overload-overlap

from collections.abc import Callable, Mapping
from typing import Any, Generic, Protocol, TypeAlias, cast, overload

import numpy as np
from numpy.typing import DTypeLike

from kernelserve._client.operations import TensorLike
from kernelserve._client.outlines import Outline, computed, known, outline_of
from kernelserve_api import dlpack
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.expressions import as_number, in_field, read_expression
from kernelserve_api.formulas import ARITY, Apply, evaluate
from kernelserve_api.operands import Computed, Handle, Operand, Ref
from kernelserve_api.pytorch import TorchT, TorchTensor
from kernelserve_api.results import TensorT
from kernelserve_api.tensors import to_operand

_FIELD = "expression"
_SHOWN_CHARACTERS = 200
_COMPUTE_IT = "compute it first, with ks.map(expression) or another operation"

# The other ufuncs that match have the same names here.
_UFUNCS = {
    "absolute": "abs", "negative": "neg", "rint": "round", "expit": "sigmoid",
    "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow",
    "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
    "equal": "eq", "not_equal": "ne",
    "logical_not": "not", "logical_and": "and", "logical_or": "or",
    "invert": "not", "bitwise_and": "and", "bitwise_or": "or",
}  # fmt: skip


FromTorch: TypeAlias = "TorchTensor[TorchT] | Operators[TorchT]"
"""What makes an operation's results torch tensors."""


class _Lazy(Protocol):
    @overload
    def __call__(self, other: "FromTorch[TorchT]", /) -> "Expression[TorchT]": ...
    @overload
    def __call__(self, other: object, /) -> "Expression": ...


class _Operator(Protocol):
    """A method's type. Its expression is of torch if either side is."""

    @overload
    def __get__(
        self, own: "Operators[TorchT]", _: object
    ) -> Callable[[Any], "Expression[TorchT]"]: ...
    @overload
    def __get__(self, own: object, _: object) -> _Lazy: ...


def _operator(fn: str, *, reflected: bool = False) -> _Operator:
    def operate(self: "Operators", other: Any) -> Any:
        if not self._operates_with(other):
            return NotImplemented
        return _apply(fn, other, self) if reflected else _apply(fn, self, other)

    return cast(_Operator, operate)


class Operators(Handle, Generic[TensorT]):
    """Python's operators, each of which makes an `Expression` and sends no request."""

    def _operates_with(self, other: object) -> bool:
        """NumPy's arrays and scalars are left to NumPy, which fetches."""
        return isinstance(other, Handle | int | float) and not isinstance(other, np.generic)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__, __rand__ = _operator("and"), _operator("and", reflected=True)
    __or__, __ror__ = _operator("or"), _operator("or", reflected=True)
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")

    def __abs__(self) -> "Expression[TensorT]":
        return _apply("abs", self)

    def __neg__(self) -> "Expression[TensorT]":
        return _apply("neg", self)

    def __pos__(self) -> "Expression[TensorT]":
        return lazy(self)

    def __invert__(self) -> "Expression[TensorT]":
        return _apply("not", self)

    def __dlpack__(self, **options: Any) -> Any:
        """For `torch.as_tensor` and its like. They get what NumPy would: values or advice."""
        return dlpack.to_dlpack(np.asarray(self), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU


class Expression(Operators[TensorT]):
    """Elementwise functions of tensors, which the operation that reads them works out.

    It holds its tensors and not their values, so they must not change or be freed until then.
    """

    def __init__(self, operand: Operand, outline: Outline) -> None:
        self._operand, self._outline = operand, outline

    def __operand__(self) -> Operand:
        return self._operand

    @property
    def shape(self) -> tuple[int, ...]:
        return known(self._outline.shape, "shape", self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return known(self._outline.dtype, "dtype", self).numpy

    def astype(self, dtype: DTypeLike) -> "Expression[TensorT]":
        """Round to a float type. To an integer type, truncate and saturate; NaN becomes 0."""
        return _apply({"fn": "cast", "dtype": dtype}, self)

    def apply(self, fn: str | Mapping[str, Any], *others: TensorLike) -> "Expression[TensorT]":
        """Any function by its name, or any step of map. `others` are its further arguments."""
        return _apply(fn, self, *others)

    def _operates_with(self, other: object) -> bool:
        return other is not None and not isinstance(other, str)

    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError(
            "an expression is neither true nor false: use &, | and ~ for and, or and not, "
            'np.where to choose, or ks.reduce(expression, "max") to learn if any element is true'
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise InvalidRequest(f"an expression holds no values: {_COMPUTE_IT}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if options and method == "__call__":
            raise TypeError(
                f"{name} of an expression takes no {', '.join(options)}: it makes a new "
                "expression, so write a = a + b for a += b, and use .astype() and np.where"
            )
        if name == "positive":
            return self
        if (fn := _UFUNCS.get(name, name)) not in ARITY:
            raise TypeError(f"expressions have no {name}: {_COMPUTE_IT}")
        return _apply(fn, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in _FUNCTIONS:
            raise TypeError(f"expressions have no {function.__name__}: {_COMPUTE_IT}")
        return _FUNCTIONS[function](*args, **kwargs)

    def __repr__(self) -> str:
        def spell(term: Apply, arguments: list[Any]) -> str:
            listed = arguments if term.dtype is None else [*arguments, term.dtype]
            return f"{term.fn}({', '.join(map(str, listed))})"

        text, source = "t0", self._operand.source
        if isinstance(source, Computed):
            names = [f"t{position}" for position in range(len(source.tensors))]
            text = evaluate(source.formula, names, spell, _FIELD)
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[:_SHOWN_CHARACTERS]}..."
        return f"Expression({self._outline.dtype}, shape={self._outline.shape}, {text})"


@overload
def lazy(x: Operators[TensorT]) -> Expression[TensorT]: ...
@overload
def lazy(x: TorchTensor[TorchT]) -> Expression[TorchT]: ...
@overload
def lazy(x: TensorLike) -> Expression: ...
def lazy(x: Any) -> Expression[Any]:
    """Any tensor as an expression, so that NumPy's functions and arrays do not compute with it."""
    if isinstance(x, Expression):
        return x
    operand = _read(x)
    return Expression(operand, outline_of(operand, _FIELD))


def _read(value: object) -> Operand:
    try:
        return read_expression(value, to_operand)
    except InvalidRequest as error:
        raise in_field(_FIELD, error) from None


def _apply(fn: str | Mapping[str, Any], *arguments: Any) -> Expression[Any]:
    fields = dict(fn) if isinstance(fn, Mapping) else {"fn": fn}
    given = [each if as_number(each) is not None else lazy(each) for each in arguments]
    # The arguments have their outlines, so only this last function is worked out, on stand-ins.
    stand_ins = [Ref(str(at)) if isinstance(g, Expression) else g for at, g in enumerate(given)]
    last = _read(fields | {"args": stand_ins}).source
    assert isinstance(last, Computed)
    outlines = [each._outline for each in given if isinstance(each, Expression)]
    return Expression(_read(fields | {"args": given}), computed(last.formula, outlines, _FIELD))


def _where(condition: Any, *choices: Any) -> Expression:
    return _apply("where", condition, *choices)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    a, low, high = lazy(a), min if a_min is None else a_min, max if a_max is None else a_max
    if (dtype := a._outline.dtype) and dtype.numpy.kind in "iu":
        # As in NumPy, an integer bound may lie beyond the type's range.
        limits = np.iinfo(dtype.numpy)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if low is None:
        return a if high is None else _apply("minimum", a, high)
    return _apply("maximum", a, low) if high is None else _apply("clamp", a, low, high)


def _round(a: Expression, decimals: int = 0) -> Expression:
    if decimals:
        raise TypeError("an expression rounds only to integers: scale it, round, and scale back")
    return _apply("round", a)


_FUNCTIONS: dict[object, Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.astype: Expression.astype,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
}
