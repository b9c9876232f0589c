"""How values are rounded to 8 bits: the fields of `quantize`, alone or within a norm."""

from contextlib import suppress
from typing import Annotated

import ml_dtypes
from pydantic import BeforeValidator, Field, WithJsonSchema

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import Axes, Finite, Model, integer
from kernelserve_api.tensors import Tensor
from kernelserve_api.views import Lengths, resolve_axes

SCALES = ("scale", "smooth_scale")

_RANGES = {DType.INT8: (1.0, 127.0)} | {
    dtype: (float(info.smallest_subnormal), float(info.max))
    for dtype in DType
    if dtype.is_float and dtype.itemsize == 1
    for info in [ml_dtypes.finfo(dtype.numpy)]  # type: ignore[no-untyped-call]
}
"""The least and the largest positive value of each type that can be quantized to."""


def _quantized_type(value: object) -> DType:
    with suppress(InvalidRequest):
        if (dtype := DType.parse(value)) in _RANGES:
            return dtype
    raise InvalidRequest(f"must be one of {', '.join(_RANGES)}, got {brief(value)}")


QuantizedType = Annotated[
    DType, BeforeValidator(_quantized_type), WithJsonSchema({"type": "string", "enum": [*_RANGES]})
]


class Quantization(Model):
    """y = round(clamp(v / scale, -qmax, qmax)), where v is the value times `smooth_scale`."""

    out_dtype: QuantizedType
    """int8, or an 8-bit float."""
    axes: Axes = (-1,)
    """The axes that one scale spans."""
    group_size: Annotated[int, Field(ge=1), BeforeValidator(integer)] | None = None
    """Cuts the last axis into groups, each with its own scale. The last may be short."""
    scale: Tensor | None = None
    """Used in place of max|v| / qmax. It broadcasts to the shape that those would have."""
    smooth_scale: Tensor | None = None
    """A factor, shaped as the axes, or of the rank of x and broadcast against it."""
    qmax: Finite | None = None
    """The largest magnitude in y. By default, that of out_dtype."""

    @property
    def limit(self) -> float:
        """`qmax`, or its default."""
        return self.qmax or _RANGES[self.out_dtype][1]

    def scale_shape(self, x_shape: Lengths) -> Lengths:
        """The shape of the scales that are computed."""
        axes = resolve_axes(self.axes, len(x_shape))
        kept = tuple(length for axis, length in enumerate(x_shape) if axis not in axes)
        if self.group_size is None:
            return kept
        if axes != (len(x_shape) - 1,):
            message = f"group_size cuts the last axis, so axes must be -1, not {list(self.axes)}"
            raise InvalidRequest(message, field="group_size")
        return (*kept, -(-x_shape[-1] // self.group_size))

    def _check(self) -> None:
        super()._check()
        if not self.axes:
            raise InvalidRequest("axes: a scale spans at least one axis", field="axes")
        least, largest = _RANGES[self.out_dtype]
        if self.qmax is not None and not least <= self.qmax <= largest:
            raise InvalidRequest(
                f"qmax is {self.qmax:g}, but must be from {least:g} to {largest:g} "
                f"for {self.out_dtype}",
                field="qmax",
            )
