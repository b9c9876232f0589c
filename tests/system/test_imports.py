"""Imports point one way. The contracts that say which way are in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_contracts_are_kept():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_importing_the_sdk_loads_no_other_part():
    program = "import sys, kernelserve; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "kernelserve" in loaded
    assert not loaded & {"kernelserve_kernels", "kernelserve_service", "fastapi", "torch"}
