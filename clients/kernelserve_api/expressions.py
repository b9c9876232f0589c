"""Expressions as callers write them: nested objects, read and written with no recursion."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from hashlib import blake2b
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import NON_FINITE, mapping, number, printable, strict, unknown_field
from kernelserve_api.formulas import (
    ARITY,
    MAX_FUNCTIONS,
    MAX_TENSORS,
    Apply,
    Number,
    Read,
    Scalar,
    evaluate,
)
from kernelserve_api.functions import Function
from kernelserve_api.operands import Computed, Operand

ReadTensor: TypeAlias = Callable[[Any], Operand]

_FIELDS = ("fn", "args", "dtype", "base", "exponent", "view")
_SHOWN_LEVELS = 32
_WRITTEN_OUT = (dict, list, tuple, range, np.generic)
_shared_apply, _shared_read = cache(Apply), cache(Read)


def is_expression(value: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(value, dict) and ("fn" in value or "args" in value)


def read_expression(value: object, read_tensor: ReadTensor) -> Operand:
    """An error's message starts with its place, such as `.args[1]`, unless that is the top."""
    builder = _Builder(read_tensor)
    pending: list[tuple[object, tuple[int, ...]]] = [(value, ())]
    while pending:
        item, path = pending.pop()
        try:
            if is_expression(item):
                function, arguments = _function(item)
                builder.count(1)
                pending.append((function, path))
                pending += reversed([(each, (*path, at)) for at, each in enumerate(arguments)])
            else:
                builder.add(item)
        except InvalidRequest as error:
            raise InvalidRequest(f"{_place(path)}: {error}" if path else str(error)) from None
    return builder.operand()


def _place(path: tuple[int, ...]) -> str:
    levels = [f".args[{at}]" for at in path]
    if len(levels) > _SHOWN_LEVELS:
        levels[4:-4] = [f" ({len(levels) - 8} more levels) "]
    return "".join(levels)


def in_field(field: str, error: InvalidRequest) -> InvalidRequest:
    """A tensor's error, as that of the field which holds the tensor."""
    message = field + ("" if error.message.startswith(".args[") else ": ") + error.message
    return InvalidRequest(message, field=field.partition("[")[0])


def _function(value: dict[str, Any]) -> tuple[Apply, Sequence[object]]:
    for name in mapping(value):
        if name not in _FIELDS:
            raise unknown_field(name, _FIELDS[:3])
    fn, arguments, dtype, base, exponent, view = map(value.get, _FIELDS)
    if not isinstance(fn, str) or fn not in ARITY:
        raise _unknown_function(fn)
    if not (view is None or (isinstance(view, list | tuple) and not view)):
        raise InvalidRequest("an expression takes no view: give one to each of its tensors")
    if not isinstance(arguments, list | tuple):
        raise InvalidRequest(f"{fn} needs args, a list, got {brief(arguments)}")
    if (fn == "cast") != (dtype is not None):
        raise InvalidRequest("cast needs a dtype" if fn == "cast" else f"{fn} takes no dtype")
    is_step = base is not None or exponent is not None  # pow, as map's steps spell it
    if is_step and fn != "pow":
        raise InvalidRequest(f"{fn} takes no base or exponent")
    if len(arguments) != (arity := ARITY[fn] - is_step):
        raise InvalidRequest(
            f"{fn} takes {arity} argument{'s' * (arity > 1)}, got {len(arguments)}"
        )
    if is_step:
        step = Function(fn=fn, base=base, exponent=exponent)
        arguments = [each for each in (step.base, *arguments, step.exponent) if each is not None]
    return _shared_apply(fn, None if dtype is None else DType.parse(dtype)), arguments


def _unknown_function(fn: object) -> InvalidRequest:
    if not isinstance(fn, str):
        return InvalidRequest(f"an expression needs fn, a function's name, got {brief(fn)}")
    if fn == "sincos":
        return InvalidRequest("sincos has two results, so it may stand only in map's steps")
    close = get_close_matches(printable(fn).lower(), ARITY, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the functions are {', '.join(ARITY)}"
    return InvalidRequest(f"unknown function {brief(fn)}: {hint}")


def as_number(value: object) -> Scalar | None:
    """The weak number that a value is. NumPy's scalars have types, so they are tensors."""
    if isinstance(value, str):
        return NON_FINITE.get(value)
    if isinstance(value, np.generic) or not isinstance(value, int | float):
        return None
    if isinstance(value, float):
        return float(value)
    number(int(value))  # refuses what is beyond float64
    return value if isinstance(value, bool) else int(value)


class _Builder:
    """Gathers a formula's terms in postfix order, and each of its tensors once."""

    def __init__(self, read_tensor: ReadTensor) -> None:
        self._read_tensor = read_tensor
        self._terms: list[Read | Number | Apply] = []
        self._tensors: list[Operand] = []
        self._reads: dict[Hashable, Read] = {}
        self._functions = 0

    def count(self, functions: int) -> None:
        self._functions += functions
        if self._functions > MAX_FUNCTIONS:
            raise InvalidRequest(
                f"the expression has more than {MAX_FUNCTIONS} functions as written: "
                "compute a part of it first"
            )

    def add(self, item: object) -> None:
        if isinstance(item, Apply):
            self._terms.append(item)
        elif (value := as_number(item)) is not None:
            self._terms.append(Number(value))
        elif isinstance(source := (tensor := self._tensor(item)).source, Computed):
            self.count(sum(isinstance(term, Apply) for term in source.formula))
            reads = [self._read(each) for each in source.tensors]
            self._terms += (reads[t.position] if isinstance(t, Read) else t for t in source.formula)
        else:
            self._terms.append(self._read(tensor))

    def operand(self) -> Operand:
        if not self._tensors:
            first = self._terms[0]
            assert isinstance(first, Number)
            is_vast = isinstance(first.value, int) and not -(2**63) <= first.value < 2**64
            scalar = np.asarray(float(first.value) if is_vast else first.value)[()]
            self._terms[0] = self._read(self._tensor(scalar))
        if len(self._terms) == 1:
            return self._tensors[0]
        computed = Computed(tuple(self._terms), tuple(self._tensors))
        return Operand(computed, from_torch=any(each.from_torch for each in self._tensors))

    def _tensor(self, value: object) -> Operand:
        tensor = self._read_tensor(value)
        if isinstance(value, _WRITTEN_OUT) and isinstance(array := tensor.source, np.ndarray):
            # JSON can repeat such a tensor only by writing it out again.
            digest = blake2b(array.ravel().view(np.uint8).data, digest_size=16).digest()
            return replace(tensor, origin=digest)
        return tensor

    def _read(self, tensor: Operand) -> Read:
        key = tensor.identity, repr(tensor.view)  # as text, a pad of 0 differs from one of -0
        if key not in self._reads:
            if len(self._tensors) == MAX_TENSORS:
                raise InvalidRequest(
                    f"the expression has more than {MAX_TENSORS} different tensors: "
                    "compute a part of it first"
                )
            self._reads[key] = _shared_read(len(self._tensors))
            self._tensors.append(tensor)
        return self._reads[key]


def expression_to_json(computed: Computed, tensors: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """`tensors` are the JSON forms of its tensors."""

    def nest(term: Apply, arguments: list[Any]) -> dict[str, Any]:
        form = {"fn": term.fn, "args": list(map(strict, arguments))}
        return form if term.dtype is None else form | {"dtype": term.dtype.value}

    return evaluate(computed.formula, tensors, nest, "")
