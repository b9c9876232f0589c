"""Joins an operation and its backward pass into one node of PyTorch's graph."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeAlias

import torch

from kernelserve._client.clients import Client
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.pytorch import is_torch
from kernelserve_api.requests import OPERATIONS
from kernelserve_api.requests.training import RUNNING

Tensor: TypeAlias = torch.Tensor
Fields: TypeAlias = dict[str, Any]

_DIFFERENTIABLE = ("x", "gamma", "beta", "residual")
_REFUSED = {
    "post": "has no backward pass: apply the functions to y in PyTorch",
    "quantize": "has no backward pass: use the client's own method",
    "keep": "would leave the results outside PyTorch: use the client's own method",
}
_FORWARD_ONLY = ("out_dtype", "instance")
"""A backward pass has these fields too, but they mean something else there."""


def check_client(ks: object) -> None:
    if not isinstance(ks, Client):
        message = f"ks: expected a Client, since PyTorch needs each result at once, got {brief(ks)}"
        raise InvalidRequest(message, field="ks")


def differentiable(ks: Client, operation: str, **fields: Any) -> Any:
    """What the client's method would give, on the device of x, and with a gradient."""
    if torch.compiler.is_dynamo_compiling():  # It would trace the whole SDK.
        return torch.compiler.disable(differentiable)(ks, operation, **fields)
    check_client(ks)
    _check_fields(fields)
    x, residual = fields["x"], fields.get("residual")
    if residual is not None:  # Under autocast, a 16-bit branch joins a float32 stream.
        dtype = torch.promote_types(x.dtype, residual.dtype)
        x = fields["x"] = x.to(dtype)
        fields["residual"] = residual.to(dtype)
    if operation == "softmax":  # PyTorch's own keeps y, so its callers may go on to change x.
        fields["x"] = x.clone()
    if operation != "batchnorm" and fields.get("out_dtype") is None and _autocast_widens(x):
        fields["out_dtype"] = torch.float32
    inputs = (fields.pop(name, None) for name in _DIFFERENTIABLE)
    on_host = [each if each is None else each.cpu() for each in inputs]
    y, *others = (each.to(x.device) for each in _Forward.apply(ks, operation, fields, *on_host))
    return (y, *others) if others else y


def _check_fields(fields: Fields) -> None:
    for name, reason in _REFUSED.items():
        if fields.get(name):
            raise InvalidRequest(f"{name} {reason}", field=name)
    for name in (*_DIFFERENTIABLE, *RUNNING):
        value: Any = fields.get(name)
        if value is None and name != "x":
            continue
        if not is_torch(value):
            raise InvalidRequest(f"{name}: expected a torch tensor, got {brief(value)}", field=name)
        if name in RUNNING and value.requires_grad:
            raise InvalidRequest(f"{name} has no gradient, so it must not require one", field=name)


def _autocast_widens(x: Tensor) -> bool:
    """On a GPU, autocast runs PyTorch's norms and softmax in float32. On the CPU it leaves them."""
    return not x.is_cpu and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)


def _run(ks: Client, operation: str, fields: Fields, **tensors: Tensor | None) -> Fields:
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    return dict(ks.run(OPERATIONS[operation](**fields | given)).outputs)


class _Forward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, ks: Client, operation: str, fields: Fields, *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        x, gamma, beta, residual = inputs
        running = {name: fields[name] for name in RUNNING if fields.get(name) is not None}
        # They are copied, since a later call may update them before this one's backward pass.
        fields = fields | {name: each.to("cpu", copy=True) for name, each in running.items()}
        outputs = _run(ks, operation, fields, x=x, gamma=gamma, beta=beta, residual=residual)
        for name in running.keys() & outputs:
            running[name].copy_(outputs.pop(name))

        backward = f"{operation}_backward"
        shared = OPERATIONS[backward].field_names.difference(_FORWARD_ONLY) & fields.keys()
        ctx.run = partial(_run, ks, backward, {name: fields[name] for name in shared})
        ctx.beta_shape = None if beta is None else beta.shape
        ctx.has_sum = "sum" in outputs
        ctx.save_for_backward(outputs.get("sum", x), gamma)
        ctx.mark_non_differentiable(*(outputs[name] for name in outputs.keys() - {"y", "sum"}))
        ctx.set_materialize_grads(False)  # An unused sum then sends no tensor of zeros.
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        dsum = others[-1] if ctx.has_sum else None
        dx, dgamma, dbeta = dsum, None, None
        if dy is not None:
            dx, dgamma, dbeta = _Backward.apply(
                ctx.run, ctx.beta_shape, *ctx.saved_tensors, dy, dsum
            )
        # Autograd converts each to its input's type.
        gradients = (None, None, None, dx, dgamma, dbeta, dx)
        pairs = zip(gradients, ctx.needs_input_grad, strict=True)
        return tuple(gradient if is_needed else None for gradient, is_needed in pairs)


class _Backward(torch.autograd.Function):  # type: ignore[misc]
    """A node of its own, so that any second derivative reaches it and fails.

    PyTorch's `once_differentiable` looks only at dy, and lets one by x pass as zero.
    """

    @staticmethod
    def forward(
        ctx: Any, run: Callable[..., Fields], beta_shape: torch.Size | None, *inputs: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        x, gamma, dy, dsum = inputs
        found = run(x=x, gamma=gamma, dy=dy, dsum=dsum)
        if beta_shape is not None and found["dbeta"].shape != beta_shape:
            # The service shapes dbeta as gamma, and this beta is broadcast in another way.
            found["dbeta"] = run(x=x, gamma=torch.ones(beta_shape, device="cpu"), dy=dy)["dbeta"]
        return found["dx"], found.get("dgamma"), found.get("dbeta")

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            "kernelserve.torch has no second derivative: to differentiate twice, use PyTorch's own "
            "operation for this layer"
        )
