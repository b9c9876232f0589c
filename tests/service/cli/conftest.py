from typing import NamedTuple

import pytest
from typer.testing import CliRunner

from kernelserve import KernelServeError
from kernelserve_cli import build_app


class Program(NamedTuple):
    """The command line, in this process, calling a real service."""

    app: object
    url: str

    def __call__(self, line, stdin=None):
        environment = {"KERNELSERVE_URL": self.url, "KERNELSERVE_TOKEN": None}
        done = CliRunner().invoke(self.app, line, stdin, environment, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.output

    def refusal(self, line):
        with pytest.raises(KernelServeError) as refused:
            self(line)
        return str(refused.value)


@pytest.fixture(scope="session")
def program(cpu_url):
    return Program(build_app(), cpu_url)


@pytest.fixture
def cli(program, tmp_path, monkeypatch):
    """The program, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return program
