"""Views: lists of index transforms, and what each does to a shape."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod
from typing import Annotated, Any, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, PlainValidator, SerializeAsAny, WithJsonSchema

from kernelserve_api.dtypes import DType
from kernelserve_api.elements import array_from_elements
from kernelserve_api.errors import InvalidRequest, LimitExceeded, brief
from kernelserve_api.fields import (
    MAX_ELEMENTS,
    MAX_RANK,
    NON_FINITE,
    Integer,
    Integers,
    Model,
    at_most,
    integer,
    integers,
    list_schema,
    mapping,
    number,
    per_axis,
    sequence,
)

MAX_VIEW_LENGTH = 64

Lengths = tuple[int, ...]


def resolve_axis(axis: int, rank: int, field: str) -> int:
    """An axis counted from the start."""
    if not -rank <= axis < rank:
        message = f"{field}: axis {brief(axis)} is out of range for rank {rank}"
        raise InvalidRequest(message, field=field)
    return axis % rank


def resolve_axes(axes: Sequence[int] | None, rank: int, field: str = "axes") -> Lengths:
    """Distinct axes counted from the start, in the order given. None stands for all."""
    if axes is None:
        return tuple(range(rank))
    resolved = tuple(resolve_axis(axis, rank, field) for axis in axes)
    if len(set(resolved)) < len(resolved):
        repeated = next(axis for axis in resolved if resolved.count(axis) > 1)
        raise InvalidRequest(f"{field}: axis {repeated} is repeated in {list(axes)}", field=field)
    return resolved


def _fill_in(wanted: Lengths, size: int, name: str) -> Lengths:
    """`wanted` with its one -1, if any, replaced so that it holds `size` elements."""
    if wanted.count(-1) > 1 or any(length < -1 for length in wanted):
        raise InvalidRequest(f"{name}: {brief(list(wanted))} may have one -1 and no other negative")
    known = prod(length for length in wanted if length != -1)
    lengths = tuple(size // known if length == -1 and known else length for length in wanted)
    if -1 in lengths or prod(lengths) != size:
        raise InvalidRequest(f"{name}: {size} elements do not fit the shape {brief(list(wanted))}")
    return lengths


class Transform(Model):
    """One step of a view. Its only field is named after it."""

    @abstractmethod
    def shape_after(self, shape: Lengths) -> Lengths:
        """The shape that this makes of `shape`, or `InvalidRequest` if it does not apply."""


class Range(Model):
    """A Python slice."""

    start: Integer | None = None
    stop: Integer | None = None
    step: Integer = 1

    def _check(self) -> None:
        if self.step == 0:
            raise InvalidRequest("step cannot be 0", field="step")


def _selector(value: object) -> Range | int | None:
    if value is None:
        return None
    return Range.parse(value) if isinstance(value, Range | Mapping) else integer(value)


class Slice(Transform):
    """Indexes the leading axes by Python's rules. An integer drops its axis; null keeps it all."""

    slice: Annotated[
        tuple[Annotated[Range | int | None, BeforeValidator(_selector)], ...],
        Field(max_length=MAX_RANK, fail_fast=True),
        BeforeValidator(per_axis),
    ]

    def select(self, shape: Lengths) -> tuple[range | int, ...]:
        """For every axis of `shape`, the indices taken from it, all of them in bounds."""
        if len(self.slice) > len(shape):
            raise InvalidRequest(f"slice: {len(self.slice)} indices are too many for {list(shape)}")
        selected: list[range | int] = [range(length) for length in shape]
        for axis, (selector, length) in enumerate(zip(self.slice, shape, strict=False)):
            if isinstance(selector, Range):
                taken = range(length)[selector.start : selector.stop : selector.step]
                # A step or a start that is never used may be far beyond 64 bits.
                first = taken.start if taken else 0
                selected[axis] = taken if len(taken) > 1 else range(first, first + len(taken))
            elif selector is not None:
                if not -length <= selector < length:
                    raise InvalidRequest(
                        f"slice: index {brief(selector)} is out of range "
                        f"for axis {axis} of length {length}"
                    )
                selected[axis] = selector % length
        return tuple(selected)

    def shape_after(self, shape: Lengths) -> Lengths:
        return tuple(len(taken) for taken in self.select(shape) if isinstance(taken, range))


class Permute(Transform):
    """Reorders the axes."""

    permute: Integers

    def order(self, rank: int) -> Lengths:
        if len(self.permute) != rank:
            raise InvalidRequest(f"permute: {brief(list(self.permute))} must name all {rank} axes")
        return resolve_axes(self.permute, rank, "permute")

    def shape_after(self, shape: Lengths) -> Lengths:
        return tuple(shape[axis] for axis in self.order(len(shape)))


class Merge(Transform):
    """Joins adjacent axes into one."""

    merge: Integers

    def shape_after(self, shape: Lengths) -> Lengths:
        axes = resolve_axes(self.merge, len(shape), "merge")
        if not axes or axes != tuple(range(axes[0], axes[-1] + 1)):
            raise InvalidRequest(f"merge: {list(self.merge)} must be adjacent axes, ascending")
        start, stop = axes[0], axes[-1] + 1
        return (*shape[:start], prod(shape[start:stop]), *shape[stop:])


class Split(Model):
    axis: Integer
    shape: Integers


class Unmerge(Transform):
    """Splits one axis into several. One length may be -1."""

    unmerge: Split

    def shape_after(self, shape: Lengths) -> Lengths:
        axis = resolve_axis(self.unmerge.axis, len(shape), "unmerge")
        parts = _fill_in(self.unmerge.shape, shape[axis], "unmerge")
        return (*shape[:axis], *parts, *shape[axis + 1 :])


class Reshape(Transform):
    """Gives the elements, in row-major order, a new shape. One length may be -1."""

    reshape: Integers

    def shape_after(self, shape: Lengths) -> Lengths:
        return _fill_in(self.reshape, prod(shape), "reshape")


def _widths(value: object) -> tuple[Lengths, ...]:
    pairs = tuple(map(integers, per_axis(value)))
    if any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise InvalidRequest(f"expected [before, after] pairs, none negative, got {brief(value)}")
    return pairs


def _pad_value(value: object) -> int | float:
    # An integer stays one, since float64 does not hold every int64.
    return int(value) if isinstance(value, int | np.integer | np.bool_) else number(value)


_WIDTH_PAIR = {**list_schema({"type": "integer", "minimum": 0}, 2), "minItems": 2}


class Padding(Model):
    widths: Annotated[
        tuple[tuple[int, int], ...],
        BeforeValidator(_widths),
        WithJsonSchema(list_schema(_WIDTH_PAIR)),
    ]
    value: Annotated[
        int | float,
        BeforeValidator(_pad_value),
        WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": [*NON_FINITE, True, False]}]}),
    ] = 0


class Pad(Transform):
    """Surrounds every axis with a constant."""

    pad: Padding

    def fill(self, dtype: DType) -> NDArray[Any]:
        """The constant as an array of rank 0, or `InvalidRequest` if `dtype` cannot hold it."""
        try:
            return array_from_elements(self.pad.value, dtype)
        except InvalidRequest as error:
            raise InvalidRequest(f"pad: the value {error}") from None

    def shape_after(self, shape: Lengths) -> Lengths:
        widths = self.pad.widths
        if len(widths) != len(shape):
            raise InvalidRequest(f"pad: {list(shape)} needs {len(shape)} pairs, got {len(widths)}")
        return tuple(length + sum(pair) for length, pair in zip(shape, widths, strict=True))


class Broadcast(Transform):
    """Repeats axes of length 1, and adds leading axes, by NumPy's rules."""

    broadcast: Integers

    def shape_after(self, shape: Lengths) -> Lengths:
        wanted = self.broadcast
        pairs = zip(reversed(shape), reversed(wanted), strict=False)
        if (
            len(wanted) < len(shape)
            or any(length < 0 for length in wanted)
            or any(length not in (1, target) for length, target in pairs)
        ):
            raise InvalidRequest(f"broadcast: cannot take {list(shape)} to {brief(list(wanted))}")
        return wanted


_AnyTransform = Slice | Permute | Merge | Unmerge | Reshape | Pad | Broadcast
_TRANSFORMS: dict[str, type[Transform]] = {
    kind.__name__.lower(): kind for kind in get_args(_AnyTransform)
}


def _transform(value: object) -> Transform:
    if isinstance(value, Transform):
        return value
    fields = mapping(value)
    if len(fields) != 1 or (name := next(iter(fields))) not in _TRANSFORMS:
        raise InvalidRequest(
            f"a transform has exactly one of {', '.join(_TRANSFORMS)}, got {brief(list(fields))}"
        )
    return _TRANSFORMS[name](**fields)


def _transforms(value: object) -> Collection[Any]:
    return at_most(MAX_VIEW_LENGTH, sequence(value), "transforms", "view")


View = Annotated[
    tuple[
        Annotated[
            Transform,
            PlainValidator(_transform, json_schema_input_type=_AnyTransform),
            SerializeAsAny(),
        ],
        ...,
    ],
    Field(max_length=MAX_VIEW_LENGTH, fail_fast=True),
    BeforeValidator(_transforms),
]


class _Viewed(Model):
    view: View = ()


def parse_view(value: object) -> tuple[Transform, ...]:
    """A view from its decoded JSON."""
    return _Viewed(view=value).view


def view_to_json(view: Iterable[Transform]) -> list[dict[str, Any]]:
    return [each.__pydantic_serializer__.to_python(each, exclude_unset=True) for each in view]


def view_shape(shape: Lengths, view: Iterable[Transform], field: str = "view") -> Lengths:
    """The shape that a view gives. Once this passes, every transform in it applies."""
    for position, transform in enumerate(view):
        where = f"view[{position}]" if field == "view" else f"{field}: view[{position}]"
        try:
            shape = transform.shape_after(shape)
        except InvalidRequest as error:
            raise InvalidRequest(f"{where}: {error}", field=field) from None
        if len(shape) > MAX_RANK:
            message = f"{where} gives rank {len(shape)}, but the highest is {MAX_RANK}"
            raise InvalidRequest(message, field=field)
        if prod(filter(None, shape)) > MAX_ELEMENTS:
            message = f"{where} gives {brief(list(shape))}, over the limit of 64-bit sizes"
            raise LimitExceeded(message, field=field)
    return shape
