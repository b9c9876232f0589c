"""CPU torch tensors as arrays and back, without copies, and without importing torch unasked."""

import sys
import warnings
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest

_INNER_PACKAGES = ("kernelserve", "kernelserve_api", "pydantic")

T = TypeVar("T", covariant=True)


class TorchTensor(Protocol[T]):
    """How a type checker knows a torch tensor, and `T`, its plain class.

    Where torch is not installed, `torch.Tensor` would be `Any`, and so would match every array.
    """

    def resolve_neg(self) -> T: ...


TorchT = TypeVar("TorchT", bound=TorchTensor[Any])


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def from_torch(tensor: Any) -> NDArray[Any]:
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu":
        raise InvalidRequest(f"the torch tensor is on {tensor.device}: pass tensor.cpu()")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidRequest("the torch tensor is sparse or nested: pass a dense one")
    dtype = DType.parse(tensor.dtype)
    tensor = tensor.detach().resolve_neg()
    if not dtype.is_in_numpy:  # torch will not hand it to NumPy, so its bits cross as integers
        tensor = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))
    array: NDArray[Any] = tensor.numpy()
    return array.view(dtype.numpy)


def warn_of_lost_gradient(tensor: Any) -> None:
    """If autograd is following the tensor, warn at the line that called the SDK."""
    if not (tensor.requires_grad and sys.modules["torch"].is_grad_enabled()):
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _INNER_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(
        "a tensor requires a gradient, but the client's own calls give none: use the functions of "
        "kernelserve.torch, or if no gradient is wanted, tensor.detach() or torch.no_grad()",
        stacklevel=level,
    )


def to_torch(array: NDArray[Any]) -> Any:
    torch, dtype = sys.modules["torch"], DType.of(array.dtype)
    if dtype.is_in_numpy:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype))
