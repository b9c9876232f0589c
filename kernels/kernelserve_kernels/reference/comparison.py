"""Judge a result. An element is wrong unless a test proves it right, so NaN cannot slip by."""

from dataclasses import dataclass

import numpy as np

from kernelserve_kernels.reference.estimates import Array, Expected, limits, saturates

SHOWN_ELEMENTS = 5


@dataclass(frozen=True, slots=True)
class Comparison:
    max_error: float
    """The largest absolute error. It is infinite for a misplaced NaN or a wrong shape or type."""
    bound_share: float
    """The largest error as a share of its element's tolerance: at most 1 in a right result."""
    fault: str | None = None
    """What is wrong, with the first wrong elements."""

    @property
    def ok(self) -> bool:
        return self.fault is None


def compare(actual: Array, expected: Expected) -> Comparison:
    got = f"{actual.dtype.name} {actual.shape}"
    wanted = f"{expected.dtype.value} {expected.value.shape}"
    if got != wanted:
        return Comparison(np.inf, np.inf, f"got {got}, expected {wanted}")
    with np.errstate(all="ignore"):
        measure = _float_errors if expected.dtype.is_float else _integer_errors
        errors, shares = measure(np.atleast_1d(actual), expected)
    worst = float(shares.max(initial=0))
    fault = None if worst <= 1 else _describe(actual, expected, np.flatnonzero(~(shares <= 1)))
    return Comparison(float(errors.max(initial=0)), worst, fault)


def _integer_errors(actual: Array, expected: Expected) -> tuple[Array, Array]:
    errors = np.abs(actual.astype(np.longdouble) - expected.value)
    right = (actual == expected.value) | ((errors > 0) & (errors <= expected.tolerance))
    if (rivals := expected.rivals) is not None:
        chosen = actual.reshape(-1, 1) == np.arange(rivals.shape[1])
        right |= (chosen & rivals).any(1).reshape(actual.shape)
    return np.where(right, 0, errors), np.where(right, 0, np.inf)


def _float_errors(actual: Array, expected: Expected) -> tuple[Array, Array]:
    value = np.atleast_1d(expected.value)
    got = actual.astype(np.promote_types(value.dtype, np.float64))
    tolerance = np.broadcast_to(expected.tolerance, value.shape)
    errors = np.abs(got - value)
    shares = errors / tolerance

    special = ~np.isfinite(shares) | np.isinf(tolerance)
    if special.any():
        right = _is_right(got[special], value[special], tolerance[special], expected)
        shares[special] = np.where(right, 0, np.inf)
        errors[special] = np.where(right, 0, np.nan_to_num(errors[special], False, np.inf, np.inf))
    if expected.signed_zeros:
        shares[(value == 0) & (np.signbit(got) != np.signbit(value))] = np.inf
    return errors, shares


def _is_right(got: Array, value: Array, tolerance: Array, expected: Expected) -> Array:
    """Judge the elements with no finite error ratio: exact results, NaN, infinity and overflow."""
    reach = np.sign(got) * value + np.where(np.isfinite(tolerance), tolerance, 0)
    overflowed = np.isinf(got) & (reach > float(limits(expected.dtype).max))
    overflowed &= not saturates(expected.dtype)
    return np.asarray((got == value) | (np.isnan(got) & np.isnan(value)) | overflowed)


def _describe(actual: Array, expected: Expected, wrong: Array) -> str:
    tolerance = np.broadcast_to(expected.tolerance, actual.shape)
    lines = [f"{wrong.size:,} of {actual.size:,} elements are wrong"]
    for position in wrong[:SHOWN_ELEMENTS]:
        index = tuple(int(i) for i in np.unravel_index(position, actual.shape))
        lines.append(
            f"  {list(index)}: got {actual[index].item()}, "
            f"expected {expected.value[index]!s} +/- {float(tolerance[index]):.2g}"
        )
    return "\n".join(lines)
