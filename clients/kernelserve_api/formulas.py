"""An expression without its tensors, and the rules that give it a type and a shape.

A formula is flat, in postfix order, so that nothing recurses over a deep one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import checked_shape
from kernelserve_api.views import Lengths

T = TypeVar("T")

MAX_FUNCTIONS = 256
MAX_TENSORS = 8

FLOAT_FUNCTIONS = (
    "exp", "exp10", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh", "erf",
    "sqrt", "rsqrt", "sqrt_rd", "sqrt_ru", "sqrt_rz", "reciprocal", "sigmoid", "swish", "silu",
    "gelu", "gelu_tanh",
)  # fmt: skip
"""These turn an integer into a float."""
EXACT_FUNCTIONS = ("abs", "neg", "square", "relu", "sign", "round", "floor", "ceil")
"""These keep an integer an integer."""
PREDICATES = ("isnan", "isinf", "isfinite")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LOGIC = ("not", "and", "or")

ARITY = {
    **dict.fromkeys((*FLOAT_FUNCTIONS, *EXACT_FUNCTIONS, *PREDICATES, "not", "cast"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "minimum", "maximum"), 2),
    **dict.fromkeys((*COMPARISONS, "and", "or"), 2),
    **dict.fromkeys(("where", "clamp"), 3),
}

Scalar: TypeAlias = bool | int | float
Kind: TypeAlias = DType | Scalar
"""What promotion knows of an argument: its type, or a number, which is weak."""


@dataclass(frozen=True, slots=True)
class Read:
    """One of the expression's tensors."""

    position: int


@dataclass(frozen=True, slots=True)
class Number:
    value: Scalar = field(compare=False)
    # As text, 1 differs from 1.0 and 0 from -0, and NaN equals itself.
    text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", repr(self.value))


@dataclass(frozen=True, slots=True)
class Apply:
    """A function of the values before it. `dtype` is for `cast`."""

    fn: str
    dtype: DType | None = None


Formula: TypeAlias = tuple[Read | Number | Apply, ...]


def evaluate(
    formula: Formula,
    tensors: Sequence[T],
    apply: Callable[[Apply, list[T | Scalar]], T],
    field: str,
) -> T:
    """Work a formula out. An `InvalidRequest` from `apply` gets its place within `field`."""
    stack: list[T | Scalar] = []
    for at, term in enumerate(formula):
        if isinstance(term, Apply):
            first = len(stack) - ARITY[term.fn]
            try:
                stack[first:] = [apply(term, stack[first:])]
            except InvalidRequest as error:
                raise InvalidRequest(f"{field}{place(formula, at)}: {error}", field=field) from None
        else:
            stack.append(tensors[term.position] if isinstance(term, Read) else term.value)
    return stack[0]  # type: ignore[return-value]


def place(formula: Formula, at: int) -> str:
    """Where a term stands in the JSON form, as in `.args[1].args[0]`."""
    path, above = "", 0  # `above` counts the values that follow ours on the stack
    for term in formula[at + 1 :]:
        arity = ARITY[term.fn] if isinstance(term, Apply) else 0
        if arity > above:
            path, above = f".args[{arity - 1 - above}]{path}", 0
        else:
            above += 1 - arity
    return path


def promote(kinds: Sequence[Kind]) -> DType:
    """NumPy 2's common type. bfloat16 ranks as float16 does, and the two give float32."""
    types = {k.as_float if k.is_float else k for k in kinds if isinstance(k, DType)}
    weak = [type(kind)() for kind in kinds if not isinstance(kind, DType)]
    ranked = (np.dtype(np.float16) if t is DType.BFLOAT16 else t.numpy for t in types)
    common = DType.of(np.result_type(*ranked, *weak))
    if common is DType.FLOAT16 and DType.BFLOAT16 in types:
        return DType.FLOAT32 if DType.FLOAT16 in types else DType.BFLOAT16
    return common


def argument_type(fn: str, kinds: Sequence[Kind]) -> DType:
    """The type that a function's arguments take. A condition is a bool, and is not counted."""
    if fn in LOGIC:
        return DType.BOOL
    common = promote(kinds[1:] if fn == "where" else kinds)
    if fn in FLOAT_FUNCTIONS:
        return common.as_float
    if fn == "div" and not common.is_float:
        return DType.FLOAT64
    if common is DType.BOOL and fn in ("neg", "sub", "sign"):
        raise InvalidRequest(f"{fn} is not defined for bool: cast it, or use not or ne")
    if common is DType.BOOL and fn in ("square", "pow"):
        return DType.INT8
    return common


def result_type(term: Apply, kinds: Sequence[Kind]) -> DType:
    fn, common = term.fn, argument_type(term.fn, kinds)
    if fn in COMPARISONS or fn in PREDICATES:
        return DType.BOOL
    if not common.is_float and common is not DType.BOOL:
        # A bound beyond the type's range bounds nothing.
        checked = kinds[:1] if fn == "clamp" else kinds[1:] if fn == "where" else kinds
        limits = np.iinfo(common.numpy)
        for kind in checked:
            if isinstance(kind, int) and not limits.min <= kind <= limits.max:
                raise InvalidRequest(f"{fn} works in {common}, which cannot hold {brief(kind)}")
        if fn == "pow" and isinstance(kinds[1], int) and kinds[1] < 0:
            raise InvalidRequest(f"{common} has no negative powers: write {kinds[1]}.0")
    return term.dtype or common


def dtype_of(formula: Formula, dtypes: Sequence[DType], field: str) -> DType:
    return evaluate(formula, dtypes, result_type, field)


def broadcast(term: Apply, arguments: Sequence[Lengths | Scalar]) -> Lengths:
    given = [shape for shape in arguments if isinstance(shape, tuple)]
    rank = max(map(len, given), default=0)
    padded = [(1,) * (rank - len(shape)) + shape for shape in given]
    lengths = [set(axis) - {1} or {1} for axis in zip(*padded, strict=True)]
    if any(len(choices) > 1 for choices in lengths):
        listed = " and ".join(str(list(shape)) for shape in given)
        raise InvalidRequest(f"{term.fn} has the shapes {listed}, which do not broadcast")
    return checked_shape([choices.pop() for choices in lengths])


def shape_of(formula: Formula, shapes: Sequence[Lengths], field: str) -> Lengths:
    return evaluate(formula, shapes, broadcast, field)
