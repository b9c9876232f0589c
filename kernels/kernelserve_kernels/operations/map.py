"""A chain of device functions, applied to each element by one kernel."""

from kernelserve_api.requests.operations import MapRequest
from kernelserve_kernels.ir.problems import Map
from kernelserve_kernels.operations.chains import chain
from kernelserve_kernels.operations.precision import accumulator, float_result, require_float
from kernelserve_kernels.operations.registry import operation
from kernelserve_kernels.operations.workspace import Workspace
from kernelserve_kernels.planners.gathers import within_reach


@operation(MapRequest, Map, ("y", "sin"))
def map_(request: MapRequest, work: Workspace) -> Map:
    x, steps = work.inputs["x"], request.steps
    require_float(request, "x", x.dtype)
    dtype = float_result(request, x.dtype)
    # The chain forks at sincos, where the sine leaves it.
    fork = next((at for at, step in enumerate(steps) if step.fn == "sincos"), len(steps))
    return Map(
        within_reach(work.plan, x),
        work.output("y", dtype, x.shape),
        accumulator(request, x.dtype),
        head=chain(steps[:fork], request.fast),
        tail=chain(steps[fork:], request.fast),
        sine=work.output("sin", dtype, x.shape) if steps[fork:] else None,
    )
