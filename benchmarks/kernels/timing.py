"""One way of timing for every contender."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

import torch

Timed: TypeAlias = Callable[[], float]
"""Does the work once, and returns its milliseconds."""

_ROUNDS, _MOST_REPEATS, _ROUND_S = 3, 7, 0.06
_GATE_CYCLES = 2_000_000
# A GPU's cache takes several runs to forget the contender before, which matters to quick work.
_WARM_UP_MS, _MOST_WARM_UPS = 0.2, 12


def timed(work: Callable[[], object], place: str) -> Timed:
    return partial(_on_host if place == "cpu" else _on_gpu, work)


def _on_host(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e3


def _on_gpu(work: Callable[[], object]) -> float:
    """As the engine times its own: the stream waits until both events and the work are queued."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_GATE_CYCLES)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def race(contenders: Mapping[str, Timed]) -> dict[str, list[float]]:
    """Each contender's times. They take turns, so that a drift in the machine's speed hits all.

    Every one has run already. Each turn warms up again, unless one run takes the whole turn.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, run in contenders.items():
            deadline, warm_up, turn = time.perf_counter() + _ROUND_S, [run()], list[float]()
            while sum(warm_up) < _WARM_UP_MS and len(warm_up) < _MOST_WARM_UPS:
                warm_up.append(run())
            while len(turn) < _MOST_REPEATS and time.perf_counter() < deadline:
                turn.append(run())
            times[name] += turn or warm_up[-1:]
    return times
