"""`kernelserve profile`."""

import json
import math
from functools import partial
from typing import Annotated, Any, TypeAlias

import typer
from rich.bar import Bar
from rich.console import Console
from rich.table import Column, Table

from kernelserve import Client, InvalidRequest, KernelServeError
from kernelserve_api.replies import Profile, ProfileProgress
from kernelserve_cli.connection import (
    CacheDir,
    Devices,
    Token,
    Url,
    connect,
    is_several,
    running_service,
)
from kernelserve_cli.display import print_table
from kernelserve_cli.fleet import Member, fleet, labels
from kernelserve_cli.problems import with_problem
from kernelserve_cli.progress import Row, at_once
from kernelserve_cli.terminal import Terminal, error_line

_BAR_WIDTH = 12

Outcome: TypeAlias = Profile | KernelServeError


@with_problem
def profile(
    problem: dict[str, Any],
    instances: Annotated[
        list[str] | None,
        typer.Option(
            "--instance",
            metavar="NAME",
            help="Try only these: a name, or a pattern such as 'cpu_rows*'. May be repeated.",
        ),
    ] = None,
    save: Annotated[
        bool, typer.Option("--save", help="Make the winner the node's default for such problems.")
    ] = False,
    time_limit_s: Annotated[
        float | None, typer.Option(help="Start no more instances after this. Default: 60.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    each_replica: Annotated[
        bool, typer.Option("--each-replica", help="Profile every replica behind the URL.")
    ] = False,
    url: Url = None,
    token: Token = None,
    device: Devices = None,
    cache_dir: CacheDir = None,
) -> None:
    """Check and time the kernel instances on a problem, fastest first."""
    arguments = problem | {"instances": instances, "save": save, "time_limit_s": time_limit_s}
    shape = ",".join(map(str, problem["shape"]))
    title = f"{problem['operation']} of {problem['dtype']} ({shape})"
    is_private = not running_service(url, device, cache_dir)
    if each_replica or (is_private and is_several(device)):
        with fleet(url, token, device, cache_dir) as members:
            outcomes = _profile_each(arguments, members)
        if as_json:
            print(json.dumps({"devices": list(map(_as_json, members, outcomes))}, indent=2))
        else:
            _print_each(Terminal(), title, members, outcomes, wanted_saving=save)
    else:
        with connect(url, token, device, cache_dir) as client:
            work = partial(_profile, arguments)
            (report,) = at_once(Terminal(stderr=True), work, [client], {client: ""}, transient=True)
        if as_json:
            print(report.model_dump_json(indent=2, ensure_ascii=True))
        else:
            print_report(Terminal(), title, report, wanted_saving=save)
        outcomes = [report]
    if not all(isinstance(each, Profile) and all(r.ok for r in each.results) for each in outcomes):
        raise typer.Exit(1)


def _profile(arguments: dict[str, Any], client: Client, row: Row) -> Profile:
    """A log gets a line for each instance."""

    def show(step: ProfileProgress) -> None:
        line = f"{step.done}/{step.total} {step.instance}"
        row.show(step.done, step.total, step.instance, log=line)

    row.show(0, None, "making the data")
    return client.profile(progress=show, **arguments)


def _profile_each(arguments: dict[str, Any], members: list[Member]) -> list[Outcome]:
    """One that fails stops no other. If all refuse the problem, that is the command's error."""

    def attempt(member: Member, row: Row) -> Outcome:
        try:
            with member.client() as client:
                return _profile(arguments, client, row)
        except KernelServeError as error:
            row.show(0, 0, "failed")
            return error

    named = dict(zip(members, _labels(members), strict=True))
    outcomes = at_once(Terminal(stderr=True), attempt, members, named, transient=True)
    refusals = [each for each in outcomes if isinstance(each, InvalidRequest)]
    if len(refusals) == len(members):
        raise refusals[0]
    return outcomes


def _labels(members: list[Member]) -> list[str]:
    return labels([(member.device, member.replica) for member in members])


def _as_json(member: Member, outcome: Outcome) -> dict[str, Any]:
    found = (
        json.loads(outcome.model_dump_json()) if isinstance(outcome, Profile) else outcome.to_json()
    )
    return {"device": member.device, "replica": member.replica, **found}


def _print_each(
    console: Console,
    problem: str,
    members: list[Member],
    outcomes: list[Outcome],
    *,
    wanted_saving: bool,
) -> None:
    """Each one's table, and then their winners side by side."""
    rows = []
    for label, outcome in zip(_labels(members), outcomes, strict=True):
        console.out(f"{label}:", style="bold")
        if isinstance(outcome, Profile):
            print_report(console, problem, outcome, wanted_saving=wanted_saving)
            if best := next((result for result in outcome.results if result.ok), None):
                rates = (f"{rate:,.1f}" for rate in (best.gb_per_s, outcome.copy_gb_per_s))
                rows.append((label, best.instance, *rates))
            else:
                rows.append((label, "none was right", "", ""))
        else:
            console.out(error_line(outcome), style="red")
            rows.append((label, "FAILED", "", ""))
        console.out()
    print_table(("device", "fastest"), ("GB/s", "copy GB/s"), rows)


def print_report(console: Console, problem: str, report: Profile, *, wanted_saving: bool) -> None:
    numbers = (Column(name, justify="right", no_wrap=True) for name in ("ms", "GB/s", "of copy"))
    table = Table(
        Column("instance", overflow="fold"),
        *numbers,
        Column(min_width=_BAR_WIDTH // 2),
        Column("error", justify="right", no_wrap=True),
        box=None,
        pad_edge=False,
    )
    full_scale = max(1.0, *(result.copy_share for result in report.results))
    for result in report.results:
        name = result.instance + (" *" if result.instance == report.default else "")
        if math.isinf(result.kernel_ms):
            table.add_row(name, "", "", "", "", "FAILED", style="red")
            continue
        table.add_row(
            name,
            f"{result.kernel_ms:.4g}",
            f"{result.gb_per_s:,.1f}",
            f"{result.copy_share:.0%}",
            Bar(full_scale, 0, result.copy_share, width=_BAR_WIDTH),
            f"{result.max_error:.1e}" + ("" if result.ok else " WRONG"),
            style=None if result.ok else "red",
        )
    if not console.is_terminal:
        console.width = 160  # so that a name can be copied from a log in one piece
    console.out(f"{problem} on {report.device}, which copies at {report.copy_gb_per_s:,.1f} GB/s\n")
    console.print(table)
    console.out(f"\n* The default was {report.default}.")
    if any(math.isinf(result.kernel_ms) for result in report.results):
        console.out("What FAILED did not compile or launch. The service's log says why.")
    if not report.complete:
        console.out("The time limit left some instances untried: raise --time-limit-s.")
    if report.saved:
        console.out(f"Saved {report.saved} as the default for such problems.")
    elif wanted_saving:
        is_any_right = any(result.ok for result in report.results)
        why = "this operation keeps no tuned default" if is_any_right else "none was right"
        console.out(f"Nothing was saved: {why}.")
