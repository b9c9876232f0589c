"""Run a command on a stand-in GPU: the real bindings and compiler, over software.

    export KERNELSERVE_TEST_ROCM=/path/to/rocm
    python -m tests.system.hip.stand_in kernelserve check --device hip

STAND_IN_ARCH chooses the GPU: an AMD architecture, or sm_90 for a stand-in CUDA driver.
"""

import json
import os
import sys
from pathlib import Path

from tests.system.hip.launcher import HERE, build, launch, prepend
from tests.system.hip.libraries import CALLBACKS

DEFAULT_ARCHITECTURE = "gfx942:sramecc+:xnack-"


def environment(folder, architecture=None, rocm=None):
    architecture = architecture or os.environ.get("STAND_IN_ARCH", DEFAULT_ARCHITECTURE)
    variables = {"STAND_IN_ARCH": architecture} | prepend("PYTHONPATH", HERE.parents[2])
    libraries = folder / "lib"
    if architecture.startswith("sm_"):
        build(libraries / "libcuda.so.1", _exports("cu"))
        return variables | prepend("LD_LIBRARY_PATH", libraries)
    rocm = Path(rocm or os.environ.get("KERNELSERVE_TEST_ROCM", "/opt/rocm"), "lib")
    build(libraries / "libamdhip64.so", _exports("hip"))
    variables |= {"ROCM_PATH": str(folder), "STAND_IN_REAL_RUNTIME": str(rocm / "libamdhip64.so")}
    (libraries / "variables.json").write_text(json.dumps(variables))
    return (
        variables | {"GPU_STAND_IN": str(libraries)} | prepend("LD_LIBRARY_PATH", libraries, rocm)
    )


def _exports(prefix):
    exports = (f"EXPORT({name})" for name in CALLBACKS if name.startswith(prefix))
    return "\n".join([(HERE / "trampoline.h").read_text(), *exports])


if __name__ == "__main__":
    launch(environment, sys.argv[1:])
