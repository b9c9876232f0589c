import pytest

from kernelserve_kernels.jit.compilers.host import HostCompiler, find_toolchain
from tests.conformance.cpu.machines import Native


@pytest.fixture(scope="session")
def native(cache_dir):
    return Native(HostCompiler(find_toolchain()), cache_dir)
