"""The part that layernorm, rmsnorm, groupnorm and softmax have in common."""

from kernelserve_api.requests.operations import NormRequest
from kernelserve_kernels.ir.normalizations import Norm, Normalization
from kernelserve_kernels.operations.chains import chain
from kernelserve_kernels.operations.precision import accumulator, float_result, require_float
from kernelserve_kernels.operations.workspace import Workspace


def normalization(
    norm: Norm, request: NormRequest, work: Workspace, axes: tuple[int, ...]
) -> Normalization:
    """The problem with x and y alone. An operation adds its other tensors with `replace`."""
    for field, tensor in work.inputs.items():
        require_float(request, field, tensor.dtype)
    x = work.inputs["x"]
    return Normalization(
        norm,
        x=work.strided(x),
        y=work.output("y", float_result(request, x.dtype), x.shape),
        axes=tuple(sorted(axes)),
        acc=accumulator(request, x.dtype),
        post=chain(request.post, request.fast),
    )
