"""How an elementwise kernel reads a view: the Python side of `elementwise/inputs.h`."""

from math import prod
from typing import NamedTuple

from kernelserve_kernels.ir.descriptor import (
    BUFFER_ALIGNMENT,
    Descriptor,
    ceil_div,
    row_major_strides,
)
from kernelserve_kernels.ir.formulas import Noise, Source
from kernelserve_kernels.ir.plan import MAX_GRID_THREADS, Argument, Fields
from kernelserve_kernels.ir.views import Extent, Stage, View

MAX_DEPTH = 6
"""The most stages that one kernel reads through: a GPU takes 4 KiB of arguments."""

CPU_PATCH_SIDE = 128

_MAX_RANK = 12
_SHALLOW_RANK = 4
_DIVISION_EFFORT = 4
_MAX_PATCHES = MAX_GRID_THREADS // 256
_MIN_TRANSPOSED_LENGTH = 16  # of both axes; shorter ones would leave most of a patch empty


class Input(NamedTuple):
    """One of the structs in `elementwise/inputs.h`."""

    cpp_type: str
    fields: Fields
    patches: int = 0
    """How many patches cover a transposed input."""
    slowness: int = 1


def read_input(x: Source, element: str, side: int) -> Input:
    """The fastest way to read `x`, whose elements have the C++ type `element`.

    A transposed view is read in patches of this `side`, unless that is 0.
    """
    if isinstance(x, Noise):
        return Input("Noise", {"seed": x.seed, "low": float(x.low), "high": float(x.high)})
    tensor = x.descriptor()
    if tensor and tensor.is_contiguous and tensor.offset * x.dtype.itemsize % BUFFER_ALIGNMENT == 0:
        return Input(f"Dense<{element}>", {"data": tensor})
    return (side and _transposed(x, element, side)) or _staged(x, element)


def _transposed(view: View, element: str, side: int) -> Input | None:
    """None unless the view is strided, and has its unit stride on another axis than the last."""
    tensor = view.without_reshape().descriptor()
    if tensor is None:
        return None
    merged = View.of(tensor).top.merged_axes()
    spacings = row_major_strides([axis.length for axis in merged])
    axes = [(axis.length, axis.stride, gap) for axis, gap in zip(merged, spacings, strict=True)]
    down = next((axis for axis in axes[:-1] if axis[1] == 1), None)
    if down is None or len(axes) > _SHALLOW_RANK or abs(axes[-1][1]) <= 1:
        return None
    square = [axes[-1], down]
    others = [axis for axis in axes[::-1] if axis not in square]
    others += [(1, 0, 0)] * (_SHALLOW_RANK - len(axes))
    counts = [ceil_div(axis[0], side) for axis in square] + [axis[0] for axis in others]
    if min(axis[0] for axis in square) < _MIN_TRANSPOSED_LENGTH or prod(counts) > _MAX_PATCHES:
        return None
    fields: list[Argument] = [
        {"length": length, "stride": stride, "spacing": spacing, "patches": count}
        for (length, stride, spacing), count in zip(square + others, counts, strict=True)
    ]
    cpp_type = f"Transposed<{element}, {side}, {_SHALLOW_RANK}>"
    return Input(cpp_type, {"data": tensor, "axes": fields}, prod(counts))


def _staged(view: View, element: str) -> Input:
    """Any view. Its arrays come in only a few sizes, so that few kernels are compiled."""
    stages = [(stage, stage.merged_axes() or [Extent.whole(1, 0)]) for stage in view.stages]
    depth = MAX_DEPTH if view.below else 1
    rank = _SHALLOW_RANK if depth == 1 and len(stages[0][1]) <= _SHALLOW_RANK else _MAX_RANK
    index = "u32" if all(stage.size < 2**32 for stage in view.stages) else "u64"
    fields: list[Argument] = []
    for stage, axes in stages + [(Stage(()), [])] * (depth - len(stages)):
        padded: list[Argument] = [axis._asdict() for axis in reversed(axes)]
        padded += [Extent.whole(0, 0)._asdict()] * (rank - len(axes))
        fields += [{"rank": len(axes), "offset": stage.offset, "fill": stage.fill, "axes": padded}]
    data = Descriptor.contiguous(view.buffer, view.dtype, (0,))
    cpp_type = f"Staged<{element}, {index}, {depth}, {rank}>"
    # Finding a run takes a division for each axis. Under a second stage, runs can be of any length.
    run = stages[0][1][-1].length if len(stages) == 1 else 1
    slowness = 1 + _DIVISION_EFFORT * sum(len(axes) for _, axes in stages) // max(run, 1)
    return Input(cpp_type, {"data": data, "depth": len(stages), "stages": fields}, 0, slowness)
