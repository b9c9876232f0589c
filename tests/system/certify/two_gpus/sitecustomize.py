"""On `PYTHONPATH`, this gives the stand-in driver two GPUs, of which the first is dead."""

from ctypes import c_int

from kernelserve_kernels.devices import hip
from tests.system.hip.libraries import export, gpu
from tests.system.hip.pretend_gpu import PretendGpu

# The profiler reads twice the cache before each run. A real one is too much for the interpreter.
hip._INFINITY_CACHE_MIB.clear()
PretendGpu.cache_bytes = 16 << 10

export("hipGetDeviceCount", lambda: 2, result=c_int)
export("hipSetDevice", lambda number: gpu().activate(1 - number), c_int)
