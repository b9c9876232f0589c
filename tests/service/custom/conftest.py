import pytest

from tests.servers import ROCM_VARIABLES, Server


@pytest.fixture(scope="session", params=ROCM_VARIABLES, ids="rocm{}".format)
def with_rocm(request, rocm_of, cache_dir):
    """A client of a node that has AMD's compiler, and no GPU."""
    flags = {"device": "cpu", "cache_dir": cache_dir, "allow_kernels": True}
    with Server(env=rocm_of(request.param), **flags) as server, server.client() as client:
        yield client


@pytest.fixture(scope="session")
def with_nvrtc(cpu_ks):
    pytest.importorskip("cuda.bindings", reason="the cuda extra is not installed")
    return cpu_ks
