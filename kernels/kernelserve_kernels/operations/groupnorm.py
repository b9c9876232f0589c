"""Groupnorm: a layernorm, once the channel axis is split into groups and their channels."""

from dataclasses import replace

from kernelserve_api.requests.operations import GroupnormRequest
from kernelserve_kernels.ir.normalizations import Norm, Normalization
from kernelserve_kernels.operations.channels import Channels
from kernelserve_kernels.operations.normalization import normalization
from kernelserve_kernels.operations.registry import operation
from kernelserve_kernels.operations.workspace import Workspace


@operation(GroupnormRequest, Normalization)
def groupnorm(request: GroupnormRequest, work: Workspace) -> Normalization:
    channels = Channels(work, request.channel_axis, request.groups)
    problem = normalization(Norm.LAYER, request, work, channels.group_axes)
    gamma, beta = channels.read("gamma"), channels.read("beta")
    return replace(
        problem,
        x=channels.grouped(problem.x),
        y=channels.grouped(problem.y),
        epsilon=request.epsilon + 0.0,
        gamma=gamma and channels.grouped(gamma),
        beta=beta and channels.grouped(beta),
    )
