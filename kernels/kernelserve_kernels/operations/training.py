"""The backward passes, and batchnorm."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.requests import training as requests
from kernelserve_api.requests.operations import OperationRequest
from kernelserve_api.requests.training import RUNNING, WEIGHT_GRADIENTS
from kernelserve_api.views import resolve_axes
from kernelserve_kernels.ir.arithmetic import chain
from kernelserve_kernels.ir.descriptor import Descriptor, numbered
from kernelserve_kernels.ir.normalizations import Norm
from kernelserve_kernels.ir.training import Training
from kernelserve_kernels.operations.channels import Channels
from kernelserve_kernels.operations.normalization import aligned_shape, weights
from kernelserve_kernels.operations.precision import accumulator, float_result
from kernelserve_kernels.operations.registry import operation
from kernelserve_kernels.operations.workspace import Workspace
from kernelserve_kernels.planners.gathers import fill

_GRADIENTS = ("dx", *WEIGHT_GRADIENTS)


@operation(requests.LayernormBackwardRequest, Training, _GRADIENTS)
@operation(requests.RmsnormBackwardRequest, Training, _GRADIENTS[:2])
def slices_backward(
    request: requests.LayernormBackwardRequest | requests.RmsnormBackwardRequest, work: Workspace
) -> Training | None:
    shape = work.inputs["x"].shape
    axes = request.weight_axes(len(shape))
    norm = Norm.LAYER if "dbeta" in request.gradients else Norm.RMS
    problem = _problem(norm, request, work, axes)
    problem = replace(problem, gamma=weights(work, "gamma", axes), addend=_like_x(work, "dsum"))
    given = work.inputs["gamma"].shape if problem.gamma else request.output_shape("dgamma", shape)
    aligned = aligned_shape("gamma", given, shape, axes)
    spanned = [axis for axis, length in enumerate(aligned) if length > 1]
    return _with_weights(
        problem, request, work, given, lambda each: numbered(replace(each, shape=shape), spanned)
    )


@operation(requests.GroupnormBackwardRequest, Training, _GRADIENTS)
def groupnorm_backward(
    request: requests.GroupnormBackwardRequest, work: Workspace
) -> Training | None:
    channels = Channels(work, request.channel_axis, request.groups)
    problem = _problem(Norm.LAYER, request, work, channels.group_axes)
    problem = replace(problem, gamma=channels.read("gamma"))
    whole = _with_weights(problem, request, work, [channels.count], channels.spread)
    return None if whole is None else whole.with_each(channels.grouped)


@operation(requests.SoftmaxBackwardRequest, Training, _GRADIENTS[:1])
def softmax_backward(request: requests.SoftmaxBackwardRequest, work: Workspace) -> Training:
    axes = resolve_axes(request.axes, len(work.inputs["x"].shape))
    return _problem(Norm.LOG_SOFTMAX if request.log else Norm.SOFTMAX, request, work, axes)


@operation(requests.BatchnormBackwardRequest, Training, _GRADIENTS)
def batchnorm_backward(
    request: requests.BatchnormBackwardRequest, work: Workspace
) -> Training | None:
    channels = Channels(work, request.channel_axis)
    problem = _of_batches(request, work, channels)
    return _with_weights(problem, request, work, [channels.count], channels.spread)


@operation(requests.BatchnormRequest, Training, ("y", "mean", "inv_std", *RUNNING))
def batchnorm(request: requests.BatchnormRequest, work: Workspace) -> Training:
    channels = Channels(work, request.channel_axis)
    problem = _of_batches(request, work, channels)
    statistics = {
        name: channels.spread(work.output(name, problem.acc, [channels.count]))
        for name in request.output_names[1:]
    }
    return replace(
        problem,
        epsilon=request.epsilon,
        addend=channels.read("beta"),
        post=chain(request.post, request.fast),
        momentum=request.momentum,
        mean=statistics.get("mean"),
        inv_std=statistics.get("inv_std"),
        new_mean=statistics.get("running_mean"),
        new_var=statistics.get("running_var"),
    )


def _problem(
    norm: Norm, request: OperationRequest, work: Workspace, axes: Sequence[int]
) -> Training:
    x, name = work.inputs["x"], request.output_names[0]
    return Training(
        norm,
        x=work.strided(work.view("x")),
        dy=_like_x(work, "dy"),
        result=work.output(name, float_result(request, x.dtype), x.shape),
        axes=tuple(sorted(axes)),
        acc=accumulator(request, x.dtype),
    )


def _of_batches(
    request: requests.BatchnormRequest | requests.BatchnormBackwardRequest,
    work: Workspace,
    channels: Channels,
) -> Training:
    axes = [axis for axis in range(len(work.inputs["x"].shape)) if axis != channels.axis]
    return replace(
        _problem(Norm.LAYER, request, work, axes),
        gamma=channels.read("gamma"),
        is_frozen=not request.training,
        running_mean=channels.read("running_mean"),
        running_var=channels.read("running_var"),
    )


def _with_weights(
    problem: Training,
    request: requests.WeightedRequest,
    work: Workspace,
    shape: Sequence[int],
    spread: Callable[[Descriptor], Descriptor],
) -> Training | None:
    """Adds dgamma and any dbeta, which `spread` broadcasts to the shape of x."""
    dgamma, *dbeta = (work.output(name, problem.acc, shape) for name in request.output_names[1:])
    if problem.x.size == 0:
        for gradient in (dgamma, *dbeta):
            fill(work.plan, gradient, 0)
        return None
    return replace(
        problem,
        epsilon=request.epsilon,
        dgamma=spread(dgamma),
        dbeta=spread(*dbeta) if dbeta else None,
    )


def _like_x(work: Workspace, field: str) -> Descriptor | None:
    if (given := work.inputs.get(field)) is None:
        return None
    if given.shape != (shape := work.inputs["x"].shape):
        message = f"{field} has shape {list(given.shape)}, but must have that of x, {list(shape)}"
        raise InvalidRequest(message, field=field)
    return work.strided(work.view(field))
