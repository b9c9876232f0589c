"""How each slice's values are spread."""

from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field, WithJsonSchema

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import NanPropagation
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import (
    checked_shape,
    finite,
    integer,
    list_schema,
    number,
    sequence,
    unwrapped,
)
from kernelserve_api.requests.operations import SlicesRequest
from kernelserve_api.views import Lengths

MAX_BINS = 65_536
MAX_QUANTILES = 32


def _range(value: object) -> tuple[float, float]:
    if len(ends := sequence(value)) != 2:
        raise InvalidRequest(
            f"expected two numbers, the lowest and the highest, got {brief(value)}"
        )
    low, high = (finite(end) + 0.0 for end in ends)
    if low > high:
        raise InvalidRequest(f"the lowest value comes first, but {low} is above {high}")
    return low, high


def _share(value: object) -> float:
    if not 0 <= (share := number(value)) <= 1:
        raise InvalidRequest(f"must be from 0 to 1, got {share}")
    return share + 0.0


def _shares(value: object) -> float | tuple[float, ...]:
    value = unwrapped(value)
    if not isinstance(value, list | tuple | range | np.ndarray):
        return _share(value)
    if len(value) > MAX_QUANTILES:
        raise InvalidRequest(f"{len(value)} quantiles are too many: the most is {MAX_QUANTILES}")
    return tuple(map(_share, value))


def _extended(shape: Lengths, field: str) -> Lengths:
    """A result with an axis of its own may be beyond the limits that x is within."""
    try:
        return checked_shape(shape)
    except InvalidRequest as error:
        raise InvalidRequest(f"{field} adds an axis to the result: {error}", field=field) from None


_SHARE = {"type": "number", "minimum": 0, "maximum": 1}
Range = Annotated[
    tuple[float, float],
    BeforeValidator(_range),
    WithJsonSchema({**list_schema({"type": "number"}, 2), "minItems": 2}),
]
Shares = Annotated[
    float | tuple[float, ...],
    BeforeValidator(_shares),
    WithJsonSchema({"anyOf": [_SHARE, list_schema(_SHARE, MAX_QUANTILES)]}),
]
QuantileMethod = Literal["linear", "lower", "higher"]


class HistogramRequest(SlicesRequest):
    """How many elements fall in each of some bins of equal width."""

    operation = "histogram"
    example: ClassVar[dict[str, Any]] = {"x": [1, 2, 2, 4], "bins": 3}

    bins: Annotated[int, Field(ge=1, le=MAX_BINS), BeforeValidator(integer)]
    """How many bins there are."""
    range: Range | None = None
    """The first and the last edge. By default, the extremes of all the finite elements."""

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("counts", "edges")

    def output_shape(self, name: str, x_shape: Lengths) -> Lengths:
        if name == "edges":
            return (self.bins + 1,)
        return _extended((*super().output_shape(name, x_shape), self.bins), "bins")

    def output_dtype(self, name: str, x: DType) -> DType:
        return DType.FLOAT64 if name == "edges" else DType.INT64


class QuantileRequest(SlicesRequest):
    """The value that a share of the elements lie below."""

    operation = "quantile"
    example: ClassVar[dict[str, Any]] = {"x": [1, 2, 2, 4], "q": 0.5}

    q: Shares
    """A share from 0 to 1, or a list of them, which becomes the result's first axis."""
    method: QuantileMethod = "linear"
    """What to give between two elements: linear, lower or higher."""
    nan_propagation: NanPropagation = NanPropagation.PROPAGATE_NAN

    def output_shape(self, name: str, x_shape: Lengths) -> Lengths:
        return _extended((*np.shape(self.q), *super().output_shape(name, x_shape)), "q")
