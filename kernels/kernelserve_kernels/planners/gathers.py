"""A caller's transforms as a `View`, and views as tensors that kernels can read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.views import Broadcast, Pad, Permute, Slice, Transform, view_shape
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.views import Stage, View
from kernelserve_kernels.planners.elementwise import MAX_DEPTH, Elementwise, Map

GATHER_SIZE = 2**16
"""From this many elements, a tensor with no unit stride is read faster through a dense copy."""


def compose(tensor: Descriptor, transforms: Sequence[Transform], field: str) -> View:
    """The view that `transforms` make of `tensor`. Errors are blamed on `field`."""
    view_shape(tensor.shape, transforms, field)
    view = View.of(tensor)
    for position, transform in enumerate(transforms):
        try:
            view = _apply(view, transform)
        except InvalidRequest as error:
            raise InvalidRequest(f"{field}: view[{position}]: {error}", field=field) from None
    return view


def _apply(view: View, transform: Transform) -> View:
    shape = transform.shape_after(view.shape)
    match transform:
        case Slice():
            picks = transform.select(view.shape)
            ranges = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
            return view.slice(ranges).reshape(shape)
        case Permute():
            return view.permute(transform.order(len(shape)))
        case Pad():
            return view.pad(transform.pad.widths, bits_of(transform.fill(view.dtype)))
        case Broadcast():
            return view.broadcast(shape)
        case _:  # merge, unmerge and reshape keep the elements in order
            return view.reshape(shape)


def bits_of(scalar: NDArray[Any]) -> int:
    return int.from_bytes(scalar.tobytes(), "little", signed=True)


def within_reach(planner: Elementwise, plan: Plan, view: View) -> View:
    """The same elements through no more stages than a kernel takes, by gathering the lowest."""
    while len(view.stages) > MAX_DEPTH:
        top, *below = view.stages[-MAX_DEPTH:]
        lowest = gather(planner, plan, replace(view, top=top, below=tuple(below)))
        view = replace(view, buffer=lowest.buffer, below=view.below[:-MAX_DEPTH])
    return view


def gather(planner: Elementwise, plan: Plan, view: View) -> Descriptor:
    """A new, contiguous tensor with the view's elements."""
    tensor = plan.allocate("gathered", view.dtype, view.shape)
    if tensor.size:
        planner.map(plan, Map(within_reach(planner, plan, view), tensor))
    return tensor


def strided(planner: Elementwise, plan: Plan, view: View) -> Descriptor:
    """The view as an offset, a shape and strides, gathered if that is needed or faster."""
    tensor = view.descriptor()
    distinct = view.without_repeats()
    if tensor is not None and not _is_slow(distinct.top):
        return tensor
    repeated = View.of(gather(planner, plan, distinct)).broadcast(view.shape).descriptor()
    assert repeated is not None
    return repeated


def _is_slow(stage: Stage) -> bool:
    return stage.size >= GATHER_SIZE and all(axis.stride != 1 for axis in stage.merged_axes())
