"""A tensor in brief. The device reduces it, so only a few numbers are downloaded."""

import math
from collections.abc import Mapping

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorOp as Op
from kernelserve_api.operands import Array
from kernelserve_api.printing import format_number
from kernelserve_api.replies import Summary
from kernelserve_kernels.ir.arithmetic import Arithmetic
from kernelserve_kernels.ir.formulas import Expression
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Reduction
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.operations.workspace import Workspace
from kernelserve_kernels.planners.gathers import gather
from kernelserve_kernels.planners.registry import solve

EDGE = 3
"""How many elements are shown from each end."""

_ENDS = ("first", "last")
_SHRINK = 2.0**-64
"""Scaled by this, no tensor's sum overflows. What underflows is nothing beside a sum that did."""


def plan(work: Workspace) -> Plan:
    view = work.view("x")
    size = view.top.size
    if size == 0:
        return work.plan
    x = work.strided(view)
    whole, axes = View.of(x), tuple(range(len(x.shape)))

    def reduce(name: str, op: Op, dtype: DType, values: View | Expression = whole) -> None:
        y, (first, pre, _) = work.output(name, dtype, ()), work.operands(values)
        solve(work.plan, Reduction(op, first, y, axes, DType.FLOAT64, propagate_nan=False, pre=pre))

    # An 8-bit float would saturate an infinity.
    extreme = x.dtype.as_float if x.dtype.is_float else x.dtype
    reduce("min", Op.MIN, extreme)
    reduce("max", Op.MAX, extreme)
    if x.dtype.is_float:
        apply = Arithmetic(DType.FLOAT64)
        numbers = apply("where", is_nan := apply("isnan", x), 0, x)
        reduce("sum", Op.ADD, DType.FLOAT64, numbers)
        reduce("nan_count", Op.ADD, DType.INT64, is_nan)
        if x.dtype is DType.FLOAT64:
            reduce("shrunk_sum", Op.ADD, DType.FLOAT64, apply("mul", numbers, _SHRINK))
    else:
        reduce("average", Op.AVG, DType.FLOAT64)

    flat = whole.reshape([size])
    ends = [range(size)] if size <= 2 * EDGE else [range(EDGE), range(size - EDGE, size)]
    for name, positions in zip(_ENDS, ends, strict=False):
        work.plan.outputs[name] = gather(work.plan, flat.slice([positions]))
    return work.plan


def assemble(x: View, parts: Mapping[str, Array]) -> Summary:
    """The summary of `x`, from the outputs of `plan`."""
    size, heading = x.top.size, f"{x.dtype} {list(x.shape)}"
    if size == 0:
        text = f"{heading} size 0, {{}}"
        return Summary(
            dtype=x.dtype, shape=x.shape, min=None, max=None, mean=None, nan_count=0, text=text
        )
    nan_count = int(parts.get("nan_count", 0))
    mean = _mean(parts, size - nan_count) if nan_count < size else math.nan
    edges = ("".join(f"{format_number(v)}, " for v in parts[end]) for end in _ENDS if end in parts)
    low, high = parts["min"][()], parts["max"][()]
    return Summary(
        dtype=x.dtype,
        shape=x.shape,
        min=low.item(),
        max=high.item(),
        mean=mean,
        nan_count=nan_count,
        text=f"{heading} size {size}, {{{'..., '.join(edges)}}}\n"
        f"min {format_number(low)}, max {format_number(high)}, mean {mean:.7g}, {nan_count} NaN",
    )


def _mean(parts: Mapping[str, Array], count: int) -> float:
    mean = float(parts["sum"]) / count if "sum" in parts else float(parts["average"])
    if not math.isfinite(mean) and "shrunk_sum" in parts:
        mean = float(parts["shrunk_sum"]) / count / _SHRINK
    # Rounding could put it outside the values' range, or at the very top, outside float64's.
    return min(max(mean, float(parts["min"])), float(parts["max"]))
