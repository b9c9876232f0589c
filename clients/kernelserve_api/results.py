"""The outputs that the SDK returns as named tuples.

A field is an array, a remote tensor if it was kept, or a placeholder in a batch.
"""

from typing import Any, Generic, NamedTuple

import numpy as np
from typing_extensions import TypeVar

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.operands import Array

TensorT = TypeVar("TensorT", covariant=True, default=Array)
"""The kind of tensor that a result is, or will be."""


class Description(NamedTuple, Generic[TensorT]):
    """The last four fields are of the finite elements, and are NaN if there are none."""

    finite_count: TensorT
    nan_count: TensorT
    inf_count: TensorT
    min: TensorT
    max: TensorT
    mean: TensorT
    std: TensorT

    def merge(self, other: "Description[Any]") -> "Description":
        """The description of both samples together, as arrays. Remote fields are fetched."""
        a, b = (Description(*map(np.asarray, each)) for each in (self, other))
        if a.mean.shape != b.mean.shape:
            shapes = f"{list(a.mean.shape)} and {list(b.mean.shape)}"
            raise InvalidRequest(f"descriptions of the shapes {shapes} cannot be merged")
        count = a.finite_count + b.finite_count
        low, high = np.fmin(a.min, b.min), np.fmax(a.max, b.max)
        with np.errstate(all="ignore"):
            # In units of this power of two, nothing overflows.
            _, exponent = np.frexp(np.maximum(-low, high))
            mean_a, std_a, mean_b, std_b = np.ldexp([a.mean, a.std, b.mean, b.std], -exponent)
            share_a, share_b, gap = a.finite_count / count, b.finite_count / count, mean_b - mean_a
            mean = np.where(share_a > share_b, mean_a + gap * share_b, mean_b - gap * share_a)
            variance = share_a * std_a**2 + share_b * std_b**2 + share_a * share_b * gap**2
            merged = np.ldexp([mean, np.sqrt(variance)], exponent)
        alone = np.where(a.finite_count == 0, [b.mean, b.std], [a.mean, a.std])
        moments = np.where((a.finite_count == 0) | (b.finite_count == 0), alone, merged)
        counts = count, a.nan_count + b.nan_count, a.inf_count + b.inf_count
        return Description(*map(np.asarray, (*counts, low, high, *moments)))


class Comparison(NamedTuple, Generic[TensorT]):
    """The errors are over the pairs that are both finite, and are 0 if there are none."""

    mismatches: TensorT
    worst: TensorT
    max_abs_error: TensorT
    rel_l2_error: TensorT
    bias: TensorT

    @property
    def ok(self) -> bool:
        """Whether no slice has a mismatch."""
        return not np.asarray(self.mismatches).any()
