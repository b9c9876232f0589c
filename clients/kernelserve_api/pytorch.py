"""CPU torch tensors as arrays and back, without copies, and without importing torch unasked."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest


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
    # torch will not hand NumPy a bfloat16, so its bits cross as integers.
    array: NDArray[Any] = (tensor.view(torch.int16) if dtype is DType.BFLOAT16 else tensor).numpy()
    return array.view(dtype.numpy)


def to_torch(array: NDArray[Any]) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == DType.BFLOAT16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
