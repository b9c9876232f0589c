"""The types and shapes of tensors that are not computed yet."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.formulas import Formula, dtype_of, shape_of
from kernelserve_api.operands import Computed, Operand, Ref, Resident
from kernelserve_api.requests import OperationRequest
from kernelserve_api.requests.prepared import TensorOutline
from kernelserve_api.requests.training import WEIGHT_GRADIENTS
from kernelserve_api.views import view_shape

T = TypeVar("T")


class Outline(NamedTuple):
    """None where only the service knows, as for a bare id."""

    dtype: DType | None = None
    shape: tuple[int, ...] | None = None


def stated(shape: int | Sequence[int], dtype: DTypeLike) -> TensorOutline:
    """From arguments such as NumPy's."""
    return TensorOutline(shape=[shape] if isinstance(shape, Integral) else shape, dtype=dtype)


def known(fact: T | None, what: str, of: object) -> T:
    if fact is None:
        raise InvalidRequest(f"{of!r} comes from a tensor whose {what} was not given")
    return fact


def outline_of(operand: Operand, field: str) -> Outline:
    source = operand.source
    if isinstance(source, Computed):
        return computed(source.formula, [outline_of(each, field) for each in source.tensors], field)
    if isinstance(source, np.ndarray):
        dtype, shape = Outline(DType.of(source.dtype), source.shape)
    elif isinstance(source, Resident):
        dtype, shape = source.dtype, source.shape
    else:
        dtype, shape = source.outline() if isinstance(source, Local) else Outline()
    return Outline(dtype, None if shape is None else view_shape(shape, operand.view, field))


def computed(formula: Formula, tensors: Sequence[Outline], field: str) -> Outline:
    dtypes = [each.dtype for each in tensors if each.dtype is not None]
    shapes = [each.shape for each in tensors if each.shape is not None]
    return Outline(
        dtype_of(formula, dtypes, field) if len(dtypes) == len(tensors) else None,
        shape_of(formula, shapes, field) if len(shapes) == len(tensors) else None,
    )


@dataclass(slots=True, eq=False)
class Step:
    """A batch's step. Few need their outlines, so those are found late."""

    request: OperationRequest
    _x: Outline | None = None

    def x(self) -> Outline:
        pending = [self]  # A long chain of steps would overflow a recursion.
        while self._x is None:
            x = pending[-1].request.x
            sources = (each.source for each in x.tensors)
            earlier = [s.step for s in sources if isinstance(s, Output) and s.step._x is None]
            if earlier:
                pending.append(earlier[0])
            else:
                pending.pop()._x = outline_of(x, "x")
        return self._x


@dataclass(frozen=True, slots=True, eq=False)
class Local(Ref):
    """A tensor of one batch. It equals only itself, since other batches have the same names."""

    def __eq__(self, other: Any) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def outline(self) -> Outline:
        raise NotImplementedError


@dataclass(frozen=True, slots=True, eq=False)
class Input(Local):
    """What each call of a prepared batch fills in."""

    wanted: TensorOutline

    def outline(self) -> Outline:
        return Outline(self.wanted.dtype, self.wanted.shape)


@dataclass(frozen=True, slots=True, eq=False)
class Output(Local):
    step: Step = field(repr=False)

    def outline(self) -> Outline:
        request, name, x = self.step.request, self.name.partition(".")[2], self.step.x()
        if name == "scale" and (given := request.operands().get(name)):  # It is returned as it is.
            return outline_of(given, name)
        dtype = None if x.dtype is None else request.output_dtype(name, x.dtype)
        if name in WEIGHT_GRADIENTS and (gamma := request.operands().get("gamma")):
            return Outline(dtype, outline_of(gamma, "gamma").shape)
        return Outline(dtype, None if x.shape is None else request.output_shape(name, x.shape))
