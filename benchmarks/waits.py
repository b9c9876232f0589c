"""What a caller waits for, under several checkouts that take turns: each one's SDK and service.

python -m benchmarks.waits DEVICE . ../an-older-checkout
"""

import os
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from kernelserve import Client
from kernelserve_service import embedded

ROUNDS, CALLS = 15, 20
CASES = ("100 chained layernorms of (8, 768)", "the same with gamma and beta", "one of (1, 768)")


def calls(ks: Client) -> list[Callable[[], Any]]:
    x = np.random.default_rng(0).random((8, 768), np.float32)
    start, gamma, beta = map(ks.put, (x, np.ones(768, x.dtype), np.zeros(768, x.dtype)))

    def chain(*weights: Any) -> Any:
        batch = ks.batch()
        y: Any = start
        for _ in range(100):
            y = batch.layernorm(y, *weights)
        return batch.run(y)[0]

    # Normalizing again changes a row only by what epsilon took from its spread.
    for y in (chain(), chain(gamma, beta)):
        np.testing.assert_allclose(y, ks.layernorm(x), rtol=2e-4, atol=2e-4)
    return [chain, lambda: chain(gamma, beta), lambda: ks.layernorm(x[:1])]


def take_turns(device: str) -> None:
    """For each line of input, print each case's median time."""
    with embedded(device, log_level="info") as url, Client(url) as ks:
        cases = calls(ks)
        for _ in sys.stdin:
            times = (timeit.repeat(case, "gc.enable()", repeat=CALLS, number=1) for case in cases)
            print(*map(median, times), flush=True)


def start(device: str, checkout: str) -> "subprocess.Popen[str]":
    folders = [
        str(Path(checkout, folder).resolve()) for folder in ("clients", "kernels", "service")
    ]
    path = os.pathsep.join([*folders, os.environ.get("PYTHONPATH", "")])
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1}
    command, env = [sys.executable, "-P", __file__, device], os.environ | {"PYTHONPATH": path}
    return subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL, text=True, **pipes)


def turn(child: Any) -> list[float]:
    print(file=child.stdin)
    return [float(word) for word in child.stdout.readline().split()] or sys.exit(
        f"error: run {' '.join(child.args)} under that checkout to see why it failed"
    )


def compare(device: str, checkouts: list[str]) -> None:
    children = [start(device, checkout) for checkout in checkouts]
    ms = 1e3 * np.median([[turn(child) for child in children] for _ in range(ROUNDS)], axis=0)
    for child in children:
        child.communicate()
    print(f"| ms on {device} | {' | '.join(checkouts)} | First over last |")
    for case, row in zip(CASES, ms.T, strict=True):
        print(f"| {case} | {' | '.join(f'{each:.2f}' for each in row)} | {row[0] / row[-1]:.2f} |")


if __name__ == "__main__":
    device, *checkouts = sys.argv[1:] or sys.exit(__doc__)
    compare(device, checkouts) if checkouts else take_turns(device)
