"""What prepared batches, resident tensors and the Unix socket leave of a caller's wait."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import httpx
import numpy as np

from benchmarks.wire.round_trips import (
    BATCH_STEPS,
    Side,
    activations,
    kernel_ms,
    medians_ms,
    plain_side,
    sdk_side,
)
from kernelserve import Client

_CHAIN = f"{BATCH_STEPS} prepared layernorms of (8, 768)"
_LARGE = "layernorm of 64 MiB from `ks.empty`"
_SMALL = "layernorm of (1, 768)"


class Wait(NamedTuple):
    work: str
    ms: float
    peer: str
    peer_ms: float
    most: float
    """The target, for the first time over the second."""


def on_cpu(ks: Client, local: Client, rounds: int) -> Iterator[Wait]:
    """`local` is a client over the socket."""
    small, rows = activations(1, 768), activations(8, 768)
    ms = medians_ms({"chain": _chain(ks, rows), "one": sdk_side(ks, rows)}, rounds, 100)
    yield Wait(_CHAIN, ms["chain"], "one such call", ms["one"], 2)

    x = _shared(local)
    ms = medians_ms({"shared": sdk_side(local, x)}, rounds, 10)
    with ks.put(x) as resident:
        floor = kernel_ms(ks, resident)
    floor += medians_ms({"small": sdk_side(local, small)}, rounds, 100)["small"]
    yield Wait(_LARGE, ms["shared"], "its kernel, plus a small call", floor, 1.5)


def on_gpu(
    ks: Client, local: Client, plain: httpx.Client, rounds: int, torch: Any
) -> Iterator[Wait]:
    """The rows whose peer is PyTorch are left out if `torch` is None."""
    small, rows = activations(1, 768), activations(8, 768)
    if torch:
        ms = medians_ms({"chain": _chain(ks, rows), "loop": _torch_loop(torch, rows)}, rounds, 100)
        yield Wait(_CHAIN, ms["chain"], "PyTorch's loop in one process", ms["loop"], 1)

        x = _shared(local)
        sides = {"shared": sdk_side(local, x), "pinned": _torch_pinned(torch, x)}
        ms = medians_ms(sides, rounds, 10)
        yield Wait(_LARGE, ms["shared"], "PyTorch with pinned memory", ms["pinned"], 1.5)

    sides = {"small": sdk_side(ks, small), "plain": plain_side(plain, small), "view": _view(ks)}
    ms = medians_ms(sides, rounds, 100)
    yield Wait(_SMALL, ms["small"], "plain FastAPI's echo", ms["plain"], 1 / 1.5)
    yield Wait("AMAX of a resident (2048, 7168) view", ms["view"], _SMALL, ms["small"], 1)


def _shared(local: Client) -> Any:
    x = local.empty((4096, 4096))
    x[:] = activations(*x.shape)
    return x


def _chain(ks: Client, x: Any) -> Side:
    batch = ks.batch()
    y = batch.input(x.shape)
    for _ in range(BATCH_STEPS):
        y = batch.layernorm(y)
    step = batch.prepare(y)
    # Normalizing again changes a row only by what epsilon took from its spread.
    np.testing.assert_allclose(step(x)[0], ks.layernorm(x), rtol=2e-4, atol=2e-4)
    return lambda: step(x)


def _view(ks: Client) -> Side:
    x = activations(2048, 7168).astype(np.float16)
    view = ks.put(x[None])[0]
    np.testing.assert_array_equal(ks.reduce(view, "amax"), x.max())
    return lambda: ks.reduce(view, "amax")


def _torch_loop(torch: Any, x: Any) -> Side:
    def loop() -> object:
        y = torch.from_numpy(x).cuda()
        for _ in range(BATCH_STEPS):
            y = torch.nn.functional.layer_norm(y, x.shape[1:])
        return y.cpu()

    return loop


def _torch_pinned(torch: Any, x: Any) -> Side:
    source, result = (torch.from_numpy(x).pin_memory() for _ in range(2))
    normalize = torch.nn.functional.layer_norm
    return lambda: result.copy_(normalize(source.cuda(non_blocking=True), x.shape[1:]))
