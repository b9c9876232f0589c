"""The `training` cases: their right answers, and the peers' spelling.

A peer's forward pass runs once, untimed. Its backward pass then has whatever it saved.
"""

import importlib
from collections.abc import Callable
from functools import partial
from math import prod

import torch

from benchmarks.kernels.cases import EPSILON, GROUPS, Bounded, Case, Tensor, Tensors


def expected(case: Case, inputs: Tensors) -> Bounded:
    if case.work == "softmax_backward":
        y, dy = inputs["x"].double().softmax(-1), inputs["dy"].double()
        dx = y * (dy - (y * dy).sum(-1, keepdim=True))
        return {"dx": (dx, y * (4e-5 * dy.abs().amax(-1, keepdim=True)))}

    # Every norm as five axes: samples, positions, groups, a group's channels, more positions.
    (axis,), groups = case.axes, GROUPS if case.work == "groupnorm_backward" else 1
    channels = (groups, case.length // groups)
    shape = (case.shape[0], prod(case.shape[1:axis]), *channels, -1)
    of_a_channel = (0, 1, 4)
    of_a_slice = of_a_channel if case.work.startswith("batchnorm") else (1, 3, 4)
    mean = partial(torch.mean, dim=of_a_slice, keepdim=True)
    is_centred = case.work != "rmsnorm_backward"

    x, gamma = inputs["x"].double().view(shape), inputs["gamma"].double().view(*channels, 1)
    x = x - mean(x) if is_centred else x
    inv_std = (mean(x.square()) + EPSILON).rsqrt()
    h = x * inv_std
    reach = h.abs() + 1
    if not case.is_backward:
        beta = inputs["beta"].double().view_as(gamma)
        return {"y": (h * gamma + beta, reach * (2e-5 * gamma.abs()) + 2.0**-23 * beta.abs())}

    dy = inputs["dy"].double().view(shape)
    g = dy * gamma
    dx = inv_std * ((g - mean(g) if is_centred else g) - h * mean(g * h))
    return {
        "dx": (dx, reach * (4e-5 * inv_std * g.abs().amax(of_a_slice, keepdim=True))),
        "dgamma": ((dy * h).sum(of_a_channel), 4e-5 * (dy.abs() * reach).sum(of_a_channel)),
        "dbeta": (dy.sum(of_a_channel), 4e-5 * dy.abs().sum(of_a_channel)),
    }


def set_up(
    forward: Callable[[Case, Tensors], Tensor], case: Case, inputs: Tensors
) -> Callable[[], Tensors]:
    """The work of a peer that has this differentiable forward pass."""
    leaves = {name: tensor.detach() for name, tensor in inputs.items() if name != "dy"}
    if case.work.startswith(("layernorm", "groupnorm", "batchnorm")):
        leaves.setdefault("beta", torch.zeros_like(leaves["gamma"]))
    if case.work.startswith("batchnorm"):  # cuDNN takes only float32 weights.
        leaves |= {name: leaves[name].float() for name in ("gamma", "beta")}
    if not case.is_backward:
        return lambda: {"y": forward(case, leaves)}

    wanted = [leaf.requires_grad_() for leaf in leaves.values()]
    # Liger's rmsnorm writes dx over dy.
    y, dy = forward(case, leaves), inputs["dy"].clone()

    def backward() -> Tensors:
        # Waking autograd's own thread could take longer than the GPU is made to wait.
        with torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd.grad(y, wanted, dy, retain_graph=True)
        return {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}

    return backward


def by_torch(case: Case, inputs: Tensors) -> Tensor:
    functional, gamma, beta = torch.nn.functional, inputs.get("gamma"), inputs.get("beta")
    x = inputs["x"].movedim(case.axes[0], 1)
    match case.work:
        case "layernorm_backward":
            return functional.layer_norm(x, x.shape[1:], gamma, beta, EPSILON)
        case "rmsnorm_backward":
            return functional.rms_norm(x, x.shape[1:], gamma, EPSILON)
        case "softmax_backward":
            return x.softmax(-1)
        case "groupnorm_backward":
            y = functional.group_norm(x, GROUPS, gamma, beta, EPSILON)
        case _:
            y = functional.batch_norm(x, None, None, gamma, beta, training=True, eps=EPSILON)
    # Unless y is laid out as dy is, torch.compile copies dy before its backward pass.
    return y.movedim(1, case.axes[0]).contiguous()


def by_liger(case: Case, inputs: Tensors) -> Tensor:
    ops = importlib.import_module("liger_kernel.ops")
    x, gamma, beta = inputs["x"], inputs.get("gamma"), inputs.get("beta")
    match case.work:
        case "layernorm_backward":
            return ops.LigerLayerNormFunction.apply(x, gamma, beta, EPSILON)
        case "rmsnorm_backward":
            return ops.LigerRMSNormFunction.apply(x, gamma, EPSILON)
        case "softmax_backward":
            return ops.LigerSoftmaxFunction.apply(x)
    x = x.movedim(case.axes[0], 1)
    y = ops.LigerGroupNormFunction.apply(x, gamma, beta, case.length, GROUPS, EPSILON)
    return y.movedim(1, case.axes[0])
