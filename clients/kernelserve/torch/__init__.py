"""Differentiable norms and softmax for PyTorch, which only this part of the SDK imports."""

from kernelserve.torch._functions import batchnorm, groupnorm, layernorm, rmsnorm, softmax
from kernelserve.torch._modules import offload

__all__ = ["batchnorm", "groupnorm", "layernorm", "offload", "rmsnorm", "softmax"]
