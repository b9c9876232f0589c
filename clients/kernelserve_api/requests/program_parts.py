"""The parts of a program: a caller's own kernels, and the tensors that they work on."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Annotated, Any, Literal, TypeAlias, TypeGuard, TypeVar

import ml_dtypes
import numpy as np
from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import (
    NON_FINITE,
    DTypeField,
    Finite,
    Model,
    Shape,
    finite,
    integer,
    mapping,
    number,
    sequence,
    strict,
    unwrapped,
)
from kernelserve_api.requests.base import names
from kernelserve_api.tensors import Tensor

T = TypeVar("T")

MAX_ENTRIES = 128
"""Of each of a program's lists: its defines, tensors and launches, and a launch's arguments."""

Value: TypeAlias = int | float | str
"""A define's."""

_LONGEST_TEXT = 256
_IDENTIFIER = r"[A-Za-z_]\w*"
_KERNEL_NAME = re.compile(rf"(::)?{_IDENTIFIER}(::{_IDENTIFIER})* *(<[\w:<>, +*-]*>)?", re.ASCII)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def listed(read: Callable[[Any], T]) -> Callable[[object], tuple[T, ...]]:
    """A reader of a short list. An error says which entry is bad."""
    return lambda value: tuple(_each(read, dict(enumerate(_few(sequence(value))))).values())


def named(read: Callable[[Any], T]) -> Callable[[object], dict[str, T]]:
    return lambda value: _each(read, _few(mapping(value)))


def _few(entries: Any) -> Any:
    if len(entries) > MAX_ENTRIES:
        raise InvalidRequest(f"it has {len(entries)} entries, and the most is {MAX_ENTRIES}")
    return entries


def _each(read: Callable[[Any], T], entries: Mapping[Any, Any]) -> dict[Any, T]:
    results = {}
    for key, entry in entries.items():
        try:
            results[key] = read(entry)
        except InvalidRequest as error:
            raise InvalidRequest(f"in {brief(key)}: {error}") from None
    return results


def _is_short_text(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and len(value) <= _LONGEST_TEXT


def _identifier(value: object, wanted: str = "a C++ identifier") -> str:
    if _is_short_text(value) and re.fullmatch(_IDENTIFIER, value, re.ASCII):
        return value
    raise InvalidRequest(f"expected {wanted}, got {brief(value)}")


def _scalar(value: object) -> int | float:
    """An integer stays exact."""
    value = unwrapped(value)
    return int(value) if isinstance(value, int | np.integer | np.bool_) else number(value)


def define(value: object) -> Value:
    if isinstance(value, str):
        return _identifier(value, "a number, such as 1e-5, or a C++ identifier")
    finite(scalar := _scalar(value))
    return scalar


def by_identifier(read: Callable[[Any], T]) -> Callable[[object], dict[str, T]]:
    return lambda value: {_identifier(name): each for name, each in named(read)(value).items()}


def kernel_name(value: object) -> str:
    if _is_short_text(value) and _KERNEL_NAME.fullmatch(value):
        return value
    raise InvalidRequest(f"expected a kernel's name, such as f or f<float>, got {brief(value)}")


def _source(value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"expected the source's text, got {brief(value)}")
    if found := re.search("[\0\ud800-\udfff]", value):
        line = value.count("\n", 0, found.start()) + 1
        raise InvalidRequest(f"line {line} has {found[0]!a}: save the source as UTF-8")
    return value.removeprefix("\ufeff")


def calculate(size: int | str, defines: Mapping[str, Value]) -> int:
    """A size's value. Raises `InvalidRequest` unless it is integer arithmetic over the defines."""

    def value_of(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name) if isinstance(defined := defines.get(name), int):
                return defined
            case ast.Name(name):
                raise InvalidRequest(f"in {brief(size)}, {name} is not defined as an integer")
            case ast.UnaryOp(ast.USub(), operand):
                return -value_of(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value_of(left), value_of(right))
            case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as arguments, []):
                return (min if name == "min" else max)(map(value_of, arguments))
        raise SyntaxError

    try:
        return value_of(ast.parse(str(size).strip(), mode="eval").body)
    except InvalidRequest:
        raise
    except ZeroDivisionError:
        raise InvalidRequest(f"{brief(size)} divides by zero") from None
    except (SyntaxError, ValueError):
        problem = "is not integer arithmetic, which has + - * // %, min, max and parentheses"
        raise InvalidRequest(f"{brief(size)} {problem}") from None


def _size(value: object) -> int | str:
    return value if _is_short_text(value) else integer(value)


def _extent(value: object) -> tuple[int | str, ...]:
    sizes = value if isinstance(value, list | tuple) else [value]
    if not 1 <= len(sizes) <= 3:
        raise InvalidRequest(f"expected one to three sizes, got {len(sizes)}")
    return tuple(map(_size, sizes))


def _argument(value: object) -> Value:
    if isinstance(value, str):
        return NON_FINITE.get(value, value)
    if isinstance(unwrapped(value), Real | np.generic):
        return _scalar(value)
    raise InvalidRequest(f"expected a tensor's name or a number, got {brief(value)}")


_SIZE: dict[str, Any] = {"type": ["integer", "string"]}
Extent = Annotated[
    tuple[int | str, ...],
    BeforeValidator(_extent),
    WithJsonSchema({"anyOf": [_SIZE, {"type": "array", "items": _SIZE, "maxItems": 3}]}),
]
Source = Annotated[str, BeforeValidator(_source)]
Defines = Annotated[dict[str, Value], BeforeValidator(by_identifier(define))]


class Launch(Model):
    """One kernel's launch. A size is an integer, or arithmetic over the defines."""

    kernel: Annotated[str, BeforeValidator(kernel_name)]
    """A `__global__` function's name, or a template's instance such as `f<float>`."""
    grid: Extent
    block: Extent
    args: Annotated[
        tuple[Annotated[Value, PlainSerializer(strict)], ...], BeforeValidator(listed(_argument))
    ] = ()
    """A string names a tensor, or else a define. A number is converted to its parameter's type."""
    shared_bytes: Annotated[int | str, BeforeValidator(_size)] = 0
    """Of dynamic shared memory."""

    def __init__(
        self,
        /,
        kernel: Any = None,
        grid: Any = None,
        block: Any = None,
        args: Any = (),
        **more: Any,
    ) -> None:
        super().__init__(kernel=kernel, grid=grid, block=block, args=args, **more)

    @property
    def tensors(self) -> list[str]:
        return [argument for argument in self.args if isinstance(argument, str)]


Launches = Annotated[tuple[Launch, ...], Field(min_length=1), BeforeValidator(listed(Launch.parse))]


def _range_of(dtype: DType) -> tuple[float, float]:
    """What `low` and `high` may be."""
    if dtype is DType.BOOL:
        return 0, 2
    if not dtype.is_float:
        return np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max + 1
    largest = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
    if dtype.itemsize >= 4 or dtype is DType.BFLOAT16:
        largest /= 2  # so that their difference fits too
    return -largest, largest


class Random(Model):
    """An input that the node draws, anew for each trial."""

    random: Literal["normal", "uniform"] = "normal"
    """In Python, it defaults to uniform for integers, and where `low` or `high` is given."""
    shape: Shape
    dtype: DTypeField = DType.FLOAT32
    low: Finite | None = None
    """By default 0."""
    high: Finite | None = None
    """It is never reached, except by rounding. By default 1, or 100 for integers."""

    def __init__(
        self, /, shape: Any = None, dtype: Any = None, random: str | None = None, **fields: Any
    ) -> None:
        is_bounded = fields.get("low") is not None or fields.get("high") is not None
        is_normal = not is_bounded and (dtype is None or DType.parse(dtype).is_float)
        random = ("normal" if is_normal else "uniform") if random is None else random
        super().__init__(random=random, shape=shape, dtype=dtype, **fields)

    @property
    def bounds(self) -> tuple[float, float]:
        usual = 1 if self.dtype.is_float else 2 if self.dtype is DType.BOOL else 100
        return self.low or 0.0, float(usual if self.high is None else self.high)

    def _check(self) -> None:
        low, high = self.bounds
        if self.random == "normal" and (self.low, self.high) != (None, None):
            raise InvalidRequest("low and high are for a uniform tensor, and this one is normal")
        if not 0 < high - low < math.inf:
            raise InvalidRequest(f"low is {low:g} and high is {high:g}, which leaves no range")
        least, most = _range_of(self.dtype)
        if (self.high is not None and high > most) or low < least:
            raise InvalidRequest(f"{self.dtype} does not reach from {low:g} to {high:g}")


class Out(Model):
    """An output, or scratch memory. With no shape, it has the shape and type of `fill`."""

    shape: Shape | None = None
    dtype: DTypeField | None = None
    """By default float32."""
    fill: Tensor | None = None
    """What it holds at the start, if the kernel reads it: a number, or a tensor to broadcast."""

    def __init__(
        self, /, shape: Any = None, dtype: Any = None, fill: Any = None, **more: Any
    ) -> None:
        if shape is None and fill is None:
            raise InvalidRequest("an output needs a shape", field="shape")
        if dtype is None and shape is not None:
            dtype = DType.FLOAT32
        if isinstance(fill, int | float | str):
            fill = {"data": fill, "dtype": dtype}
        super().__init__(shape=shape, dtype=dtype, fill=fill, **more)


class Reference(Model):
    """A plain kernel whose outputs are right. It has the program's tensors."""

    source: Source
    launches: Launches
    defines: Defines = Field(default_factory=dict)
    """Added to the program's."""
    outputs: Annotated[tuple[str, ...], BeforeValidator(names)] | None = None
    """The outputs to check. By default, all that its launches name."""
