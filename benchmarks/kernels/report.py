"""The results as Markdown: first against the targets, then case by case."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarks.kernels import kinds
from benchmarks.kernels.cases import ANALYSIS, KINDS, TRAINING
from benchmarks.kernels.results import OURS, Results, Row

_HEADINGS = {
    "layernorm": "Layernorm",
    "reduce": "Reductions",
    "family": "Related operations",
    "other": "Shapes outside the suite",
    ANALYSIS: "Expressions, statistics and quantization",
    TRAINING: "Training",
    KINDS: "Kinds of shape",
}
_SHARES_OF_KINDS = {
    kinds.CHANNELS_LAST: 0.55,
    kinds.SHORT_OUTER: 0.80,
    kinds.LONG_OUTER: 0.60,
    kinds.AWKWARD_ROWS: 0.75,
}
# A title, how its works' names start, and on a GPU the least mean and worst share of a copy.
_ANALYSES: tuple[tuple[str, tuple[str, ...], float | None, float | None], ...] = (
    ("Map and reduce of two tensors", ("multiply-add", "max-difference"), None, 0.90),
    ("Compare", ("compare",), None, 0.90),
    ("Describe", ("describe",), None, 0.85),
    ("Logsumexp", ("logsumexp",), None, 0.85),
    ("Quantize, alone and in rmsnorm", ("quantize", "rmsnorm"), 0.88, 0.75),
    ("Histogram", ("histogram",), None, 0.70),
    ("Quantile of columns", ("quantile",), None, None),
)
_LONGEST_SHORT_ROW = 32768
_LONGEST_SHORT_BACKWARD_ROW = 8192
_LARGE_INPUT_BYTES = 64 << 20
_SHARE, _TIMES = "{:.0%}", "{:.2f}x"


class Target(NamedTuple):
    title: str
    rows: Sequence[Row]
    figure: Callable[[Row], float | None]
    style: str
    mean: float | None = None
    worst: float | None = None


def _gpu_targets(groups: dict[str, list[Row]]) -> Iterator[Target]:
    def share(title: str, rows: list[Row], mean: float | None, worst: float | None) -> Target:
        return Target(f"{title}: share of the copy rate", rows, Row.share, _SHARE, mean, worst)

    short = [row for row in groups["layernorm"] if row.case.length <= _LONGEST_SHORT_ROW]
    long = [row for row in groups["layernorm"] if row not in short]
    even, odd = ([row for row in short if row.case.length % 2 == rest] for rest in (0, 1))
    groupnorms = [row for row in groups["family"] if row.case.work == "groupnorm"]
    related = [row for row in groups["family"] if row not in groupnorms]
    suite = groups["layernorm"] + groups["reduce"]
    yield share("Layernorm, rows up to 32,768", short, 0.95, None)
    yield share("Those of even length", even, None, 0.85)
    yield share("Those of odd length", odd, None, 0.75)
    yield share("Layernorm, longer rows", long, None, 0.62)
    yield share("Reductions", groups["reduce"], 0.92, 0.80)
    yield Target("Both: against the best peer", suite, Row.speedup, _TIMES, 1.15, 0.95)
    yield share("Rmsnorm, softmax, residual layernorm, map", related, None, 0.90)
    yield Target("Groupnorm: against PyTorch", groupnorms, _against("PyTorch"), _TIMES, None, 1)
    for title, works, mean, worst in _ANALYSES:
        yield share(title, _analyses(groups, works), mean, worst)
    quantiles = _analyses(groups, ("quantile",))
    yield Target("That against torch.kthvalue", quantiles, _against("PyTorch"), _TIMES, None, 5)
    training = groups[TRAINING]
    of_rows = [row for row in training if len(row.case.shape) == 2]
    short = [row for row in of_rows if row.case.length <= _LONGEST_SHORT_BACKWARD_ROW]
    long = [row for row in of_rows if row not in short]
    of_channels = [row for row in training if row not in of_rows]
    yield share("Layernorm, rmsnorm and softmax backward, rows up to 8,192", short, 0.86, 0.72)
    yield share("Those of longer rows", long, None, 0.55)
    yield share("Groupnorm backward, and batchnorm both ways", of_channels, None, 0.52)
    yield Target("Training: against the best peer", training, Row.speedup, _TIMES, 1.15, 0.9)
    for kind, worst in _SHARES_OF_KINDS.items():
        yield share(kind, _of_kinds(groups, kind), None, worst)
    for kind in (kinds.SUMS, kinds.FEW_ROWS):
        yield Target(
            f"{kind}: against the best peer", _of_kinds(groups, kind), Row.speedup, _TIMES, None, 1
        )
    drawn = _of_kinds(groups, *_SHARES_OF_KINDS, kinds.SUMS, kinds.FEW_ROWS)
    together = drawn and suite + groups["family"] + groups["other"] + drawn
    title = "Those kinds, with all the forward norms and reductions: against the best peer"
    yield Target(title, together, Row.speedup, _TIMES, 1.2, 0.95)


def _cpu_targets(groups: dict[str, list[Row]]) -> Iterator[Target]:
    suite = groups["layernorm"] + groups["reduce"]
    singles = {row.case: row for row in suite if row.case.dtype == "float32"}

    def against_float32(row: Row) -> float | None:
        twin = singles.get(replace(row.case, dtype="float32"))
        return twin.ms[OURS] / row.ms[OURS] if twin and twin.case != row.case else None

    def best(title: str, rows: list[Row], mean: float | None, worst: float | None) -> Target:
        return Target(f"{title}: against the best peer", rows, Row.speedup, _TIMES, mean, worst)

    norms = [row for row in groups["layernorm"] if row.case.dtype == "float32"]
    square = [row for row in norms if row.case.shape == (4096, 4096)]
    onnx = _against("ONNX Runtime")
    yield best("Layernorm, float32", norms, 1.3, 1)
    yield Target("That of 4096x4096: against ONNX Runtime", square, onnx, _TIMES, None, 1)
    yield best("Reductions", groups["reduce"], 2, 0.9)
    yield Target("16-bit floats: against float32", suite, against_float32, _TIMES, None, 1)
    yield best("Related operations", groups["family"], None, None)
    for title, works, _, _ in _ANALYSES:
        yield best(title, _analyses(groups, works), None, 1.5)
    yield Target("Training: against PyTorch", groups[TRAINING], _against("PyTorch"), _TIMES, 1.3)
    yield best(kinds.SHORT_LAST_AXIS, _of_kinds(groups, kinds.SHORT_LAST_AXIS), None, 1)


def _of_kinds(groups: dict[str, list[Row]], *wanted: str) -> list[Row]:
    return [row for row in groups[KINDS] if row.case.kind in wanted]


def _analyses(groups: dict[str, list[Row]], works: tuple[str, ...]) -> list[Row]:
    return [row for row in groups[ANALYSIS] if row.case.work.startswith(works)]


def _against(peer: str) -> Callable[[Row], float | None]:
    return lambda row: row.speedup(peer)


def summary(results: Results) -> str:
    groups = _grouped(results)
    other = _HEADINGS["other"]
    targets = [
        *(_cpu_targets if results.device == "cpu" else _gpu_targets)(groups),
        Target(f"{other}: share of the copy rate", groups["other"], Row.share, _SHARE),
        Target(f"{other}: against the best peer", groups["other"], Row.speedup, _TIMES),
    ]
    lines = []
    for title, rows, figure, style, least_mean, least in targets:
        if figures := [(value, row.case.name) for row in rows if (value := figure(row))]:
            mean, (worst, name) = geometric_mean(value for value, _ in figures), min(figures)
            cells = (_judged(mean, least_mean, style), _judged(worst, least, style))
            lines.append((title, len(figures), *cells, name.partition("/")[2]))
    speeds = _table(("Work", "Cases", "Geometric mean", "Worst", "Worst case"), lines)

    others = [row for row in results.rows if row.case.group not in (TRAINING, KINDS)]
    large = [row for row in groups[TRAINING] if row.case.input_bytes > _LARGE_INPUT_BYTES]
    limits: list[tuple[str, dict[str, float], float, str]] = [
        ("First request for a new instance", results.first_request_s, 0.5, "{:.2f} s"),
        ("Compiles for 1,000 shapes", dict(results.compiles), 60, "{:.0f}"),
        ("Scratch memory, as a share of x", _scratch(others), 0.05, "{:.2%}"),
        ("Scratch memory in training, for x above 64 MiB", _scratch(large), 0.05, "{:.2%}"),
    ]
    costs = []
    for title, values, most, style in limits:
        if values:
            name = max(values, key=values.__getitem__)
            costs.append((title, _judged(values[name], most, style, is_limit=True), name))
    return f"{speeds}\n\n{_table(('Cost', 'Worst', 'Worst case'), costs)}" if costs else speeds


def _scratch(rows: Iterable[Row]) -> dict[str, float]:
    return {row.case.name.partition("/")[2]: row.scratch_share for row in rows}


def _judged(value: float, target: float | None, style: str, is_limit: bool = False) -> str:
    if target is None:
        return style.format(value)
    is_met = value <= target if is_limit else value >= target
    return f"{style.format(value)} ({'meets' if is_met else '**misses**'} {style.format(target)})"


def markdown(results: Results) -> str:
    peers = ", ".join(f"{title} {version}" for title, version in results.peers.items())
    wrong = [row.case.name for row in results.rows if not row.is_right]
    copy_rate = median(row.copy_gb_per_s for row in results.rows)
    parts = [
        f"# Kernels on {results.hardware}",
        f"`{results.command}`",
        f"Peers: {peers or 'none'}. Each time is the {results.statistic} of repeated runs on "
        f"resident data. A copy moves {copy_rate:,.0f} GB/s, read plus written. A case's "
        "bytes are its full-size inputs and outputs, each counted once.",
        f"**Wrong results: {'; '.join(wrong)}.**"
        if wrong
        else "Every element of every kernelserve result is within its accuracy bound.",
        *results.notes,
        summary(results),
    ]
    for group, rows in _grouped(results).items():
        if rows:
            rivals = [peer for peer in results.peers if any(peer in row.ms for row in rows)]
            header = ("Work", "Type", "Problem", "ms", "GB/s", OURS, *rivals, "Against the best")
            cells = (_cells(row, rivals) for row in rows)
            parts += [f"## {_HEADINGS[group]}", _table(header, cells)]
    parts.append("Shares are of the copy rate. † marks a result outside kernelserve's bounds.")
    return "\n\n".join(parts) + "\n"


def progress_line(row: Row) -> str:
    peers = "".join(f"  {name} {row.share(name):.0%}" for name in row.ms if name != OURS)
    lead = f"  {speedup:.2f}x" if (speedup := row.speedup()) else ""
    verdict = "" if row.is_right else f"  WRONG: {row.errors[OURS]:.3g} times the bound"
    figures = f"{row.ms[OURS]:8.3f} ms {row.gb_per_s():6.0f} GB/s {row.share():4.0%}"
    return f"{row.case.name:<57}{figures}{lead}{peers}  [{row.instance}]{verdict}"


def _cells(row: Row, peers: Iterable[str]) -> Sequence[str]:
    shares = (
        f"{row.share(name):.0%}{'†' * (row.errors[name] > 1)}" if name in row.ms else ""
        for name in (OURS, *peers)
    )
    case, speedup = row.case, row.speedup()
    rates = (f"{row.ms[OURS]:.3f}", f"{row.gb_per_s():,.0f}")
    lead = _TIMES.format(speedup) if speedup else ""
    return (case.work, case.dtype, case.problem, *rates, *shares, lead)


def _grouped(results: Results) -> dict[str, list[Row]]:
    return {name: [row for row in results.rows if row.case.group == name] for name in _HEADINGS}


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
