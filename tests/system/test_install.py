"""The plain install serves, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.servers import Server

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(
    not os.environ.get("KERNELSERVE_TEST_INSTALL"),
    reason="it downloads every requirement: set KERNELSERVE_TEST_INSTALL=1",
)


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def from_wheel(folder):
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("kernelserve-*.whl"))


def from_git(_):
    return f"git+file://localhost{ROOT}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_an_install_without_extras_serves(source, tmp_path, monkeypatch):
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    pip("--python", python, "install", "--no-compile", source(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(sys, "executable", str(python))

    request = {"x": [[1, 5, 2], [7, 0, 7]], "op": "MAX", "axes": [1], "indices": 1}
    with Server(cache_dir=tmp_path / "cache") as server:
        reply = httpx.post(f"{server.url}/v1/reduce", json=request, timeout=60)  # it compiles
    assert reply.json()["outputs"] == {
        "y": {"dtype": "float64", "shape": [2], "data": [5.0, 7.0]},
        "indices": {"dtype": "int32", "shape": [2], "data": [1, 0]},
    }
    assert (tmp_path / "venv" / "bin" / "kernelserve").exists()
