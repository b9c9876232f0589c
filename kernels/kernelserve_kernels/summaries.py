"""A tensor in brief. The device reduces it, so only a few numbers are downloaded."""

import math
from collections.abc import Mapping

from kernelserve._dtypes import DType
from kernelserve._enums import ReduceTensorOp as Op
from kernelserve._replies import Summary
from kernelserve._tensors import Array
from kernelserve_kernels.operations import Planned
from kernelserve_kernels.operations.chains import step
from kernelserve_kernels.operations.workspace import Workspace
from kernelserve_kernels.problems import Chain, Reduction
from kernelserve_kernels.stages import View
from kernelserve_kernels.views import gather

EDGE = 3
"""How many elements are shown from each end."""


def plan(work: Workspace) -> Planned:
    view = work.inputs["x"]
    size = view.top.size
    if size == 0:
        return Planned(work.plan, {}, "summary")
    x = work.strided(view)
    axes = tuple(range(len(x.shape)))

    def reduce(name: str, op: Op, dtype: DType, *pre: str) -> None:
        y, chain = work.output(name, dtype, ()), Chain(tuple(map(step, pre)))
        problem = Reduction(op, x, y, axes, DType.FLOAT64, propagate_nan=False, pre=chain)
        work.planner.reduce(work.plan, problem, None)

    reduce("min", Op.MIN, x.dtype)
    reduce("max", Op.MAX, x.dtype)
    if x.dtype.is_float:
        reduce("average", Op.AVG, DType.FLOAT64, "NanToZero")
        reduce("nan_count", Op.ADD, DType.FLOAT64, "IsNan")
    else:
        reduce("average", Op.AVG, DType.FLOAT64)

    flat = View.of(x).reshape([size])
    ends = {"first": range(size)}
    if size > 2 * EDGE:
        ends = {"first": range(EDGE), "last": range(size - EDGE, size)}
    for name, positions in ends.items():
        work.outputs[name] = gather(work.planner, work.plan, flat.slice([positions]))
    return Planned(work.plan, work.outputs, "summary")


def assemble(x: View, parts: Mapping[str, Array]) -> Summary:
    """The summary of `x`, from the outputs of `plan`."""
    size, heading = x.top.size, f"{x.dtype} {list(x.shape)}"
    if size == 0:
        text = f"{heading} size 0, {{}}"
        return Summary(
            dtype=x.dtype, shape=x.shape, min=None, max=None, mean=None, nan_count=0, text=text
        )
    nan_count = int(parts.get("nan_count", 0))
    mean = float(parts["average"]) * (size / (size - nan_count)) if nan_count < size else math.nan
    shown = [*parts["first"], "...", *parts["last"]] if "last" in parts else parts["first"]
    return Summary(
        dtype=x.dtype,
        shape=x.shape,
        min=parts["min"].item(),
        max=parts["max"].item(),
        mean=mean,
        nan_count=nan_count,
        text=f"{heading} size {size}, {{{''.join(f'{value!s}, ' for value in shown)}}}\n"
        f"min {parts['min'][()]!s}, max {parts['max'][()]!s}, mean {mean:.7g}, {nan_count} NaN",
    )
