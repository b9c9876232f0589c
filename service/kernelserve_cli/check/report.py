"""Verdicts as a table for people, and as JUnit XML for CI systems."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from xml.etree import ElementTree

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelserve_cli.check.case import Case
from kernelserve_cli.check.runner import Verdict, run_cases
from kernelserve_cli.check.target import Target
from kernelserve_cli.display import counting_bar

SHOWN_FAULTS = 3
SHOWN_SKIPS = 10

_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def print_facts(console: Console, target: Target) -> None:
    table = Table.grid(padding=(0, 2))
    for name, value in target.facts.items():
        table.add_row(Text(name, "dim"), Text(str(value)))
    console.print(table)


def run_with_progress(
    console: Console, target: Target, cases: Sequence[Case], jobs: int
) -> list[Verdict]:
    """The verdicts, in the cases' order. A log gets a line for each tenth in place of the bar."""
    verdicts = {}
    with counting_bar(console) as progress:
        task = progress.add_task("", total=len(cases))
        for done, verdict in enumerate(run_cases(target, cases, jobs), 1):
            verdicts[verdict.name] = verdict
            progress.update(task, completed=done, description=verdict.name)
            if verdict.failed:
                print_failure(console, verdict)
            if not console.is_terminal and done % max(len(cases) // 10, 1) == 0:
                console.print(f"{done}/{len(cases)} cases")
    return [verdicts[case.name] for case in cases]


def print_failure(console: Console, verdict: Verdict) -> None:
    faults = verdict.findings.faults
    console.print(Text(f"FAILED {verdict.name}", "bold red"))
    for fault in faults[:SHOWN_FAULTS]:
        console.print(Text(fault), soft_wrap=True)
    if len(faults) > SHOWN_FAULTS:
        console.print(f"... and {len(faults) - SHOWN_FAULTS} more", highlight=False)


def print_summary(console: Console, target: Target, verdicts: Sequence[Verdict]) -> None:
    table = Table("group", box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in ("passed", "failed", "skipped", "worst/bound"):
        table.add_column(heading, justify="right")
    table.add_column("in case", overflow="fold")
    for group, members in groupby(verdicts, key=lambda verdict: verdict.name.split("/")[0]):
        cases = list(members)
        worst = max(cases, key=lambda verdict: verdict.findings.bound_share)
        share = worst.findings.bound_share
        table.add_row(
            group,
            *map(str, _counts(cases)),
            f"{share:.3g}",
            worst.name.split("/")[1] if share else "",
            style="red" if any(case.failed for case in cases) else None,
        )
    console.print(table)

    notes = Table.grid(padding=(0, 2))
    skips = defaultdict(list)
    for verdict in verdicts:
        if verdict.findings.notes:
            notes.add_row(verdict.name, *verdict.findings.notes)
        if verdict.skipped:
            skips[verdict.skipped].append(verdict.name)
    if notes.row_count:
        console.print(notes, "")
    for reason, names in skips.items():
        more = f" and {len(names) - SHOWN_SKIPS} more" if len(names) > SHOWN_SKIPS else ""
        console.print(Text(f"Skipped ({reason}): {', '.join(names[:SHOWN_SKIPS])}{more}\n"))

    passed, failed, skipped = _counts(verdicts)
    checks = sum(verdict.findings.checks for verdict in verdicts)
    total = f"{passed} passed, {failed} failed, {skipped} skipped on {target.name}"
    sizes = "small" if target.shrinks else "full"
    style = "bold red" if failed else "bold green"
    console.print(Text(f"{total} ({checks:,} checks, {sizes} sizes)", style))


def junit(target: Target, verdicts: Sequence[Verdict]) -> bytes:
    _, failed, skipped = _counts(verdicts)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=f"kernelserve check on {target.name}",
        tests=str(len(verdicts)),
        failures=str(failed),
        errors="0",
        skipped=str(skipped),
        time=f"{sum(verdict.seconds for verdict in verdicts):.3f}",
    )
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in target.facts.items():
        ElementTree.SubElement(properties, "property", name=name, value=str(value))
    suite.extend([_testcase(verdict) for verdict in verdicts])
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode()
    return _NOT_IN_XML.sub(lambda found: ascii(found[0]).strip("'"), text).encode()


def _testcase(verdict: Verdict) -> ElementTree.Element:
    group, name = verdict.name.split("/")
    findings = verdict.findings
    case = ElementTree.Element(
        "testcase", classname=group, name=name, time=f"{verdict.seconds:.3f}"
    )
    if verdict.failed:
        failure = ElementTree.SubElement(case, "failure", message=findings.faults[0].split("\n")[0])
        failure.text = "\n".join(findings.faults)
    elif verdict.skipped:
        ElementTree.SubElement(case, "skipped", message=verdict.skipped)
    measured = f"{findings.checks} checks, worst error {findings.bound_share:.3g} of its bound"
    ElementTree.SubElement(case, "system-out").text = ", ".join([measured, *findings.notes])
    return case


def _counts(verdicts: Sequence[Verdict]) -> tuple[int, int, int]:
    failed = sum(verdict.failed for verdict in verdicts)
    skipped = sum(bool(verdict.skipped) and not verdict.failed for verdict in verdicts)
    return len(verdicts) - failed - skipped, failed, skipped
