"""Servers and clients that the whole run shares."""

import gc
import os
import sys
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from kernelserve import Client
from tests.servers import DEVICES, HAS_LANDLOCK, ROCM_VARIABLES, Server
from tests.system.hip.launcher import prepend


@pytest.fixture(scope="session", autouse=True)
def same_examples_in_any_order():
    """Even derandomized, Hypothesis draws on the literals of each module imported so far."""
    if providers := sys.modules.get("hypothesis.internal.conjecture.providers"):
        providers.is_local_module_file = lambda path: False


@pytest.fixture
def no_collector():
    """So that whatever is left in a reference cycle stays there, to be noticed."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    """One kernel cache for the run, so that each kernel is compiled once."""
    if chosen := os.environ.get("KERNELSERVE_TEST_CACHE"):
        return Path(chosen)
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernel-cache"


@pytest.fixture(scope="session")
def shared_server(cache_dir):
    """Gives the run's server for a device, and starts it on first use."""
    with ExitStack() as servers:
        flags = {"cache_dir": cache_dir, "allow_kernels": HAS_LANDLOCK or None}
        yield cache(lambda name: servers.enter_context(Server(device=name, **flags)))


@pytest.fixture
def start_server(cache_dir):
    """Starts servers with flags of the test's own, and stops them after it."""
    defaults = {"device": "cpu", "cache_dir": cache_dir}
    with ExitStack() as servers:
        yield lambda **flags: servers.enter_context(Server(**defaults | flags))


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def url(shared_server, device):
    return shared_server(device).url


@pytest.fixture(scope="session")
def ks(url):
    with Client(url) as client:
        yield client


@pytest.fixture(scope="session")
def cpu_url(shared_server):
    return shared_server("cpu").url


@pytest.fixture(scope="session")
def cpu_ks(cpu_url):
    with Client(cpu_url) as client:
        yield client


@pytest.fixture(scope="session")
def rocm_of():
    """Gives the variables that find a version of the real ROCm. Only 7 knows gfx950."""

    def variables(version):
        name = ROCM_VARIABLES[version]
        if not (folder := os.environ.get(name)):
            pytest.skip(f"{name} names no ROCm: `scripts/install-rocm {version}` installs one")
        if not find_spec("rocm"):
            pytest.skip("hip-python is not installed")
        found = {"ROCM_PATH": folder, "KERNELSERVE_TEST_ROCM": folder}
        return found | prepend("LD_LIBRARY_PATH", Path(folder, "lib"))

    return variables
