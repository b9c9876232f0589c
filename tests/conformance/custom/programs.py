"""The programs of `mistakes.hip`, each with what it should compute."""

import re
from pathlib import Path

from kernelserve import EvaluateRequest, Launch, Out, Random

SOURCE = Path(__file__).with_name("mistakes.hip").read_text()
MISTAKES = re.findall(r"\w+", re.search(r"enum Mistake {(.*?)}", SOURCE, re.S)[1].lower())
ROWS, LENGTH = 5, 1001


def job(operation="softmax", mistake="none", dtype="float32", spins=0, **fields):
    stored = "float" if dtype == "float32" else "__hip_bfloat16"
    kernel = "row_sums" if operation == "reduce" else f"{operation}<{stored}>"
    options = {"op": "add", "axes": 1} if operation == "reduce" else {}
    arguments = ["x", "y", LENGTH, MISTAKES.index(mistake), spins]
    usual = {
        "source": SOURCE,
        "inputs": {"x": Random((ROWS, LENGTH))},
        "outputs": {"y": Out((ROWS,) if options else (ROWS, LENGTH), dtype)},
        "launches": [Launch(kernel, grid=ROWS, block=128, args=arguments)],
        "expected": {"y": {"operation": operation, "x": {"ref": "x"}, **options}},
        "seed": 1,
        "trials": 2,
    }
    return EvaluateRequest(**usual | fields)


def spins_for(device):
    """Enough for a few seconds on a GPU, where a kernel must end by itself."""
    return (
        10**12
        if device["device"].startswith(("cpu", "sim")) or "stand-in" in device["model"]
        else 2 * 10**7
    )
