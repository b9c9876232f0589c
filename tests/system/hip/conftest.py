import subprocess
import sys
from functools import cache

import pytest

from tests.servers import ROCM_VARIABLES, clean_environment
from tests.system.hip import stand_in
from tests.system.hip.launcher import HERE


@pytest.fixture(scope="session")
def rocm(rocm_of):
    """For a test to which the version makes no difference."""
    return rocm_of(6)


@pytest.fixture(scope="session", params=ROCM_VARIABLES, ids="rocm{}".format)
def each_rocm(request, rocm_of):
    return rocm_of(request.param)


@pytest.fixture(scope="session")
def stand_in_for(tmp_path_factory, cache_dir, rocm_of):
    """Gives the variables that put a stand-in GPU of an architecture in a process."""

    @cache
    def variables(architecture, version=6):
        rocm = None if architecture.startswith("sm_") else rocm_of(version)["ROCM_PATH"]
        found = stand_in.environment(tmp_path_factory.mktemp("stand-in"), architecture, rocm)
        return found | {"KERNELSERVE_TEST_CACHE": cache_dir}

    return variables


@pytest.fixture(scope="session")
def gfx942(stand_in_for):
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
        return done.stdout + done.stderr if status else done.stdout

    return run


@pytest.fixture(scope="session")
def kernelserve(python):
    return lambda variables, *arguments, **options: python(
        variables, "-m", "kernelserve_service", *arguments, **options
    )
