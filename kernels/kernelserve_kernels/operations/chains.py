"""Until the norms have moved on."""

from kernelserve_kernels.ir.arithmetic import chain

__all__ = ["chain"]
