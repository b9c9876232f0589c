"""`--speed`: copies, transfers and the main kernels, in GB/s. What is timed is also checked."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import httpx
import numpy as np

from kernelserve import Client
from kernelserve_api.dtypes import DType
from kernelserve_cli.check.data import BF16, F32
from kernelserve_cli.check.probe import Probe
from kernelserve_cli.fleet import Member

ROW_LENGTH = 4096
TRANSFERS = ("upload", "download")

_TRANSFER_BYTES = 64 << 20
_TRANSFER_REPEATS = 5
_ONLY_THE_DEFAULT_S = 1e-9  # A profile's first candidate is the default, and it always runs.


def _kernel(operation: str, dtype: DType, probe: Probe, _: Member, **fields: Any) -> float:
    """By the profiler, which makes the data on the device and empties the cache."""
    shape = (max(probe.target.tensor_bytes // (ROW_LENGTH * dtype.itemsize), 1), ROW_LENGTH)
    limit = _ONLY_THE_DEFAULT_S
    profile = probe.client.profile(operation, shape, dtype.value, time_limit_s=limit, **fields)
    result = profile.results[0]
    what = f"{operation}(x={dtype.value}{list(shape)}) on {result.instance}"
    probe.require(result.ok, f"{what}: it did not run, or is wrong, by {result.max_error:.3g}")
    return result.gb_per_s


def _transfer(direction: str, probe: Probe, member: Member) -> float:
    """The best of a few. The wire is far slower than a GPU's bus, so the node times the copy."""
    nbytes = min(probe.target.tensor_bytes, _TRANSFER_BYTES)
    data = np.frombuffer(probe.rng.bytes(nbytes), np.uint8)
    timings: list[str] = []
    client = _with_hook(probe, member, lambda r: timings.append(r.headers.get("server-timing", "")))
    times: dict[str, list[float]] = {name: [] for name in TRANSFERS}

    @contextmanager
    def timing(name: str) -> Iterator[None]:
        timings.clear()
        start = time.perf_counter()
        yield
        bus_s = sum(map(float, re.findall(r"\btransfer;dur=([\d.]+)", ",".join(timings)))) / 1e3
        has_bus = bus_s and not probe.target.is_on_host
        times[name].append(bus_s if has_bus else time.perf_counter() - start)

    for _ in range(_TRANSFER_REPEATS):
        with timing("upload"):
            stored = probe.enter_context(client.put(data))
        with timing("download"):
            fetched = stored.numpy()
        stored.free()
        probe.same_bits(f"{nbytes:,} bytes, sent to the device and back", fetched, data)
    return nbytes / min(times[direction]) / 1e9


def _with_hook(stack: ExitStack, member: Member, hook: Callable[[httpx.Response], None]) -> Client:
    """The SDK shows no headers, so this client sends through httpx's."""
    url = str(member.url)
    socket = url.removeprefix("unix://") if url.startswith("unix://") else None
    is_direct = socket or member.address is None  # Given a transport, httpx looks for no proxy.
    http = httpx.Client(
        event_hooks={"response": [hook]},
        timeout=300,
        transport=httpx.HTTPTransport(uds=socket) if is_direct else None,
    )
    member = replace(member, url="http://localhost") if socket else member
    return stack.enter_context(member.client(http_client=stack.enter_context(http)))


TESTS: dict[str, Callable[[Probe, Member], float]] = {
    "copy": partial(_kernel, "map", F32),
    "upload": partial(_transfer, "upload"),
    "download": partial(_transfer, "download"),
    "layernorm-float32": partial(_kernel, "layernorm", F32),
    "layernorm-bfloat16": partial(_kernel, "layernorm", BF16),
    "rmsnorm-bfloat16": partial(_kernel, "rmsnorm", BF16),
    "softmax-bfloat16": partial(_kernel, "softmax", BF16),
    "sum-rows-float32": partial(_kernel, "reduce", F32, op="add", axes=1),
    "sum-columns-float32": partial(_kernel, "reduce", F32, op="add", axes=0),
    "quantize-bfloat16": partial(_kernel, "quantize", BF16, out_dtype="int8"),
    "layernorm_backward-bfloat16": partial(_kernel, "layernorm_backward", BF16),
}
