"""The results' types pass strict mypy in users' code, and are those of the real results."""

import asyncio
import inspect
import subprocess
import sys
from pathlib import Path
from typing import Any, get_args, get_origin

import pytest

from kernelserve import AsyncClient, Comparison, Description

pytest.importorskip("torch", reason="needs torch")
from tests.service.sdk import typed_usage

ROOT = Path(__file__).parents[3]

# No plugin, as in most projects. Reading all of torch would take a minute.
MYPY_INI = f"""
[mypy]
strict = True
mypy_path = {ROOT / "clients"}
follow_imports = silent
[mypy-torch.*]
follow_imports = skip
[mypy-torch,torch._C,torch._C._VariableFunctions,torch._tensor,torch.nn,torch.nn.parameter]
follow_imports = silent
"""


def test_users_code_passes_strict_mypy(tmp_path):
    (tmp_path / "mypy.ini").write_text(MYPY_INI)
    command = [sys.executable, "-m", "mypy", typed_usage.__file__]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def checked(value, stated):
    kind, arguments = get_origin(stated) or stated, get_args(stated)
    assert kind is Any or type(value) is kind
    if kind in (Description, Comparison):
        arguments = arguments or (typed_usage.Array,)
    elif kind is not tuple:
        return value
    if kind is not tuple or ... in arguments:
        arguments = arguments[:1] * len(value)
    for pair in zip(value, arguments, strict=True):
        checked(*pair)
    return value


@pytest.mark.parametrize("use", typed_usage.RUNNABLE)
def test_the_results_have_the_stated_types(use, cpu_ks, monkeypatch):
    async def with_async_client():
        async with AsyncClient(cpu_ks.url) as ks:
            await use(ks)

    monkeypatch.setattr(typed_usage, "assert_type", checked)
    asyncio.run(with_async_client()) if inspect.iscoroutinefunction(use) else use(cpu_ks)
