"""Both packages do their jobs, away from the checkout."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.servers import Server, clean_environment
from tests.service.cli.test_commands import process
from tests.system.manual import programs

PYTHON = sys.executable  # It has pip. `install` points sys.executable elsewhere.
ROOT = Path(__file__).parents[2]
CLIENTS = ROOT / "clients"
GIT_URL = f"git+file://localhost{ROOT}"
SDK_FOLDERS = ("kernelserve/", "kernelserve_api/")

COMPILE_WITH_NVRTC = """
from kernelserve_kernels.jit.compilers.nvrtc import NvrtcCompiler
assert NvrtcCompiler("sm_90").compile('extern "C" __global__ void kernel() {}')
"""

FIND_THE_SERVICE = """
from importlib.util import find_spec
print(find_spec("kernelserve_service"), find_spec("fastapi"))
"""

pytestmark = pytest.mark.skipif(
    not os.environ.get("KERNELSERVE_TEST_INSTALL"),
    reason="it downloads every requirement: set KERNELSERVE_TEST_INSTALL=1",
)


def pip(*arguments):
    subprocess.run([PYTHON, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def lowest(bounds):
    """What those releases require in turn is the newest that they allow, as a user would get."""
    assert all(">=" in line for line in bounds)
    if sys.version_info >= (3, 12):  # The lowest releases are Python 3.11's.
        return bounds
    return [line.replace(">=", "==", 1) for line in bounds]


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """The whole package's, and the SDK's."""
    folder = tmp_path_factory.mktemp("wheels")
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT, CLIENTS)
    return [next(folder.glob(f"{name}-*.whl")) for name in ("kernelserve", "kernelserve_client")]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a new environment, which the test's servers and commands then use."""

    def install(*requirements):
        venv = tmp_path / "venv"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        pip("--python", venv / "bin/python", "install", "--no-compile", *requirements)
        monkeypatch.chdir(tmp_path)
        monkeypatch.delenv("PYTHONPATH", raising=False)
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        monkeypatch.setattr(sys, "executable", str(venv / "bin/python"))

    return install


def test_an_install_from_git_without_extras_serves(install, tmp_path):
    install(GIT_URL)
    request = {"x": [[1, 5, 2], [7, 0, 7]], "op": "MAX", "axes": [1], "indices": 1}
    with Server(cache_dir=tmp_path / "cache") as server:
        reply = httpx.post(f"{server.url}/v1/reduce", json=request, timeout=60)  # it compiles
    assert reply.json()["outputs"] == {
        "y": {"dtype": "float64", "shape": [2], "data": [5.0, 7.0]},
        "indices": {"dtype": "int32", "shape": [2], "data": [1, 0]},
    }
    assert (tmp_path / "venv" / "bin" / "kernelserve").exists()


def test_a_wheel_works_with_the_lowest_release_of_each_requirement(install, start_server, wheels):
    extras = project(ROOT)["optional-dependencies"]
    install(wheels[0], *lowest(project(ROOT)["dependencies"] + extras["cpu"] + extras["cuda"]))
    subprocess.run([sys.executable, "-c", COMPILE_WITH_NVRTC], check=True)
    server = start_server(env={"PATH": "", "CXX": ""})  # so that ziglang compiles
    for path in ("/openapi.json", "/metrics", "/v1/cache"):
        httpx.get(server.url + path, timeout=60).raise_for_status()
    for line, status, expected in [
        ("reduce --help", 0, "--nan-propagation"),
        ("show", 2, "Missing argument"),
        ("check --quick softmax", 0, " 0 failed"),
    ]:
        done = process(line, input="[1, 5]", env={"KERNELSERVE_URL": server.url})
        assert done.returncode == status, done.stdout + done.stderr
        assert expected in done.stdout + done.stderr


def test_both_wheels_ship_the_same_sdk_and_neither_needs_the_other(wheels):
    def sdk_files(wheel):
        with zipfile.ZipFile(wheel) as archive:
            names = (n for n in archive.namelist() if n.startswith(SDK_FOLDERS))
            return {name: archive.read(name) for name in names}

    with_service, alone = map(sdk_files, wheels)
    assert with_service == alone
    assert {"kernelserve/py.typed", "kernelserve/__init__.pyi"} <= alone.keys()
    whole, client = project(ROOT), project(CLIENTS)
    assert (whole["version"], whole["requires-python"]) == (
        client["version"],
        client["requires-python"],
    )
    assert set(client["dependencies"]) < set(whole["dependencies"])
    assert not any("kernelserve" in line for line in whole["dependencies"])


def test_the_sdk_alone_calls_a_service_from_a_wheel_and_from_git(cpu_url, install, wheels):
    (example,) = programs(CLIENTS / "README.md", "python")

    def run_example():
        command = [sys.executable, "-c", example + FIND_THE_SERVICE]
        env = clean_environment({"KERNELSERVE_URL": cpu_url})
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.stdout == "[5. 7.] [1 0]\nNone None\n", done.stderr

    install(wheels[1], *lowest(project(CLIENTS)["dependencies"]))
    run_example()
    pip("--python", sys.executable, "uninstall", "--yes", "kernelserve-client")
    pip("--python", sys.executable, "install", f"{GIT_URL}#subdirectory=clients")
    run_example()
