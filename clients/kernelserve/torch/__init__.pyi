# Written by scripts/write_stubs.py. Do not edit.
# mypy: disable-error-code="override, overload-overlap"

from kernelserve.torch._functions import batchnorm as _batchnorm, groupnorm, layernorm as _layernorm, rmsnorm as _rmsnorm, softmax
from kernelserve.torch._modules import offload
__all__ = ['batchnorm', 'groupnorm', 'layernorm', 'offload', 'rmsnorm', 'softmax']

from typing import Any, Literal, TypedDict, Unpack, overload

from numpy.typing import DTypeLike
from torch import Tensor

from kernelserve._client.clients import Client
from kernelserve._client.operations import AxesLike
from kernelserve_api.instances import LayernormInstance
from kernelserve_api.replies import Instance

_Layernorm = TypedDict('_Layernorm', {'out_dtype': DTypeLike | None, 'acc_dtype': DTypeLike | None, 'fast': bool, 'instance': str | Instance | LayernormInstance | None}, total=False)
@overload
def layernorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., beta: Tensor | None = ..., axes: AxesLike = ..., epsilon: float | None = ..., *, stats: Literal[False] | None = ..., residual: None = ..., **options: Unpack[_Layernorm]) -> Tensor: ...
@overload
def layernorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., beta: Tensor | None = ..., axes: AxesLike = ..., epsilon: float | None = ..., *, stats: Literal[False] | None = ..., residual: Tensor = ..., **options: Unpack[_Layernorm]) -> tuple[Tensor, Tensor]: ...
@overload
def layernorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., beta: Tensor | None = ..., axes: AxesLike = ..., epsilon: float | None = ..., *, stats: Literal[True] = ..., residual: None = ..., **options: Unpack[_Layernorm]) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def layernorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., beta: Tensor | None = ..., axes: AxesLike = ..., epsilon: float | None = ..., *, stats: Literal[True] = ..., residual: Tensor = ..., **options: Unpack[_Layernorm]) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
@overload
def layernorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., beta: Tensor | None = ..., axes: AxesLike = ..., epsilon: float | None = ..., *, stats: bool = ..., residual: None = ..., **options: Unpack[_Layernorm]) -> Any: ...
@overload
def layernorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., beta: Tensor | None = ..., axes: AxesLike = ..., epsilon: float | None = ..., *, stats: bool = ..., residual: Tensor = ..., **options: Unpack[_Layernorm]) -> Any: ...
_Rmsnorm = TypedDict('_Rmsnorm', {'out_dtype': DTypeLike | None, 'acc_dtype': DTypeLike | None, 'fast': bool, 'instance': str | Instance | LayernormInstance | None}, total=False)
@overload
def rmsnorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., axes: AxesLike = ..., epsilon: float | None = ..., *, stats: Literal[False] | None = ..., residual: None = ..., **options: Unpack[_Rmsnorm]) -> Tensor: ...
@overload
def rmsnorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., axes: AxesLike = ..., epsilon: float | None = ..., *, stats: Literal[False] | None = ..., residual: Tensor = ..., **options: Unpack[_Rmsnorm]) -> tuple[Tensor, Tensor]: ...
@overload
def rmsnorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., axes: AxesLike = ..., epsilon: float | None = ..., *, stats: Literal[True] = ..., residual: None = ..., **options: Unpack[_Rmsnorm]) -> tuple[Tensor, Tensor]: ...
@overload
def rmsnorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., axes: AxesLike = ..., epsilon: float | None = ..., *, stats: Literal[True] = ..., residual: Tensor = ..., **options: Unpack[_Rmsnorm]) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def rmsnorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., axes: AxesLike = ..., epsilon: float | None = ..., *, stats: bool = ..., residual: None = ..., **options: Unpack[_Rmsnorm]) -> Any: ...
@overload
def rmsnorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., axes: AxesLike = ..., epsilon: float | None = ..., *, stats: bool = ..., residual: Tensor = ..., **options: Unpack[_Rmsnorm]) -> Any: ...
_Batchnorm = TypedDict('_Batchnorm', {'out_dtype': DTypeLike | None, 'acc_dtype': DTypeLike | None, 'fast': bool, 'instance': str | Instance | LayernormInstance | None}, total=False)
@overload
def batchnorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., beta: Tensor | None = ..., running_mean: Tensor | None = ..., running_var: Tensor | None = ..., training: bool | None = ..., momentum: float | None = ..., epsilon: float | None = ..., channel_axis: int | None = ..., *, stats: Literal[False] | None = ..., **options: Unpack[_Batchnorm]) -> Tensor: ...
@overload
def batchnorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., beta: Tensor | None = ..., running_mean: Tensor | None = ..., running_var: Tensor | None = ..., training: bool | None = ..., momentum: float | None = ..., epsilon: float | None = ..., channel_axis: int | None = ..., *, stats: Literal[True] = ..., **options: Unpack[_Batchnorm]) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def batchnorm(ks: Client, x: Tensor, gamma: Tensor | None = ..., beta: Tensor | None = ..., running_mean: Tensor | None = ..., running_var: Tensor | None = ..., training: bool | None = ..., momentum: float | None = ..., epsilon: float | None = ..., channel_axis: int | None = ..., *, stats: bool = ..., **options: Unpack[_Batchnorm]) -> Any: ...
