"""Expressions as kernels take them: tensors, and a formula for one element of each."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.views import View

COSTLY = 8
"""From this effort, a function takes many instructions."""

LONG_FORMULA = 16
"""With more functions than this, a GPU thread takes few elements, since each has its own copy."""

_MOST_INLINED = 4  # costly functions


class Noise(NamedTuple):
    """Repeatable values, spread evenly over `[low, high)`."""

    seed: int
    low: float
    high: float
    dtype: DType = DType.FLOAT32


Source: TypeAlias = View | Noise


@dataclass(frozen=True, slots=True)
class Call:
    """A C++ function of the values before it. Its name is never a caller's text."""

    function: str
    arity: int = 1
    effort: int = 0
    """Its time, where reading an element counts 1."""


@dataclass(frozen=True, slots=True)
class Argument:
    position: int


Terms: TypeAlias = tuple[Source | Call | int | float, ...]
"""In postfix order."""


@dataclass(frozen=True, slots=True)
class Expression:
    terms: Terms
    shape: tuple[int, ...]
    dtype: DType
    """The type that it has for a caller."""
    held: DType
    """The type that its values are computed in, which for floats may be wider."""

    def without_repeats(self) -> Self:
        """The expression with each axis that all its tensors broadcast cut to length 1."""
        terms = tuple(t.without_repeats() if isinstance(t, View) else t for t in self.terms)
        shape = np.broadcast_shapes(*(term.shape for term in terms if isinstance(term, View)))
        return replace(self, terms=terms, shape=shape)


class Struct(NamedTuple):
    """A C++ type that a kernel's parameters define."""

    body: str


@dataclass(frozen=True)
class Formula:
    """A function of elements, which is a field of a kernel's `Args`. By default, the identity."""

    terms: tuple[Argument | Call | int | float, ...] = (Argument(0),)
    held: DType | None = None
    """The type of its first result, if that is not simply its argument's."""

    @classmethod
    def of(cls, *results: Expression) -> tuple[Self, tuple[Source, ...]]:
        """The formula and its arguments, in the first result's shape. Broadcast ones come last."""
        terms = [term for result in results for term in result.terms]
        shape = results[0].shape
        sources = {
            term: term.broadcast(shape) if isinstance(term, View) else term
            for term in terms
            if isinstance(term, Source)
        }
        ordered = sorted(sources, key=lambda source: is_broadcast(sources[source]))
        numbered = (Argument(ordered.index(t)) if isinstance(t, Source) else t for t in terms)
        return cls(tuple(numbered), results[0].held), tuple(sources[each] for each in ordered)

    @cached_property
    def _efforts(self) -> list[int]:
        return [term.effort for term in self.terms if isinstance(term, Call) and term.effort]

    @property
    def length(self) -> int:
        """How many functions it applies. Conversions that lose nothing are not counted."""
        return len(self._efforts)

    @property
    def effort(self) -> int:
        """For each element, where reading or writing one counts 1."""
        return 1 + sum(self._efforts)

    @property
    def fields(self) -> dict[str, Any]:
        """Its numbers, as a kernel argument. A C++ struct cannot be empty, so there is a spare."""
        numbers = [term for term in self.terms if isinstance(term, int | float)]
        return {f"c{at}": number for at, number in enumerate([*numbers, 0])}

    @cached_property
    def cpp_type(self) -> Struct:
        """It has a line for each call. Several results come as a `Tuple`."""
        constants, stack, lines = iter(self.fields), list[str](), list[str]()
        for term in self.terms:
            if isinstance(term, Call):
                arguments, name = ", ".join(stack[-term.arity :]), f"v{len(lines)}"
                lines.append(f"const auto {name} = {term.function}({arguments});")
                stack[-term.arity :] = [name]
            else:
                stack.append(f"x{term.position}" if isinstance(term, Argument) else next(constants))
        types = ", ".join(f"decltype(+{name})" for name in stack)
        result = f"Tuple<{types}>{{{', '.join(stack)}}}" if stack[1:] else stack[0]
        positions = sorted({term.position for term in self.terms if isinstance(term, Argument)})
        is_outlined = sum(effort >= COSTLY for effort in self._efforts) > _MOST_INLINED
        members = [
            f"static constexpr int length = {self.length};",
            f"static constexpr bool OUTLINED = {str(is_outlined).lower()};",
            *(f"{'f64' if isinstance(c, float) else 'i64'} {n};" for n, c in self.fields.items()),
            f"template <{', '.join(f'class X{at}' for at in positions)}>",
            f"KS_FLAT auto operator()({', '.join(f'X{at} x{at}' for at in positions)}) const {{",
            *(f"  {line}" for line in (*lines, f"return {result};")),
            "}",
        ]
        return Struct("".join(f"  {member}\n" for member in members))


def is_broadcast(source: Source) -> bool:
    """Whether it reads some elements more than once."""
    return isinstance(source, View) and source.without_repeats().shape != source.shape
