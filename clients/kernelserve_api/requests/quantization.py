"""Rounding to 8 bits, with a scale for each slice."""

from typing import Any, ClassVar

from kernelserve_api.dtypes import DType
from kernelserve_api.quantization import Quantization
from kernelserve_api.requests.operations import NormInstance, OperationRequest
from kernelserve_api.views import Lengths


class QuantizeRequest(Quantization, OperationRequest):
    """y = round(clamp(v / scale, -qmax, qmax)), with v = x * smooth_scale, scale = max|v|/qmax."""

    operation = "quantize"
    example: ClassVar[dict[str, Any]] = {"x": [[1, -2, 4]], "out_dtype": "int8"}

    instance: NormInstance | None = None  # type: ignore[assignment]
    """Pins a kernel instance, by name or by its parameters."""

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("y", "scale")

    def output_shape(self, name: str, x_shape: Lengths) -> Lengths:
        return self.scale_shape(x_shape) if name == "scale" else x_shape

    def output_dtype(self, name: str, x: DType) -> DType:
        return DType.FLOAT32 if name == "scale" else self.out_dtype
