"""Views as tensors that kernels can read, copied where strides cannot describe them."""

import numpy as np

from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Map
from kernelserve_kernels.ir.transforms import bits_of
from kernelserve_kernels.ir.views import Stage, View
from kernelserve_kernels.planners.inputs import CPU_PATCH_SIDE, read_input
from kernelserve_kernels.planners.registry import solve

GATHER_SIZE = 2**16
"""From this many elements, a tensor with awkward strides is read faster through a dense copy."""


def gather(plan: Plan, view: View) -> Descriptor:
    """A new, contiguous tensor with the view's elements."""
    tensor = plan.allocate("gathered", view.dtype, view.shape)
    if tensor.size:
        solve(plan, Map(view, tensor))
    return tensor


def fill(plan: Plan, tensor: Descriptor, value: float) -> None:
    """Gathers nothing but padding."""
    if tensor.size:
        nothing = View.of(Descriptor.contiguous(tensor.buffer, tensor.dtype, (0,)))
        bits = bits_of(np.array(value, tensor.dtype.numpy))
        solve(plan, Map(nothing.pad([(0, tensor.size)], bits), tensor))


def strided(plan: Plan, view: View) -> Descriptor:
    """The view as an offset, a shape and strides, gathered if that is needed or faster."""
    tensor = view.descriptor()
    distinct = view.without_repeats()
    if tensor is not None and not _is_slow(distinct.top):
        return tensor
    repeated = View.of(gather(plan, distinct)).broadcast(view.shape).descriptor()
    assert repeated is not None
    return repeated


def repays_transposing(tensor: Descriptor) -> bool:
    """Whether a CPU copies the tensor in patches faster than it fills vectors lane by lane."""
    is_large = tensor.size >= GATHER_SIZE and all(tensor.strides)
    return is_large and read_input(View.of(tensor), "", CPU_PATCH_SIDE).patches > 0


def _is_slow(stage: Stage) -> bool:
    return stage.size >= GATHER_SIZE and all(axis.stride != 1 for axis in stage.merged_axes())
