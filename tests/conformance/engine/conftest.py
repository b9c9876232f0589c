import pytest

from kernelserve import Client
from kernelserve_kernels.engine import Engine
from tests.servers import DEVICES

# Nothing in the engine or its kernels depends on the wave size, so one simulator is enough.
_DEVICES = [name for name in DEVICES if name != "sim:32" or "sim:64" not in DEVICES]


@pytest.fixture(scope="session", params=_DEVICES)
def node_url(request, shared_server):
    return shared_server(request.param).url


@pytest.fixture(scope="session")
def node(node_url):
    with Client(node_url) as client:
        yield client


@pytest.fixture
def engine(cache_dir):
    """For what no reply shows, such as a plan's launches and a job's memory."""
    opened = Engine.open("cpu", cache_dir)
    yield opened
    opened.close()
