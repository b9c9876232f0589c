"""The CPU's planners.

Lengths and strides are run-time arguments, so few kernels are compiled. The exceptions are the
width of a narrow matrix and the length of a row of a few whole vectors.
"""

from kernelserve_kernels.planners.cpu.normalizations import CpuNormalizations  # noqa: F401
from kernelserve_kernels.planners.cpu.reductions import CpuReductions  # noqa: F401
