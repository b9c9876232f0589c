"""The problems that depend on a slice's values, and not on their order. Slices may be empty."""

from dataclasses import dataclass

from kernelserve_api.requests.distributions import QuantileMethod
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.problems import Problem


@dataclass(frozen=True, slots=True)
class Histogram(Problem):
    """`counts` has a row for each slice over `axes`, and there may be none.

    The range's ends are numbers, or float64 tensors of one element, which may be NaN.
    """

    x: Descriptor
    axes: tuple[int, ...]
    counts: Descriptor
    edges: Descriptor
    range: tuple[float, float] | tuple[Descriptor, Descriptor]


@dataclass(frozen=True, slots=True)
class Quantile(Problem):
    """`y` has a row for each of the `shares`, with an element for each slice over `axes`."""

    x: Descriptor
    axes: tuple[int, ...]
    y: Descriptor
    shares: tuple[float, ...]
    method: QuantileMethod
    propagate_nan: bool
