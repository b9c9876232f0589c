"""An expression and a chain of device functions, applied to each element by one kernel."""

from kernelserve_api.requests.operations import MapRequest
from kernelserve_kernels.ir.arithmetic import chain
from kernelserve_kernels.ir.problems import Map
from kernelserve_kernels.operations.precision import accumulator, float_result
from kernelserve_kernels.operations.registry import operation
from kernelserve_kernels.operations.workspace import Workspace


@operation(MapRequest, Map, ("y", "sin"))
def map_(request: MapRequest, work: Workspace) -> Map:
    x, steps = work.inputs["x"], request.steps
    accumulator(request, x.dtype)
    dtype = float_result(request, x.dtype) if steps else request.output_dtype("y", x.dtype)
    y = work.output("y", dtype, x.shape)
    if not steps:
        return Map(x if dtype.is_float or dtype is x.dtype else work.arithmetic.cast(x, dtype), y)
    # The chain forks at sincos, where the sine leaves it.
    fork = next((at for at, step in enumerate(steps) if step.fn == "sincos"), len(steps))
    return Map(
        work.arithmetic.chain(x, steps[:fork]),
        y,
        tail=chain(steps[fork:], request.fast),
        sine=work.output("sin", dtype, x.shape) if steps[fork:] else None,
        fast=request.fast,
    )
