"""Each operation's reference, by the operation's name."""

from collections.abc import Callable
from typing import TypeAlias

from kernelserve_kernels.reference.estimates import Expected

Reference: TypeAlias = Callable[..., dict[str, Expected]]

REFERENCES: dict[str, Reference] = {}


def reference(function: Reference) -> Reference:
    """A decorator for a function that is named for its operation."""
    REFERENCES[function.__name__.rstrip("_")] = function
    return function
