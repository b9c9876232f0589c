"""Quantization that a norm's kernel cannot do at once, as problems that it can."""

from collections.abc import Iterator
from dataclasses import replace

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorOp
from kernelserve_kernels.ir.arithmetic import Arithmetic
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.formulas import Formula
from kernelserve_kernels.ir.normalizations import Norm, Normalization, Quantizer
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Reduction
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.planners.gathers import strided
from kernelserve_kernels.planners.registry import Pinned, solve


def solve_in_stages(plan: Plan, problem: Normalization, instance: Pinned) -> str:
    """The instance is that of the norm, or if there is none, of the stage that writes y."""
    quantizer = problem.quantizer
    assert quantizer is not None
    if problem.norm is Norm.NONE:
        _write_scales(plan, problem, quantizer)
        return solve(plan, replace(problem, quantizer=replace(quantizer, is_given=True)), instance)
    unrounded = plan.allocate("unrounded", problem.acc, problem.y.shape)
    name = solve(plan, replace(problem, y=unrounded, quantizer=None), instance)
    for piece in plain_quantizations(unrounded, problem.y, problem.acc, quantizer):
        solve(plan, piece)
    return name


def plain_quantizations(
    x: Descriptor, y: Descriptor, acc: DType, quantizer: Quantizer
) -> Iterator[Normalization]:
    """Problems in which a group is a slice: the whole groups, and then any short last ones."""
    if (size := quantizer.group_size) is None:
        yield Normalization(Norm.NONE, x, y, quantizer.axes, acc, quantizer=quantizer)
        return
    whole, rest = divmod(x.shape[-1], size)

    def piece(first: int, count: int, length: int) -> Normalization:
        def cut(tensor: Descriptor, group_stride: int | None = None) -> Descriptor:
            *outer, step = tensor.strides
            stride = size * step if group_stride is None else group_stride
            shape, offset = (*x.shape[:-1], count, length), tensor.offset + first * stride
            return replace(tensor, shape=shape, strides=(*outer, stride, step), offset=offset)

        axes, scale = (len(x.shape),), cut(quantizer.scale, quantizer.group_stride)
        smooth = quantizer.smooth and cut(quantizer.smooth)
        ungrouped = Quantizer(axes, quantizer.qmax, scale, quantizer.is_given, smooth)
        return Normalization(Norm.NONE, cut(x), cut(y), axes, acc, quantizer=ungrouped)

    yield piece(0, whole, size)
    if rest:
        yield piece(whole, 1, rest)


def _write_scales(plan: Plan, problem: Normalization, quantizer: Quantizer) -> None:
    """A slice has the same scale as its peak would have alone, so the peaks are quantized."""
    x, axes, acc = problem.x, problem.axes, problem.acc
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    peaks = plan.allocate("peaks", acc, shape)
    solve(plan, _peaks(plan, problem, quantizer.smooth, peaks))
    unused = plan.allocate("unused", DType.INT8, shape)
    alone = Quantizer(axes, quantizer.qmax, replace(quantizer.scale, shape=shape))
    solve(plan, Normalization(Norm.NONE, peaks, unused, axes, acc, quantizer=alone))


def _peaks(
    plan: Plan, problem: Normalization, smooth: Descriptor | None, peaks: Descriptor
) -> Reduction:
    x, acc = problem.x, problem.acc
    reduction = Reduction(ReduceTensorOp.AMAX, x, peaks, problem.axes, acc)
    if smooth is None and x.dtype.is_float:
        return reduction
    arithmetic = Arithmetic(acc)
    values = arithmetic.cast(x, acc)
    if smooth is not None:
        values = arithmetic("mul", values, arithmetic.cast(smooth, acc))
    pre, sources = Formula.of(values)
    first, *others = (strided(plan, view) for view in sources if isinstance(view, View))
    return replace(reduction, x=first, pre=pre, others=tuple(others))
