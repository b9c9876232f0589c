import pytest

from kernelserve_kernels.devices import open_device
from kernelserve_service.http.app import create_app
from kernelserve_service.node import Node
from kernelserve_service.settings import Settings


@pytest.fixture(scope="session")
def server(shared_server):
    """The run's cpu server, with default settings."""
    return shared_server("cpu")


@pytest.fixture
def app(cache_dir):
    """An application of the test's own, for `InProcess`."""
    node = Node(Settings(cache_dir=cache_dir), open_device("cpu", cache_dir))
    yield create_app(node, "in-process")
    node.close()
