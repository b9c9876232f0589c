"""Peak resident memory of a fresh client and a fresh service, around one large request."""

import multiprocessing
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.wire import servers
from benchmarks.wire.round_trips import activations, check_layernorm
from kernelserve import Client

ROW_LENGTH = 4096


def peaks(device: str, mebibytes: int) -> dict[str, float]:
    """Each side's peak above idle, as a multiple of input plus output."""
    spawn = multiprocessing.get_context("spawn")
    with servers.kernelserve(device) as service, ProcessPoolExecutor(1, spawn) as client:
        return client.submit(_measure, service, (mebibytes << 20) // (4 * ROW_LENGTH)).result()


def _measure(service: servers.Service, rows: int) -> dict[str, float]:
    with Client(service.url) as ks:
        ks.layernorm(activations(16, ROW_LENGTH))
        with _watching({"client": "self", "service": str(service.pid)}) as growth:
            x = activations(rows, ROW_LENGTH)
            y = ks.layernorm(x)
    check_layernorm(x, y)
    return {side: size / (x.nbytes + y.nbytes) for side, size in growth.items()}


@contextmanager
def _watching(processes: dict[str, str]) -> Iterator[dict[str, int]]:
    """Samples as well, since some sandboxes keep no high-water mark."""
    idle = {side: _status(pid)["VmRSS"] for side, pid in processes.items()}
    growth = dict.fromkeys(processes, 0)
    done = threading.Event()

    def sample() -> None:
        for side, pid in processes.items():
            growth[side] = max(growth[side], max(_status(pid).values()) - idle[side])

    def keep_sampling() -> None:
        while not done.wait(0.005):
            sample()

    sampler = threading.Thread(target=keep_sampling)
    sampler.start()
    try:
        yield growth
    finally:
        done.set()
        sampler.join()
    sample()


def _status(pid: str) -> dict[str, int]:
    text = Path("/proc", pid, "status").read_text()
    return {name: int(size) << 10 for name, size in re.findall(r"(VmRSS|VmHWM):\s+(\d+)", text)}
