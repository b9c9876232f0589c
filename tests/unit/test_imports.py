"""Imports point one way: service to kernels and clients, and kernels to the shared models."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HTTP = ("httpx", "fastapi", "starlette", "uvicorn")
SDK_ONLY = ("kernelserve._client", "kernelserve._transport", "kernelserve_api.formats")


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("clients", ("kernelserve_kernels", "kernelserve_service", "fastapi", "torch")),
        (
            "kernels",
            ("kernelserve_service", "kernelserve.Client", "kernelserve.Async", *SDK_ONLY, *HTTP),
        ),
    ],
)
def test_direction(folder, forbidden):
    found = list(imports(folder))
    assert found
    assert [(path, name) for path, name in found if name.startswith(forbidden)] == []


def test_importing_the_sdk_loads_no_other_part():
    program = "import sys, kernelserve; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "kernelserve" in loaded
    assert not loaded & {"kernelserve_kernels", "kernelserve_service", "fastapi", "torch"}
