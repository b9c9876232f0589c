"""What each operation should give, and how far from it a result may be.

This is NumPy in higher precision, written apart from the operations and kernels that it judges.
Only the test harness and the profiler use it; no reply is ever computed here.
"""

from typing import Any

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_kernels.reference import (  # noqa: F401
    distributions,
    expressions,
    gradients,
    normalizations,
    quantize,
    reductions,
    softmax,
    statistics,
)
from kernelserve_kernels.reference.comparison import Comparison, compare
from kernelserve_kernels.reference.estimates import Expected
from kernelserve_kernels.reference.registry import REFERENCES

__all__ = ["Comparison", "Expected", "compare", "expect"]

_WITHOUT_EFFECT_ON_VALUES = {"instance", "keep", "encoding"}
_BOUND_EXPRESSIONS = {"map", "reduce"}
"""The others see an expression as a tensor of the type that it is computed in."""


def expect(operation: str, /, **fields: Any) -> dict[str, Expected]:
    """The outputs of a valid request, by name. `fields` are the SDK's, with NumPy arrays."""
    given = {
        name: value
        for name, value in fields.items()
        if value is not None and name not in _WITHOUT_EFFECT_ON_VALUES
    }
    acc = DType(given.get("acc_dtype", DType.FLOAT32))
    with np.errstate(all="ignore"):
        for name, value in given.items():
            is_fused = name == "x" and operation in _BOUND_EXPRESSIONS
            if isinstance(value, dict) and "args" in value and not is_fused:
                given[name] = expressions.evaluate(value, acc).exactly(acc)
        return REFERENCES[operation](**given)
