"""What the CPU's planners share: the size of a task, the passing of axes, and instance names."""

from collections.abc import Collection, Sequence

from kernelserve_api.errors import InvalidRequest
from kernelserve_kernels.ir.descriptor import Axis, ceil_div
from kernelserve_kernels.ir.plan import Fields, Trailing
from kernelserve_kernels.planners.registry import Pinned

TASK_BYTES = 256 << 10
"""The least input that is worth waking another core for."""

TASKS = 64
"""Enough tasks to balance the load. It is fixed, so results do not depend on the core count."""

MOST_EFFORT = 2**25
"""Of a task, in elements read: some tens of milliseconds. A job cannot pause within a task."""

LONGEST_PACKED = 256
"""Rows up to this length can be packed: several are reduced at once, one to a lane."""

SHORT_AXIS = 4
"""A last axis of up to this length leaves most of a vector empty."""

_ANY_STEP = 2
_MOST_LANES = 16
_GPU_NAMES = ("tile_", "threadwise", "blockwise", "column_", "split_")


def slices_per_task(slices: int, slice_bytes: int, slice_effort: int, multiple: int = 1) -> int:
    # A slice's bookkeeping costs about as much as reading a few more bytes.
    least = TASK_BYTES // (slice_bytes + 8)
    wanted = ceil_div(max(least, slices // (4 * TASKS), 1), multiple)
    return min(wanted, max(MOST_EFFORT // (multiple * (slice_effort + 8)), 1)) * multiple


def lanes_per_element(run: int) -> int:
    """Above 1 where runs are too short to fill the widest vectors. Idle lanes take time too."""
    return max(_MOST_LANES // max(run, 1), 1)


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


def known_instance(instance: Pinned, listed: Collection[str]) -> str:
    choices = f"The cpu device's instances for this operation are {', '.join(listed)}"
    if not isinstance(instance, str) or instance.startswith(_GPU_NAMES):
        raise InvalidRequest(
            f"{instance!r} is a GPU instance; to run it without a GPU, serve with "
            f"--device sim:64. {choices}",
            field="instance",
        )
    if instance not in listed:
        raise InvalidRequest(f"there is no instance {instance!r}. {choices}", field="instance")
    return instance
