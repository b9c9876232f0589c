"""What `torch.save` writes. Only commands read it, and only as weights: never as any pickle."""

import re
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.operands import Array
from kernelserve_api.pytorch import from_torch, is_torch
from kernelserve_cli.tensor_files.entries import Entries, LazyTensor

SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")

MAX_NAMES = 1 << 20
"""Of tensors and containers. Shared containers can give a small file any number."""

_BYTES_PER_MAPPING = 128 << 20
"""A mapping keeps each page that was read, and a new one means unpickling again."""


def read_entries(path: str, *, can_map: bool) -> Entries:
    """The format before PyTorch 1.6 cannot be mapped, and is read whole."""
    tensors, used_bytes = _load(path, can_map), 0

    def load(name: str) -> Array:
        nonlocal tensors, used_bytes
        if can_map and used_bytes > _BYTES_PER_MAPPING:
            tensors, used_bytes = _load(path, can_map), 0
        array = from_torch(tensors[name])
        used_bytes += array.nbytes
        return array

    return {name: LazyTensor(partial(load, name), _stated(t)) for name, t in tensors.items()}


def _stated(tensor: Any) -> tuple[str, tuple[int, ...]] | None:
    dtype = str(tensor.dtype).removeprefix("torch.")
    is_plain = str(tensor.layout) == "torch.strided" and not (tensor.is_nested or tensor.is_meta)
    return (dtype, tuple(tensor.shape)) if is_plain else None


def _load(path: str, can_map: bool) -> dict[str, Any]:
    try:
        torch = import_module("torch")
    except ImportError:
        raise InvalidRequest("reading a PyTorch file needs PyTorch: pip install torch") from None
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except Exception as error:  # a damaged pickle can raise anything
        raise InvalidRequest(_cause(error)) from None
    tensors: dict[str, Any] = {}
    for visited, (name, value) in enumerate(_walk(saved, (), ())):
        if visited == MAX_NAMES:
            raise InvalidRequest(f"it is over the limit of {MAX_NAMES} tensors and containers")
        if is_torch(value) and tensors.setdefault(name, value) is not value:
            raise InvalidRequest(f"two of its tensors are both named {brief(name)}")
    return tensors


def _cause(error: Exception) -> str:
    """Without PyTorch's advice, which is to turn the protection off."""
    message = str(error)
    if named := re.search(r"GLOBAL ([\w.]+)|(TorchScript)", message):
        return (
            f"it holds pickled code or objects ({named[1] or named[2]}), which are never loaded: "
            "save only tensors, as in torch.save(model.state_dict(), ...)"
        )
    detail = message.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    return f"PyTorch cannot read it as weights: {detail or type(error).__name__}"


def _walk(value: Any, keys: tuple[str, ...], parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """Each tensor and container, named by the keys that lead to it. One may hold itself."""
    is_container = isinstance(value, Mapping | list | tuple) and id(value) not in parents
    if is_container or is_torch(value):
        yield ".".join(keys), value
    if is_container:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(item, (*keys, str(key)), (*parents, id(value)))
