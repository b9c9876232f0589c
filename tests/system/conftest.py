from functools import partial

import pytest

from tests.system import manual


@pytest.fixture
def run_example(cpu_url, cache_dir, tmp_path):
    return partial(manual.run_example, url=cpu_url, cache_dir=cache_dir, folder=tmp_path)
