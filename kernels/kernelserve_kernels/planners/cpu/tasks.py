"""What the CPU's plans share: how work is cut into tasks, and how axes reach a kernel."""

from collections.abc import Sequence

from kernelserve_kernels.ir.descriptor import Axis
from kernelserve_kernels.ir.plan import Fields, Trailing

TASK_BYTES = 256 << 10
"""The least input that repays waking another core."""

TASKS = 64
"""Enough to balance the cores. It is fixed, so that sums have one order on any number of them."""

LONGEST_PACKED = 256
"""Rows up to this length are packed: neighbours share the merging of their lanes."""

_ANY_STEP = 2


def divide_up(total: int, each: int) -> int:
    return -(-total // each)


def slices_per_task(slices: int, slice_bytes: int, multiple: int = 1) -> int:
    # A slice's bookkeeping costs about as much as reading a few more bytes.
    least = TASK_BYTES // (slice_bytes + 8)
    return divide_up(max(least, slices // (4 * TASKS), 1), multiple) * multiple


def step(stride: int) -> int:
    """A stride along the vectors, as a STEP parameter of `cpu/memory.h`."""
    return stride if stride in (0, 1) else _ANY_STEP


def axes_fields(kept: Sequence[Axis], reduced: Sequence[Axis], operands: Sequence[str]) -> Fields:
    """The last fields of `Args`. `operands` are the C++ indices of each axis's strides."""
    names = [f"of[{operand}]" for operand in operands]
    axes = Trailing(
        {"length": length, "strides": dict(zip(names, strides, strict=True))}
        for length, strides in (*kept, *reduced)
    )
    return {"kept_rank": len(kept), "reduced_rank": len(reduced), "axes": axes}
