"""A check on a terminal, or in a log."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kernelserve_cli.check.results import BurnIn, DeviceReport, Report, Tally, rate_text
from kernelserve_cli.check.runner import Verdict

SHOWN_FAULTS = 3
SHOWN_SKIPS = 10
SHOWN_COMMANDS = 5

_STYLES = {"pass": "bold green", "slow": "bold yellow", "wrong": "bold red", "lost": "bold red"}
_LEVELS = "▁▂▃▄▅▆▇█"
_SPARKLINE_WIDTH = 16
_DEVICES_PER_TABLE = 4


def print_devices(console: Console, report: Report, losses: Sequence[str | None]) -> None:
    """All the facts of a lone device, or a line for each of several."""
    table = Table.grid(padding=(0, 2))
    for (label, device), loss in zip(report.labelled, losses, strict=True):
        if len(losses) == 1 and not loss:
            known = {"driver": device.driver, "compiler": device.compiler}
            for name, value in (device.facts | {k: v for k, v in known.items() if v}).items():
                table.add_row(Text(name, "dim"), Text(str(value)))
        else:
            table.add_row(label, Text(loss, "red") if loss else _description(device, label))
    console.print(table)


def print_failure(console: Console, verdict: Verdict, prefix: str) -> None:
    """In one piece, since other devices print too."""
    faults = verdict.findings.faults
    lines = [Text(f"{prefix}FAILED {verdict.name}", "bold red"), *map(Text, faults[:SHOWN_FAULTS])]
    if len(faults) > SHOWN_FAULTS:
        lines.append(Text(f"... and {len(faults) - SHOWN_FAULTS} more"))
    console.print(Text("\n").join(lines), soft_wrap=True)


def print_summary(console: Console, report: Report) -> None:
    if len(report.devices) == 1:
        _print_groups(console, report.devices[0])
    else:
        tallies = [(label, Tally.of(device.cases)) for label, device in report.labelled]
        _print_tallies(console, "device", tallies)
    _print_skips(console, report)
    _print_speeds(console, report)
    _print_burn_ins(console, report)
    for label, device in report.labelled:
        _print_failures(console, label, device)
    for label, device in report.labelled:
        passed, failed, skipped, *_ = Tally.of(device.cases)
        checks = sum(case.findings.checks for case in device.cases)
        total = f"{passed} passed, {failed} failed, {skipped} skipped on {label}"
        line = f"{total} ({checks:,} checks, {device.sizes} sizes)"
        if (
            len(report.devices) > 1
            or device.verdict in ("slow", "lost")
            or device.speed
            or device.burn_in
        ):
            line = f"{device.verdict.upper():<5}  {line}"
        console.print(Text(line, _STYLES[device.verdict]), soft_wrap=True)
    if refusals := report.refusals:
        heading = f"\nINCOMPLETE: the service refused {len(refusals):,} of the tests"
        console.print(Text(heading, "bold red"))
        more = ["... and more; --report has them all"] * (len(refusals) > SHOWN_SKIPS)
        console.print(Text("\n".join(refusals[:SHOWN_SKIPS] + more)), soft_wrap=True)


def _description(device: DeviceReport, label: str) -> str:
    other_name = device.device if label != device.device else device.replica
    return "; ".join(filter(None, (other_name, device.model, device.driver, device.compiler)))


def _table(first: str, *numbers: str) -> Table:
    columns = (Column(heading, justify="right", overflow="fold") for heading in numbers)
    return Table(Column(first, no_wrap=True), *columns, box=box.SIMPLE_HEAD, collapse_padding=True)


def _print_tallies(console: Console, kind: str, tallies: Sequence[tuple[str, Tally]]) -> None:
    table = _table(kind, "passed", "failed", "skipped", "worst/bound")
    table.add_column("in case", overflow="fold")
    for name, tally in tallies:
        worst = f"{tally.worst_share:.3g}", tally.worst_case.removeprefix(f"{name}/")
        table.add_row(name, *map(str, tally[:3]), *worst, style="red" if tally.failed else None)
    console.print(table)


def _print_groups(console: Console, device: DeviceReport) -> None:
    _print_tallies(console, "group", list(device.groups()))
    notes = Table.grid(padding=(0, 2))
    for case in device.cases:
        if case.findings.notes:
            notes.add_row(case.name, *case.findings.notes)
    if notes.row_count:
        console.print(notes, "")


def _print_skips(console: Console, report: Report) -> None:
    skips: dict[str, dict[str, None]] = defaultdict(dict)
    for device in report.devices:
        for case in device.cases:
            if case.skipped:
                skips[case.skipped][case.name] = None
    for reason, names in skips.items():
        more = f" and {len(names) - SHOWN_SKIPS} more" if len(names) > SHOWN_SKIPS else ""
        console.print(Text(f"Skipped ({reason}): {', '.join([*names][:SHOWN_SKIPS])}{more}\n"))


def _print_speeds(console: Console, report: Report) -> None:
    """Each rate, with its share of the standard that it is held to."""

    def cell(device: DeviceReport, test: str) -> Text:
        rate, share = device.speed.get(test), device.share(test)
        text = (rate_text(rate) if rate else "") + (f" {share:4.0%}" if share else "")
        return Text(text, _STYLES["slow"] if report.is_slow(device, test) else "")

    measured = [(label, device) for label, device in report.labelled if device.speed]
    for start in range(0, len(measured), _DEVICES_PER_TABLE):
        labels, devices = zip(*measured[start : start + _DEVICES_PER_TABLE], strict=True)
        table = _table("GB/s", *labels)
        for test in report.speed_tests:
            table.add_row(test, *(cell(device, test) for device in devices))
        console.print(table)


def _print_burn_ins(console: Console, report: Report) -> None:
    table = _table("burn-in", "GiB", "busy", "results", "wrong", "GB/s", "at end")
    table.add_column("over time", no_wrap=True)
    for label, device in report.labelled:
        if (log := device.burn_in) and log.samples:
            table.add_row(
                label,
                f"{log.resident_bytes / 2**30:.3g}",
                f"{log.busy_share:.0%}",
                f"{log.results:,}",
                f"{log.wrong_results:,}",
                *(rate_text(log.samples[at].gb_per_s) for at in (0, -1)),
                _sparkline(log),
                style="red" if log.wrong_results else None,
            )
    if table.row_count:
        console.print(table)


def _sparkline(log: BurnIn) -> str:
    """The lowest rate of each stretch, from 0 to the highest."""
    rates = [sample.gb_per_s for sample in log.samples]
    stretches = groupby(enumerate(rates), key=lambda pair: pair[0] * _SPARKLINE_WIDTH // len(rates))
    lows = (min(rate for _, rate in stretch) / max(rates) for _, stretch in stretches)
    return "".join(_LEVELS[round(low * (len(_LEVELS) - 1))] for low in lows)


def _print_failures(console: Console, label: str, device: DeviceReport) -> None:
    """Failures that one command repeats stand together, above it."""
    groups = device.failures_by_command()
    for repeat, failures in groups[:SHOWN_COMMANDS]:
        for failure in failures:
            first_line = failure.message.partition("\n")[0]
            name = Text(f"{label} {failure.test}", _STYLES[device.verdict])
            console.print(Text.assemble(name, f": {first_line}"), soft_wrap=True)
        console.print(Text(f"  To repeat: {repeat}\n"), soft_wrap=True)
    if more := sum(len(failures) for _, failures in groups[SHOWN_COMMANDS:]):
        console.print(Text(f"... and {more} more on {label}; --report has them all\n"))
