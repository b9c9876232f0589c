"""Statistics of each slice that take one pass over it."""

from typing import Any, ClassVar

from kernelserve_api.dtypes import DType
from kernelserve_api.requests.operations import Epsilon, SlicesRequest
from kernelserve_api.results import Comparison, Description
from kernelserve_api.tensors import Tensor


class DescribeRequest(SlicesRequest):
    """Counts, and the range, mean and standard deviation of the finite elements."""

    operation = "describe"
    result_type = Description
    example: ClassVar[dict[str, Any]] = {"x": [[1, 5, 3], [2, "NaN", 4]], "axes": [1]}

    @property
    def output_names(self) -> tuple[str, ...]:
        return Description._fields

    def output_dtype(self, name: str, x: DType) -> DType:
        return DType.INT64 if name.endswith("count") else DType.FLOAT64


class LogsumexpRequest(SlicesRequest):
    """y = log(sum(exp(x))), without overflow."""

    operation = "logsumexp"
    example: ClassVar[dict[str, Any]] = {"x": [[90, 90], [0, "-Infinity"]], "axes": [1]}


class CompareRequest(SlicesRequest):
    """How far x is from what was expected."""

    operation = "compare"
    result_type = Comparison
    example: ClassVar[dict[str, Any]] = {"x": [1, 2, 3], "expected": [1, 2, 3.5]}

    expected: Tensor
    """Shaped as x, or broadcast to it."""
    rtol: Epsilon | None = None
    """The tolerance, as a share of |expected|. By default, that of the narrower type."""
    atol: Epsilon | None = None
    """The tolerance that is added to that. By default, that of the narrower type."""

    @property
    def output_names(self) -> tuple[str, ...]:
        return Comparison._fields

    def output_dtype(self, name: str, x: DType) -> DType:
        return DType.INT64 if name in ("mismatches", "worst") else DType.FLOAT64
