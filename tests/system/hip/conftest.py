import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.servers import clean_environment
from tests.system.hip import stand_in
from tests.system.hip.launcher import HERE, prepend


@pytest.fixture(scope="session")
def rocm():
    """The variables that find the real ROCm."""
    if not (folder := os.environ.get("KERNELSERVE_TEST_ROCM")):
        pytest.skip("KERNELSERVE_TEST_ROCM does not name a ROCm installation, such as /opt/rocm")
    if not find_spec("rocm"):
        pytest.skip("hip-python is not installed")
    return {"ROCM_PATH": folder} | prepend("LD_LIBRARY_PATH", Path(folder, "lib"))


@pytest.fixture(scope="session")
def stand_in_for(tmp_path_factory, cache_dir):
    """Gives the variables that put a stand-in GPU of an architecture in a process."""

    @cache
    def variables(architecture):
        found = stand_in.environment(tmp_path_factory.mktemp("stand-in"), architecture)
        return found | {"KERNELSERVE_TEST_CACHE": cache_dir}

    return variables


@pytest.fixture(scope="session")
def gfx942(rocm, stand_in_for):
    return stand_in_for("gfx942:sramecc+:xnack-")


@pytest.fixture(scope="session")
def python(cache_dir):
    """Runs Python with some variables, and gives what it printed."""
    # An inner pytest needs no plug-in, and would spend seconds on importing them.
    always = {"KERNELSERVE_TEST_CACHE": cache_dir, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}

    def run(variables, *arguments, status=0):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=HERE.parents[2],
            env=clean_environment(always | variables),
            capture_output=True,
            text=True,
            timeout=3600,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    return run


@pytest.fixture(scope="session")
def kernelserve(python):
    return lambda variables, *arguments, **options: python(
        variables, "-m", "kernelserve_service", *arguments, **options
    )
