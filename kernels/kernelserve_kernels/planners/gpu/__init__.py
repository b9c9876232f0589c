"""The planners for every device that runs the GPU kernels."""

from kernelserve_kernels.planners.gpu import normalizations, reductions  # noqa: F401
