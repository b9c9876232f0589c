import pytest


@pytest.fixture(scope="session")
def server(shared_server):
    """The run's cpu server, with default settings."""
    return shared_server("cpu")
