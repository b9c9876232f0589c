"""Measure the transport against its targets, and print Markdown: python -m benchmarks.wire."""

import argparse
import asyncio
import os
import socket
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import httpx

from benchmarks.wire import memory, rates, servers, short_waits
from benchmarks.wire import round_trips as trips
from kernelserve import Client, LayernormRequest

WORK = {"(1, 768)": ((1, 768), 100), "1 MiB": ((64, 4096), 20), "64 MiB": ((4096, 4096), 2)}
"""Each array's shape, and the timed calls in a round."""

COLUMNS = {
    "raw": "raw TCP echo",
    "plain": "plain FastAPI echo with httpx",
    "sdk": "kernelserve layernorm",
    "kernel": "its kernel",
    "torch": "PyTorch, to the GPU and back",
}

Times = dict[str, dict[str, float]]


def time_round_trips(ks: Client, http: httpx.Client, rounds: int, torch: Any) -> Times:
    times: Times = {}
    with (
        servers.listening(servers.serve_echo) as echo,
        socket.create_connection(echo) as connection,
    ):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for work, (shape, calls) in WORK.items():
            x = trips.activations(*shape)
            sides = {
                "raw": trips.raw_side(connection, x),
                "plain": trips.plain_side(http, x),
                "sdk": trips.sdk_side(ks, x),
            }
            if torch:
                sides["torch"] = trips.torch_side(torch, x)
            times[work] = trips.medians_ms(sides, rounds, calls) | {
                "kernel": trips.kernel_ms(ks, x)
            }
    return times


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
    print(flush=True)


def at_least(target: float, work: str, measure: str, ratio: float) -> list[str]:
    return [work, measure, f"{ratio:.2f}", f"at least {target:g}", _verdict(ratio >= target)]


def at_most(target: float, work: str, measure: str, ratio: float) -> list[str]:
    return [work, measure, f"{ratio:.2f}", f"at most {target:.2g}", _verdict(ratio <= target)]


def _verdict(is_met: bool) -> str:
    return "yes" if is_met else "no"


def print_targets(
    times: Times, batch: dict[str, float], rate: dict[str, float], peaks: Times
) -> None:
    large, concurrent = times["64 MiB"], f"AsyncClient, {rates.IN_FLIGHT} in flight"
    floor = large["raw"] + large["kernel"]
    print_table(
        ["Work", "Measure", "Ratio", "Target", "Met"],
        [
            at_most(1.5, "64 MiB", "time over raw TCP echo plus kernel", large["sdk"] / floor),
            *(
                at_least(
                    target, work, "speed over plain", times[work]["plain"] / times[work]["sdk"]
                )
                for work, target in (("64 MiB", 5), ("1 MiB", 2.5), ("(1, 768)", 1))
            ),
            at_least(1, concurrent, "rate over Client", rate["async"] / rate["sync"]),
            at_least(5, concurrent, "rate over stock httpx", rate["async"] / rate["stock"]),
            *(
                at_least(5, work, "speed over single calls", batch["calls"] / batch[side])
                for side, work in (
                    ("batch", f"batch of {trips.BATCH_STEPS}, each with its own input and output"),
                    ("chain", f"batch of {trips.BATCH_STEPS}, chained on the device"),
                )
            ),
            *(
                at_most(1.2, work, f"{side}'s peak memory over input plus output", ratio)
                for work, sides in peaks.items()
                for side, ratio in sides.items()
            ),
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each side takes")
    parser.add_argument("--memory-mib", type=int, default=640, help="0 leaves that request out")
    options = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as folder,
        servers.kernelserve(options.device, f"--unix-socket={folder}/socket") as service,
        Client(service.url) as ks,
        Client(f"unix://{folder}/socket") as local,
        servers.listening(servers.serve_plain) as (host, port),
        httpx.Client(base_url=f"http://{host}:{port}", timeout=120) as plain,
    ):
        device = ks.run(LayernormRequest(x=trips.activations(1, 768))).run.device
        is_gpu = device.startswith(("cuda", "hip"))
        torch = trips.torch_on_gpu() if is_gpu else None
        times = time_round_trips(ks, plain, options.rounds, torch)
        waits = list(
            short_waits.on_gpu(ks, local, plain, options.rounds, torch)
            if is_gpu
            else short_waits.on_cpu(ks, local, options.rounds)
        )
        batch = trips.medians_ms(trips.batch_sides(ks), options.rounds, calls=3)
        rate = asyncio.run(rates.request_rates(service.url, options.rounds, calls=30))
    size = options.memory_mib
    peaks = {f"{size} MiB": memory.peaks(options.device, size)} if size else {}

    print(f"float32 on `{device}`, over loopback, with {len(os.sched_getaffinity(0))} cores.\n")
    columns = [name for name in COLUMNS if name in times["64 MiB"]]
    print_table(
        ["Median, in ms", *(COLUMNS[name] for name in columns)],
        ([work, *(f"{row[name]:.3f}" for name in columns)] for work, row in times.items()),
    )
    print_table(
        ["Layernorms of (1, 768)", "A second"],
        [
            ["Client, one thread", f"{rate['sync']:,.0f}"],
            [f"AsyncClient, {rates.IN_FLIGHT} in flight", f"{rate['async']:,.0f}"],
            [f"stock httpx.AsyncClient, {rates.IN_FLIGHT} in flight", f"{rate['stock']:,.0f}"],
            [f"batches of {trips.BATCH_STEPS}", f"{1e3 * trips.BATCH_STEPS / batch['batch']:,.0f}"],
        ],
    )
    print_targets(times, batch, rate, peaks)
    print_table(
        ["Work", "Measure", "Ratio", "Target", "Met"],
        (
            at_most(
                most, f"{work}, {ms:.2f} ms", f"time over {peer}, {peer_ms:.2f} ms", ms / peer_ms
            )
            for work, ms, peer, peer_ms, most in waits
        ),
    )
    if is_gpu and not torch:
        print("The rows whose peer is PyTorch are missing: it is not installed, or sees no GPU.")


if __name__ == "__main__":
    main()
