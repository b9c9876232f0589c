"""Planners turn problems into launches. Importing a planner's module registers it."""

from kernelserve_kernels.planners import cpu, distributions, elementwise, gpu, training  # noqa: F401
