"""Run a command with a HIP runtime and hiprtc that forward to an NVIDIA GPU. It needs no ROCm.

python -m tests.system.hip.over_cuda kernelserve check --device hip
"""

import os
import sys
from pathlib import Path

from cuda.pathfinder import load_nvidia_dynamic_lib

from tests.system.hip.launcher import HERE, build, launch, prepend


def environment(folder, base=os.environ):
    nvrtc = Path(load_nvidia_dynamic_lib("nvrtc").abs_path)
    runtime = folder / "lib" / "libamdhip64.so"
    build(runtime, (HERE / "over_cuda.cpp").read_text())
    runtime.with_name("libhiprtc.so").symlink_to(runtime)
    variables = {"ROCM_PATH": str(folder), "HIP_OVER_CUDA_NVRTC": str(nvrtc)}
    return variables | prepend("LD_LIBRARY_PATH", runtime.parent, nvrtc.parent, to=base)


if __name__ == "__main__":
    launch(environment, sys.argv[1:])
