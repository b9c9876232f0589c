"""Makes a model's own modules run on the service."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn

from kernelserve._client.clients import Client
from kernelserve.torch._autograd import Tensor, check_client
from kernelserve.torch._functions import batchnorm, groupnorm, layernorm, rmsnorm, softmax
from kernelserve_api.errors import InvalidRequest, brief


def offload(model: nn.Module, ks: Client) -> int:
    """Make a model's norms and softmaxes run on the service. Returns how many it changed.

    A module is left alone if it has a `forward` of its own, or already runs through `ks`.
    """
    if not isinstance(model, nn.Module):
        message = f"model: expected a torch.nn.Module, got {brief(model)}"
        raise InvalidRequest(message, field="model")
    check_client(ks)
    changed = 0
    for module in model.modules():
        current = getattr(getattr(module, "forward", None), "__func__", None)
        run = current.run if isinstance(current, _Offloaded) else _REPLACEMENTS.get(current)
        if run and (forward := _Offloaded(run, ks)) != current:
            module.forward = MethodType(forward, module)
            changed += 1
        if isinstance(module, nn.TransformerEncoderLayer):
            # This only selects the fused path for inference, which never calls the layer's norms.
            module.activation_relu_or_gelu = 0
    return changed


@dataclass(frozen=True)
class _Offloaded:
    """A module's `forward`. As a bound method it follows a deep copy, which shares the client."""

    run: Callable[..., Tensor]
    ks: Client

    # A method is pickled by its name, so a model that is loaded again has PyTorch's own.
    __name__ = "forward"

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        return self.run(self.ks, module, *args, **kwargs)


def _layernorm(ks: Client, module: nn.LayerNorm, input: Tensor) -> Tensor:
    # For inference, nn.TransformerEncoder makes a nested tensor of a padded batch.
    if input.is_nested and input.layout == torch.strided:
        return torch.nested.as_nested_tensor([_layernorm(ks, module, x) for x in input.unbind()])
    return layernorm(ks, input, module.weight, module.bias, _last_axes(module, input), module.eps)


def _rmsnorm(ks: Client, module: nn.RMSNorm, x: Tensor) -> Tensor:
    default = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    epsilon = default if module.eps is None else module.eps
    return rmsnorm(ks, x, module.weight, _last_axes(module, x), epsilon)


def _last_axes(module: nn.LayerNorm | nn.RMSNorm, x: Tensor) -> range:
    shape = tuple(module.normalized_shape)
    if x.shape[-len(shape) :] != shape:  # Without weights, the service could not tell.
        raise RuntimeError(
            f"normalized_shape is {list(shape)}, but the input has shape {list(x.shape)}"
        )
    return range(-len(shape), 0)


def _groupnorm(ks: Client, module: nn.GroupNorm, input: Tensor) -> Tensor:
    return groupnorm(ks, input, module.num_groups, module.weight, module.bias, module.eps)


def _batchnorm(ks: Client, module: nn.BatchNorm1d, input: Tensor) -> Tensor:
    module._check_input_dim(input)
    mean, var, momentum = module.running_mean, module.running_var, module.momentum
    if module.training and not module.track_running_stats:
        mean = var = None
    elif module.training and module.num_batches_tracked is not None:
        count = module.num_batches_tracked.add_(1)
        momentum = 1 / int(count) if momentum is None else momentum
    if training := module.training or mean is None:
        nn.functional._verify_batch_size(input.shape)
    weights = module.weight, module.bias
    return batchnorm(ks, input, *weights, mean, var, training, momentum or 0, module.eps)


def _softmax(ks: Client, module: nn.Softmax | nn.LogSoftmax, input: Tensor) -> Tensor:
    dim, log = module.dim, isinstance(module, nn.LogSoftmax)
    if dim is None:
        name = "log_softmax" if log else "softmax"
        dim = nn.functional._get_softmax_dim(name, input.ndim, stacklevel=6)
    return softmax(ks, input, dim, log) if input.ndim else softmax(ks, input[None], dim, log)[0]


# By method, not by class: that takes in lazy modules, and leaves out subclasses that override it.
_REPLACEMENTS: dict[object, Callable[..., Tensor]] = {
    nn.LayerNorm.forward: _layernorm,
    nn.RMSNorm.forward: _rmsnorm,
    nn.GroupNorm.forward: _groupnorm,
    nn.BatchNorm1d.forward: _batchnorm,  # which 2d and 3d share
    nn.Softmax.forward: _softmax,
    nn.LogSoftmax.forward: _softmax,
}
