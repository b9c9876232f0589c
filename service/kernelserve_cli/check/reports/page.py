"""One HTML page. It has no script, and loads nothing."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from kernelserve_cli.check.reports.charts import burn_in_line, speed_bars
from kernelserve_cli.check.reports.markup import Child, tag
from kernelserve_cli.check.results import DeviceReport, Report, Tally

SHOWN_FAULTS = 10
_BURN_IN_NOTE = "GB/s over time. A red dot marks wrong results, and a red line a loss."


def as_page(report: Report) -> bytes:
    passed = sum(device.verdict == "pass" for device in report.devices)
    headline = f"{passed} of {len(report.devices)} devices passed"
    if len(report.devices) == 1:
        (device,) = report.devices
        headline = f"{device.device} " + ("passed" if passed else f"is {device.verdict}")
    if report.refusals:
        headline += ", but the check is incomplete"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{headline} · kernelserve check"),
        tag("link", rel="icon", href="data:,"),
        tag("style", files(__package__).joinpath("page.css").read_text("utf-8")),
    )
    about = f"{report.node} · {report.date:%Y-%m-%d %H:%M %Z} · kernelserve {report.kernelserve}"
    body = tag(
        "body",
        tag("h1", headline),
        tag("p.note", about),
        _devices(report),
        *_section("Failures", "", _failures(report)),
        *_section("Refused by the service", "", (tag("p", each) for each in report.refusals)),
        *_section("Burn-in", _BURN_IN_NOTE, _cards(_burn_ins(report))),
        *_section("Speed", _speed_note(report), _cards(_speeds(report))),
        *_section("Accuracy and facts", "", map(_details, report.labels, report.devices)),
    )
    html = tostring(tag("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!doctype html>\n{html}\n".encode()


def _speed_note(report: Report) -> str:
    if not any(device.standards for device in report.devices):
        return "In GB/s. There was no baseline and no like neighbour to compare with."
    return (
        "In GB/s, and as a share of the baseline or of the like neighbours' median, whichever is "
        f"higher. A device is slow below the mark, at {report.slow_below:.0%}."
    )


def _section(title: str, note: str, parts: Iterable[Element]) -> list[Child]:
    found = list(parts)
    return [tag("h2", title), tag("p.note", note) if note else None, *found] if found else []


def _cards(figures: Iterable[Element]) -> list[Element]:
    return [cards] if len(cards := tag("div.cards", *figures)) else []


def _table(headings: Sequence[str], rows: Iterable[Sequence[Child]]) -> Element:
    head = tag("tr", *(tag("th", heading) for heading in headings)) if headings else None
    lines = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div.scroll", tag("table", head, *lines))


def _badge(device: DeviceReport) -> Element:
    return tag(f"span.badge.{device.verdict}", device.verdict)


def _devices(report: Report) -> Element:
    def row(each: DeviceReport) -> list[Child]:
        cases = "{} passed, {} failed, {} skipped".format(*Tally.of(each.cases))
        return [
            _badge(each),
            each.device,
            each.replica,
            each.model,
            each.driver,
            each.compiler,
            cases,
        ]

    headings = ("Verdict", "Device", "Replica", "Model", "Driver", "Compiler", "Cases")
    return _table(headings, map(row, report.devices))


def _failures(report: Report) -> Iterator[Element]:
    """Failures that one command repeats stand together, above it."""
    for label, device in report.labelled:
        faults = {case.name: case.findings.faults for case in device.cases}
        for repeat, failures in device.failures_by_command():
            card = tag("div.failure", tag("h3", _badge(device), f" {label}"))
            for failure in failures:
                lines = faults.get(failure.test) or [failure.message]
                more = [f"... and {len(lines) - SHOWN_FAULTS} more"] * (len(lines) > SHOWN_FAULTS)
                card.append(
                    tag(
                        "pre", tag("b", failure.test), "  " + "\n".join(lines[:SHOWN_FAULTS] + more)
                    )
                )
            card.append(tag("p", tag("span.note", "To repeat: "), tag("code", repeat)))
            yield card


def _burn_ins(report: Report) -> Iterator[Element]:
    for label, device in report.labelled:
        if (log := device.burn_in) and log.samples:
            summary = (
                f"{log.wrong_results:,} of {log.results:,} wrong · "
                f"{log.resident_bytes / 2**30:.3g} GiB · {log.busy_share:.0%} busy"
            )
            chart = burn_in_line(report, log, is_lost=device.verdict == "lost")
            yield tag(
                "figure", tag("h3", _badge(device), f" {label}"), chart, tag("p.note", summary)
            )


def _speeds(report: Report) -> Iterator[Element]:
    """A lone device's tests side by side, or else each test's devices."""
    first, *others = report.devices
    if first.speed and not others:
        yield tag("figure", speed_bars(report, [(test, first, test) for test in first.speed]))
        return
    for test in report.speed_tests:
        rows = [(label, each, test) for label, each in report.labelled if test in each.speed]
        yield tag("figure", tag("h3", test), speed_bars(report, rows))


def _details(label: str, device: DeviceReport) -> Element:
    def row(group: str, tally: Tally) -> list[Child]:
        meter = tag("meter", value=min(tally.worst_share, 1))
        worst = tag("span", meter, f" {tally.worst_share:.3g}")
        return [group, *map(str, tally[:3]), worst, tally.worst_case.partition("/")[2]]

    headings = ("Group", "Passed", "Failed", "Skipped", "Worst error over its bound", "In case")
    remarks = [
        (case.name, f"skipped: {case.skipped}" if case.skipped else ", ".join(case.findings.notes))
        for case in device.cases
    ]
    return tag(
        "details",
        tag("summary", f"{label}, at {device.sizes} sizes"),
        _table(headings, (row(*each) for each in device.groups())),
        _table((), (each for each in remarks if each[1])),
        _table((), ((name, str(value)) for name, value in device.facts.items())),
    )
