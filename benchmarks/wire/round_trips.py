"""One caller's round trips. The sides take turns, so that drift falls on all alike."""

import socket
import statistics
import timeit
from collections.abc import Callable, Mapping
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from benchmarks.wire.servers import HEADER_BYTES, receive
from kernelserve import Client, LayernormRequest

Array = NDArray[Any]
Side = Callable[[], object]

BATCH_STEPS = 100


def activations(rows: int, length: int) -> Array:
    return np.random.default_rng(0).random((rows, length), np.float32)


def check_layernorm(x: Array, y: Array) -> None:
    """Compare some rows, the last among them, with float64."""
    rows = np.linspace(0, len(x) - 1, 16).astype(int)
    wide = x[rows].astype(np.float64)
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(y[rows], expected, rtol=2e-5, atol=2e-5)


def medians_ms(sides: Mapping[str, Side], rounds: int, calls: int) -> dict[str, float]:
    """Each round gives every side one call to warm up, and then `calls` timed ones."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            side()
            times[name] += timeit.repeat(side, "gc.enable()", repeat=calls, number=1)
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def raw_side(connection: socket.socket, x: Array) -> Side:
    header, result = x.nbytes.to_bytes(HEADER_BYTES, "little"), np.empty_like(x)

    def echo() -> None:
        connection.sendall(header)
        connection.sendall(x.data)
        receive(connection, result.data.cast("B"))

    echo()
    np.testing.assert_array_equal(result, x)
    return echo


def plain_side(http: httpx.Client, x: Array) -> Side:
    def echo() -> Array:
        response = http.post("/echo", content=x.tobytes()).raise_for_status()
        return np.frombuffer(response.content, x.dtype).reshape(x.shape)

    np.testing.assert_array_equal(echo(), x)
    return echo


def sdk_side(ks: Client, x: Array) -> Side:
    check_layernorm(x, ks.layernorm(x))
    return lambda: ks.layernorm(x)


def torch_on_gpu() -> Any:
    """PyTorch, if it sees a GPU. On ROCm it calls that `cuda` too."""
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


def torch_side(torch: Any, x: Array) -> Side:
    return lambda: torch.from_numpy(x).cuda().cpu()


def kernel_ms(ks: Client, x: Any) -> float:
    return statistics.median(ks.run(LayernormRequest(x=x)).run.kernel_ms for _ in range(7))


def batch_sides(ks: Client) -> dict[str, Side]:
    """Small operations, each on its own array and with its result returned; and a chain of as
    many, which starts from a resident tensor and returns only its end."""
    arrays = [row[None] for row in activations(BATCH_STEPS, 768)]
    resident = ks.put(arrays[0])

    def batched() -> tuple[Array, ...]:
        batch = ks.batch()
        return batch.run(*[batch.layernorm(x) for x in arrays])

    def chained() -> tuple[Array, ...]:
        batch = ks.batch()
        x = batch.layernorm(resident)
        for _ in range(BATCH_STEPS - 1):
            x = batch.layernorm(x)
        return batch.run(x)

    check_layernorm(np.concatenate(arrays), np.concatenate(batched()))
    # Normalizing again changes a row only by what epsilon took from its spread.
    np.testing.assert_allclose(chained()[0], ks.layernorm(arrays[0]), rtol=2e-4, atol=2e-4)
    return {"calls": lambda: [ks.layernorm(x) for x in arrays], "batch": batched, "chain": chained}
