"""Rounding to 8 bits, with a scale for each slice."""

from typing import Any, ClassVar

from kernelserve_api.requests.operations import OperationRequest


class QuantizeRequest(OperationRequest):
    """y = round(clamp(x * smooth_scale / scale, -qmax, qmax))."""

    operation = "quantize"
    example: ClassVar[dict[str, Any]] = {"x": [[1, -2, 4]], "out_dtype": "int8"}
