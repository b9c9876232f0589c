"""Requests a second, for small layernorms."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable

import httpx

from benchmarks.wire.round_trips import activations, check_layernorm
from kernelserve import AsyncClient, Client, LayernormRequest
from kernelserve_api.formats.requests import write_request

IN_FLIGHT = 16


async def request_rates(url: str, rounds: int, calls: int) -> dict[str, float]:
    """Stock httpx talks to the same service, and is spared the encoding and decoding."""
    x = activations(1, 768)
    body = write_request(LayernormRequest(x=x))
    content, headers = b"".join(body.parts), {"content-type": body.format.value}
    rates: dict[str, list[float]] = {"sync": [], "async": [], "stock": []}

    async with AsyncClient(url) as aks, httpx.AsyncClient(base_url=url, timeout=60) as http:

        async def stock() -> None:
            (await http.post("/v1/layernorm", content=content, headers=headers)).raise_for_status()

        check_layernorm(x, await aks.layernorm(x))
        with Client(url) as ks:
            for _ in range(rounds):
                start = time.perf_counter()
                for _ in range(calls * IN_FLIGHT):
                    ks.layernorm(x)
                rates["sync"].append(calls * IN_FLIGHT / (time.perf_counter() - start))
                rates["async"].append(await _rate(lambda: aks.layernorm(x), calls))
                rates["stock"].append(await _rate(stock, calls))
    return {name: statistics.median(values) for name, values in rates.items()}


async def _rate(call: Callable[[], Awaitable[object]], calls: int) -> float:
    async def caller(count: int) -> None:
        for _ in range(count):
            await call()

    await asyncio.gather(*(caller(1) for _ in range(IN_FLIGHT)))  # opens the connections
    start = time.perf_counter()
    await asyncio.gather(*(caller(calls) for _ in range(IN_FLIGHT)))
    return calls * IN_FLIGHT / (time.perf_counter() - start)
