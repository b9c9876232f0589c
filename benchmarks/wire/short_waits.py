"""What prepared batches, resident tensors and the Unix socket leave of a caller's wait."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.wire.round_trips import (
    BATCH_STEPS,
    Side,
    activations,
    check_layernorm,
    kernel_ms,
    medians_ms,
)
from kernelserve import Client


class Wait(NamedTuple):
    work: str
    ms: float
    peer: str
    peer_ms: float
    most: float
    """The target, for the first time over the second."""


def measure(ks: Client, local: Client, rounds: int, torch: Any) -> Iterator[Wait]:
    """`local` is a client over the socket. `torch` is None unless it has the service's GPU."""
    small, rows = activations(1, 768), activations(8, 768)
    sides = {"chain": _chain(ks, rows), "one": lambda: ks.layernorm(rows)}
    sides |= {"small": lambda: ks.layernorm(small), "local": lambda: local.layernorm(small)}
    if torch:
        sides |= {"loop": _torch_loop(torch, rows), "view": _view(ks)}
    ms = medians_ms(sides, rounds, 100)
    chain = f"{BATCH_STEPS} prepared layernorms of (8, 768)"
    if torch:
        yield Wait(chain, ms["chain"], "PyTorch's loop in one process", ms["loop"], 1)
        yield Wait("AMAX of a resident view", ms["view"], "layernorm of (1, 768)", ms["small"], 1)
    else:
        yield Wait(chain, ms["chain"], "one such call", ms["one"], 2)

    x = local.empty((4096, 4096))
    x[:] = activations(*x.shape)
    check_layernorm(x, local.layernorm(x))
    sides = {"shared": lambda: local.layernorm(x)}
    ms |= medians_ms(sides | ({"pinned": _torch_pinned(torch, x)} if torch else {}), rounds, 10)
    large = "layernorm of 64 MiB from `ks.empty`"
    if torch:
        yield Wait(large, ms["shared"], "PyTorch with pinned memory", ms["pinned"], 1.5)
    else:
        with ks.put(x) as resident:
            floor = kernel_ms(ks, resident) + ms["local"]
        yield Wait(large, ms["shared"], "its kernel, plus a small call", floor, 1.5)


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
