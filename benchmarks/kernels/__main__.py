"""Time kernelserve's kernels beside a plain copy and other libraries, and check every result."""

import argparse
import re
import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median

import torch

from benchmarks.kernels import costs, kinds, ours, peers, report
from benchmarks.kernels.cases import CPU_SHRINK, Case, all_cases
from benchmarks.kernels.measure import Arena
from benchmarks.kernels.results import Results
from kernelserve_api.errors import KernelServeError
from kernelserve_kernels.devices.machine import thread_count
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.builder import GraphCache
from kernelserve_kernels.engine.tuning import Tuning
from kernelserve_service.settings import DEFAULT_CACHE_DIR

_COPY_ELEMENTS = 1 << 27
_STATISTICS: dict[str, Callable[[Iterable[float]], float]] = {"median": median, "minimum": min}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("--device", default="auto", help="as for `kernelserve serve`")
    add("--peers", nargs="+", choices=[*peers.PEERS, "none"], help="default: all for the device")
    add(
        "--cases",
        default="",
        metavar="REGEX",
        help="as in 'training/' or 'layernorm/|MAX.*float16'",
    )
    add("--seed", type=int, default=0, help="draws the shapes of the group 'kinds/'")
    add("--shrink", type=int, metavar="N", help="make each case N times smaller (on a CPU, 8)")
    add("--statistic", choices=_STATISTICS, default="median", help="minimum suits a busy machine")
    add("--no-costs", action="store_true", help="leave out first requests and compile counts")
    add("--cache-dir", type=Path, default=DEFAULT_CACHE_DIR, help="for compiled kernels")
    add("--out", type=Path, default=Path("dist/benchmarks"), help="for table, JSON and chart")
    add("--redraw", type=Path, metavar="JSON", help="only write the table and chart, beside it")
    return parser.parse_args()


def torch_device(device: str) -> str:
    """Where torch keeps the data: on the engine's GPU if it can. ROCm's torch calls it cuda too."""
    kind, _, number = device.partition(":")
    if getattr(torch.version, kind, None) and torch.cuda.is_available():
        torch.cuda.set_device(int(number or 0))
        return f"cuda:{number or 0}"
    return "cpu"


def choose_peers(wanted: list[str] | None, place: str, results: Results) -> list[str]:
    usual = peers.CPU_PEERS if results.device == "cpu" else peers.GPU_PEERS
    chosen = []
    for name in [name for name in wanted or usual if name != "none"]:
        peer = peers.PEERS[name]
        try:
            if place == "cpu" and results.device != "cpu":
                raise ImportError(f"torch, which makes its data, cannot use {results.device}")
            results.peers[peer.title] = peer.version()
            chosen.append(name)
        except ImportError as error:
            results.notes.append(f"{peer.title} is skipped: {error}.")
    return chosen


def choose_cases(pattern: str, shrink: int, seed: int) -> list[Case]:
    cases = [case.shrunk(shrink) for case in (*all_cases(), *kinds.drawn_cases(seed))]
    if chosen := [case for case in cases if re.search(pattern, case.name)]:
        return chosen
    sys.exit("\n".join([f"error: {pattern!r} matches none of:", *(case.name for case in cases)]))


def run(engine: Engine, options: argparse.Namespace) -> Results:
    facts, threads = engine.device.facts, thread_count()
    is_cpu, place = facts.name == "cpu", torch_device(facts.name)
    # The defaults are under test, whatever a profile has saved on this machine.
    engine.graph_cache = GraphCache(facts, Tuning(None, facts))
    torch.set_num_threads(threads)
    peers.reuse_freed_memory()
    results = Results(
        command=shlex.join(["python", "-m", "benchmarks.kernels", *sys.argv[1:]]),
        device=facts.name,
        hardware=f"{facts.model} ({facts.target}{f', {threads} threads' * is_cpu})",
        statistic=options.statistic,
    )
    shrink = options.shrink or (CPU_SHRINK if is_cpu else 1)
    cases = choose_cases(options.cases, shrink, options.seed)
    names = choose_peers(options.peers, place, results)
    print(f"{len(cases)} cases on {results.hardware}", *results.notes, sep="\n", flush=True)

    def note(text: str) -> None:
        if text not in results.notes:
            results.notes.append(text)
            print(text, flush=True)

    if not options.no_costs:
        results.first_request_s = costs.first_request_seconds(engine)
        results.compiles = costs.compile_counts(engine)
    ours.compile_all(engine, cases)
    peers.fill_compile_caches(names, cases, place, min(threads, peers.MOST_PROCESSES))
    rivals, statistic = [peers.PEERS[name] for name in names], _STATISTICS[options.statistic]
    arena = Arena(engine, place, rivals, _COPY_ELEMENTS // shrink, statistic, note)

    options.out.mkdir(parents=True, exist_ok=True)
    for case in cases:
        results.rows.append(arena.measure(case))
        print(report.progress_line(results.rows[-1]), flush=True)
        # A run that is cut short keeps what it has measured.
        json_path(options, results).write_text(results.model_dump_json(indent=1), encoding="utf-8")
    return results


def json_path(options: argparse.Namespace, results: Results) -> Path:
    name = f"kernels-{results.device.partition(':')[0]}.json"
    return Path(options.redraw or options.out / name)


def publish(results: Results, path: Path) -> None:
    path.with_suffix(".md").write_text(report.markdown(results), encoding="utf-8")
    print(f"\n{report.summary(results)}\n\nWrote {path.with_suffix('.md')}", flush=True)
    try:
        from benchmarks.kernels import chart
    except ImportError as error:
        print(f"The chart is skipped: {error}.")
    else:
        chart.draw(results, path.with_suffix(".png"))
        print(f"Wrote {path.with_suffix('.png')}")


def main() -> None:
    options = parse_options()
    try:
        if options.redraw:
            results = Results.model_validate_json(options.redraw.read_bytes())
        else:
            results = run(Engine.open(options.device, options.cache_dir), options)
    except (KernelServeError, OSError) as error:
        sys.exit(f"error: {error}")
    publish(results, json_path(options, results))
    if wrong := [row.case.name for row in results.rows if not row.is_right]:
        sys.exit(f"error: wrong results for {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
