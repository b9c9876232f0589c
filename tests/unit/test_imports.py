"""The rules of the layout that import-linter's contracts, in pyproject.toml, cannot state."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = {
    marker.parent.name: marker.parent
    for folder in ("clients", "kernels", "service")
    for marker in sorted((ROOT / folder).glob("*/__init__.py"))
} | {"benchmarks": ROOT / "benchmarks"}


def imports(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("package", PACKAGES)
def test_no_package_imports_anothers_underscore_names(package):
    found = list(imports(PACKAGES[package]))
    assert found
    foreign = [(path, name) for path, name in found if not name.startswith(f"{package}.")]
    assert [(path, name) for path, name in foreign if re.search(r"\._(?!_\w+__$)", name)] == []


@pytest.mark.parametrize("package", ["kernelserve_kernels", "kernelserve_service"])
def test_at_most_five_modules_stand_loose(package):
    loose = [path.name for path in PACKAGES[package].glob("*.py")]
    assert 0 < len(loose) <= 5, loose
