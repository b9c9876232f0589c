"""The outputs that the SDK returns as named tuples."""

from typing import Any, NamedTuple


class Description(NamedTuple):
    finite_count: Any
    nan_count: Any
    inf_count: Any
    min: Any
    max: Any
    mean: Any
    std: Any


class Comparison(NamedTuple):
    mismatches: Any
    worst: Any
    max_abs_error: Any
    rel_l2_error: Any
    bias: Any
