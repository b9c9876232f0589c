"""How each slice's values are spread."""

from typing import Any, ClassVar

from kernelserve_api.fields import Integer
from kernelserve_api.requests.operations import SlicesRequest


class HistogramRequest(SlicesRequest):
    """How many elements fall in each of some bins of equal width."""

    operation = "histogram"
    example: ClassVar[dict[str, Any]] = {"x": [1, 2, 2, 4], "bins": 3}

    bins: Integer


class QuantileRequest(SlicesRequest):
    """The value that a share of the elements lie below."""

    operation = "quantile"
    example: ClassVar[dict[str, Any]] = {"x": [1, 2, 2, 4], "q": 0.5}

    q: float
