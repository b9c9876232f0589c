"""Groupnorm: a layernorm, once the channel axis is split into groups and their channels."""

from dataclasses import replace

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.requests.operations import GroupnormRequest
from kernelserve_api.views import resolve_axis
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.normalizations import Norm, Normalization
from kernelserve_kernels.operations.normalization import normalization
from kernelserve_kernels.operations.registry import operation
from kernelserve_kernels.operations.workspace import Workspace


@operation(GroupnormRequest, Normalization)
def groupnorm(request: GroupnormRequest, work: Workspace) -> Normalization:
    shape = work.inputs["x"].shape
    axis = resolve_axis(request.channel_axis, len(shape), "channel_axis")
    channels, groups = shape[axis], request.groups
    if channels % groups:
        raise InvalidRequest(
            f"groups is {brief(groups)}, which does not divide the {channels} channels "
            f"on axis {axis} of x, whose shape is {list(shape)}",
            field="groups",
        )

    def grouped(tensor: Descriptor) -> Descriptor:
        members, stride = channels // groups, tensor.strides[axis]
        return replace(
            tensor,
            shape=(*shape[:axis], groups, members, *shape[axis + 1 :]),
            strides=(*tensor.strides[:axis], members * stride, *tensor.strides[axis:]),
        )

    def weights(field: str) -> Descriptor | None:
        if (given := work.inputs.get(field)) is None:
            return None
        if given.shape != (channels,):
            raise InvalidRequest(
                f"{field} has shape {list(given.shape)}, but must have shape [{channels}]: "
                f"one element for each channel on axis {axis} of x",
                field=field,
            )
        aligned = work.view(field).reshape([channels] + [1] * (len(shape) - axis - 1))
        return grouped(work.strided(aligned.broadcast(shape)))

    # Axis 0 holds the samples, and the groups take the channels' place. All else is normalized.
    axes = tuple(other for other in range(1, len(shape) + 1) if other != axis)
    problem = normalization(Norm.LAYER, request, work, axes)
    return replace(
        problem,
        x=grouped(problem.x),
        y=grouped(problem.y),
        epsilon=request.epsilon + 0.0,
        gamma=weights("gamma"),
        beta=weights("beta"),
    )
