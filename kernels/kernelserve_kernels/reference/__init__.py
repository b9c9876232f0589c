"""What each operation should give, and how far from it a result may be.

This is NumPy in higher precision, written apart from the operations and kernels that it judges.
Only the test harness and the profiler use it; no reply is ever computed here.
"""

from typing import Any

import numpy as np

from kernelserve_kernels.reference import (  # noqa: F401
    distributions,
    functions,
    normalizations,
    quantize,
    reductions,
    statistics,
)
from kernelserve_kernels.reference.comparison import Comparison, compare
from kernelserve_kernels.reference.estimates import Expected
from kernelserve_kernels.reference.registry import REFERENCES

__all__ = ["Comparison", "Expected", "compare", "expect"]

_WITHOUT_EFFECT_ON_VALUES = {"instance", "keep", "encoding"}


def expect(operation: str, /, **fields: Any) -> dict[str, Expected]:
    """The outputs of a valid request, by name. `fields` are the SDK's, with NumPy arrays."""
    given = {
        name: value
        for name, value in fields.items()
        if value is not None and name not in _WITHOUT_EFFECT_ON_VALUES
    }
    with np.errstate(all="ignore"):
        return REFERENCES[operation](**given)
