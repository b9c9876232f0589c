"""Softmax and its logarithm."""

from kernelserve_api.requests.operations import SoftmaxRequest
from kernelserve_api.views import resolve_axes
from kernelserve_kernels.ir.normalizations import Norm, Normalization
from kernelserve_kernels.operations.normalization import normalization
from kernelserve_kernels.operations.registry import operation
from kernelserve_kernels.operations.workspace import Workspace


@operation(SoftmaxRequest, Normalization)
def softmax(request: SoftmaxRequest, work: Workspace) -> Normalization:
    axes = resolve_axes(request.axes, len(work.inputs["x"].shape))
    return normalization(Norm.LOG_SOFTMAX if request.log else Norm.SOFTMAX, request, work, axes)
