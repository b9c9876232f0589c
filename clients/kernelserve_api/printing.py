"""Arrays as one line of text, and text that a terminal will show and not obey."""

from typing import Any

import numpy as np

from kernelserve_api.dtypes import ADDED_FLOATS
from kernelserve_api.pytorch import from_torch, is_torch


def format_array(name: str, array: Any, *, indexed: bool = False, limit: int | None = 64) -> str:
    """`x size 3, {1, 2, 3, }`, or with `indexed`, `x size 3, {[0] 1, [1] 2, [2] 3, }`.

    Elements come in row-major order. Of more than `limit`, only the first and last are shown.
    """
    values = from_torch(array) if is_torch(array) else np.asarray(array)
    size, label = values.size, "[{}] " if indexed else ""

    def show(positions: range) -> str:
        return "".join(f"{label.format(at)}{format_number(values.flat[at])}, " for at in positions)

    if limit is None or size <= limit:
        return f"{name} size {size}, {{{show(range(size))}}}"
    first, last = range((limit + 1) // 2), range(size - limit // 2, size)
    return f"{name} size {size}, {{{show(first)}..., {show(last)}}}"


def format_number(value: Any) -> str:
    """Digits that read back as the same value of its type, whatever NumPy's print options."""
    if isinstance(value, ADDED_FLOATS):
        value = np.float32(value)
    if not isinstance(value, np.floating):
        return str(value)
    if np.isfinite(value) and value != 0 and not 1e-4 <= abs(float(value)) < 1e16:
        return np.format_float_scientific(value, trim="-")
    # The shortest digits of a large float16 would end in zeros that it does not have.
    return np.format_float_positional(value, trim="-", min_digits=0).removesuffix(".")


def escaped(text: str, keep: str = "") -> str:
    """With Python's escapes in place of each character that does not print, but those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def escaped_lines(text: str) -> str:
    return escaped(text, keep="\n\t")
