"""`--burn-in`: keep a device busy on resident data, and compare every result there.

A request gives the same bits each time. So the first result for each input is checked against the
reference and kept, and every later one must equal it.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import median
from typing import Any, NamedTuple

from kernelserve import BatchRequest, BatchResult, Client, LimitExceeded, RemoteTensor
from kernelserve_api.dtypes import DType
from kernelserve_cli.check.data import BF16, F16, F32, F64, normal
from kernelserve_cli.check.probe import Probe
from kernelserve_cli.check.results import BurnIn, Sample
from kernelserve_cli.check.speed import ROW_LENGTH
from kernelserve_cli.check.target import Target
from kernelserve_kernels.reference import expect

KINDS = (("layernorm", F32), ("softmax", BF16), ("rmsnorm", F16), ("layernorm", F64))
RESULTS_PER_CALL = 32
"""Of 1 GiB each, they and their comparisons move half of the default `--max-work-bytes`."""

# An input repeats a tile. With an odd number of rows, a wrong address bit finds other values.
TILE_BYTES = 31 * ROW_LENGTH * F64.itemsize
_CALLS_IN_FLIGHT = 2  # The device has the next call while this program reads the last one's reply.
_MOST_SAMPLES = 120
_SHORTEST_SAMPLE_S = 0.25
_MOST_FAULTS = 100


class Exercise(NamedTuple):
    operation: str
    x: RemoteTensor
    first: RemoteTensor

    def __str__(self) -> str:
        return f"{self.operation}(x={self.x.dtype.name}{list(self.x.shape)})"


@dataclass(slots=True)
class _Stretch:
    """The sample that is being gathered."""

    end_s: float
    nbytes: int = 0
    kernel_s: float = 0
    wrong_results: int = 0

    def add(self, now: float, nbytes: int, kernel_s: float, wrong_results: int) -> Sample:
        self.nbytes += nbytes
        self.kernel_s += kernel_s
        self.wrong_results += wrong_results
        rate = self.nbytes / self.kernel_s / 1e9
        return Sample(seconds=now, gb_per_s=rate, wrong_results=self.wrong_results)


def sizes(target: Target, free_bytes: int) -> tuple[int, int]:
    """The number of inputs, and the tiles in each. On a GPU they take most of the room.

    All have one size, so that each result of a call can take over the last one's memory.
    """
    room = free_bytes * 3 // 4
    tiles = max(min(target.tensor_bytes, room // (2 * len(KINDS))) // TILE_BYTES, 1)
    fitting = min(room // (2 * tiles * TILE_BYTES), RESULTS_PER_CALL)
    return len(KINDS) if target.is_on_host else max(fitting, len(KINDS)), tiles


def prepare(probe: Probe) -> Iterator[Exercise]:
    facts = probe.client.device()
    count, tiles = sizes(probe.target, facts["resident_quota_bytes"] - facts["resident_bytes"])
    for operation, dtype in islice(cycle(KINDS), count):
        yield _exercise(probe, operation, dtype, tiles)


def burn(
    probe: Probe,
    exercises: list[Exercise],
    seconds: float,
    log: BurnIn,
    tell: Callable[[float, float], None],
) -> None:
    """`log` grows as it goes, so a lost device keeps that. `tell` gets the time and the rate."""
    # The first call waits for compiles, so the clock starts after it.
    work, result = _first_call(probe.client, list(islice(cycle(exercises), RESULTS_PER_CALL)))
    wrong_results = _judge(probe, work, result, log, 0)
    log.resident_bytes = sum(2 * each.x.nbytes for each in exercises[: len(work)])
    request, call_bytes = batch_of(work), 4 * sum(each.x.nbytes for each in work)
    sample_s = max(seconds / _MOST_SAMPLES, _SHORTEST_SAMPLE_S)
    stretch, busy_s = _Stretch(sample_s, wrong_results=wrong_results), 0.0
    try:
        for now, result in _calls(probe.client, request, seconds):
            kernel_s = sum(run.kernel_ms for run in result.runs.values()) / 1e3
            sample = stretch.add(now, call_bytes, kernel_s, _judge(probe, work, result, log, now))
            busy_s += kernel_s
            log.busy_share = min(busy_s / now, 1)
            if stretch.end_s <= now < seconds:
                log.samples.append(sample)
                stretch = _Stretch(now + sample_s)
            tell(now, sample.gb_per_s)
    finally:
        if stretch.kernel_s:
            log.samples.append(sample)


def sustained_rate(log: BurnIn) -> float:
    """Over the last third, when the device is hot."""
    return median(each.gb_per_s for each in log.samples[-math.ceil(len(log.samples) / 3) :])


def batch_of(work: list[Exercise]) -> BatchRequest:
    """Each operation, and then a comparison that allows no difference."""
    steps: list[dict[str, Any]] = []
    for at, (operation, x, first) in enumerate(work):
        exactly = {"x": {"ref": f"y{at}.y"}, "expected": first, "rtol": 0, "atol": 0}
        steps.append({"name": f"y{at}", "operation": operation, "x": x})
        steps.append({"name": f"c{at}", "operation": "compare", **exactly})
    outputs = [f"c{at}.{name}" for at in range(len(work)) for name in ("mismatches", "worst")]
    return BatchRequest.model_validate({"steps": steps, "outputs": outputs})


def _first_call(client: Client, work: list[Exercise]) -> tuple[list[Exercise], BatchResult]:
    """As much of `work` as the service's limits let one call hold, and its result."""
    try:
        return work, client.run(batch_of(work))
    except LimitExceeded:
        if len(work) == 1:
            raise
    return _first_call(client, work[: len(work) // 2])


def _exercise(probe: Probe, operation: str, dtype: DType, tiles: int) -> Exercise:
    """The first result's first tile is judged here, and the device compares the rest with that."""
    client, rows = probe.client, TILE_BYTES // (ROW_LENGTH * dtype.itemsize)
    tile = normal(probe.rng, (rows, ROW_LENGTH), dtype)
    stored = probe.put(tile).remote
    tiled = probe.enter_context(client.put(stored.broadcast_to(tiles, *tile.shape)))
    stored.free()
    x = tiled.reshape(-1, ROW_LENGTH)
    first = probe.enter_context(probe.run(operation, x=x, keep=True).outputs["y"])
    exercise, head = Exercise(operation, x, first), first[:rows].numpy()
    probe.judge(f"the first result of {exercise}", head, expect(operation, x=tile)["y"])
    rest = client.compare(first.reshape(tiled.shape), head, rtol=0, atol=0)
    probe.require(rest.ok, _fault(f"the first result of {exercise}", rest.mismatches, rest.worst))
    return exercise


def _calls(
    client: Client, request: BatchRequest, seconds: float
) -> Iterator[tuple[float, BatchResult]]:
    """Each call's time from the start, and its result."""
    start = time.monotonic()
    with ThreadPoolExecutor(_CALLS_IN_FLIGHT) as pool:
        calls = deque(pool.submit(client.run, request) for _ in range(_CALLS_IN_FLIGHT))
        while calls:
            result, now = calls.popleft().result(), time.monotonic() - start
            if now < seconds:
                calls.append(pool.submit(client.run, request))
            yield now, result


def _judge(
    probe: Probe, work: list[Exercise], result: BatchResult, log: BurnIn, seconds: float
) -> int:
    """Gives the number of wrong results."""
    before = log.wrong_results
    log.results += len(work)
    probe.findings.checks += len(work)
    for at, exercise in enumerate(work):
        if mismatches := result.outputs[f"c{at}.mismatches"]:
            log.wrong_results += 1
            if log.wrong_results <= _MOST_FAULTS:
                what = f"after {seconds:.1f} s, {exercise} on {result.runs[f'y{at}'].instance}"
                fault = _fault(what, mismatches, result.outputs[f"c{at}.worst"])
                probe.findings.faults.append(fault)
    return log.wrong_results - before


def _fault(what: str, mismatches: Any, worst: Any) -> str:
    place = list(divmod(int(worst), ROW_LENGTH))
    return f"{what}: wrong bits in {int(mismatches):,} of its elements, the worst at {place}"
