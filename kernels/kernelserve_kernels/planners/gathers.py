"""Views as tensors that kernels can read, copied where strides cannot describe them."""

from dataclasses import replace

from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Map
from kernelserve_kernels.ir.views import Stage, View
from kernelserve_kernels.planners.elementwise import GATHER_SIZE, MAX_DEPTH
from kernelserve_kernels.planners.registry import solve


def within_reach(plan: Plan, view: View) -> View:
    """The view with at most MAX_DEPTH stages. The lowest stages of a deeper one are gathered."""
    while len(view.stages) > MAX_DEPTH:
        top, *below = view.stages[-MAX_DEPTH:]
        lowest = gather(plan, replace(view, top=top, below=tuple(below)))
        view = replace(view, buffer=lowest.buffer, below=view.below[:-MAX_DEPTH])
    return view


def gather(plan: Plan, view: View) -> Descriptor:
    """A new, contiguous tensor with the view's elements."""
    tensor = plan.allocate("gathered", view.dtype, view.shape)
    if tensor.size:
        solve(plan, Map(within_reach(plan, view), tensor))
    return tensor


def strided(plan: Plan, view: View) -> Descriptor:
    """The view as an offset, a shape and strides, gathered if that is needed or faster."""
    tensor = view.descriptor()
    distinct = view.without_repeats()
    if tensor is not None and not _is_slow(distinct.top):
        return tensor
    repeated = View.of(gather(plan, distinct)).broadcast(view.shape).descriptor()
    assert repeated is not None
    return repeated


def _is_slow(stage: Stage) -> bool:
    return stage.size >= GATHER_SIZE and all(axis.stride != 1 for axis in stage.merged_axes())
