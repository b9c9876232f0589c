"""`kernelserve profile`."""

import math
from typing import Annotated, Any

import typer
from rich.bar import Bar
from rich.console import Console
from rich.table import Column, Table

from kernelserve import Client
from kernelserve_api.replies import Profile, ProfileProgress
from kernelserve_cli.connection import CacheDir, Device, Token, Url, connect
from kernelserve_cli.display import counting_bar
from kernelserve_cli.problems import with_problem
from kernelserve_cli.terminal import Terminal

_BAR_WIDTH = 12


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
    url: Url = None,
    token: Token = None,
    device: Device = None,
    cache_dir: CacheDir = None,
) -> None:
    """Check and time the kernel instances on a problem, fastest first."""
    arguments = problem | {"instances": instances, "save": save, "time_limit_s": time_limit_s}
    with connect(url, token, device, cache_dir) as client:
        report = _run_with_progress(client, arguments)
    if as_json:
        print(report.model_dump_json(indent=2, ensure_ascii=True))
    else:
        shape = ",".join(map(str, problem["shape"]))
        title = f"{problem['operation']} of {problem['dtype']} ({shape})"
        print_report(Terminal(), title, report, wanted_saving=save)
    if not all(result.ok for result in report.results):
        raise typer.Exit(1)


def _run_with_progress(client: Client, arguments: dict[str, Any]) -> Profile:
    """A log gets a line for each instance in place of the bar."""
    console = Terminal(stderr=True)
    with counting_bar(console, transient=True) as progress:
        task = progress.add_task("making the data", total=None)

        def show(step: ProfileProgress) -> None:
            progress.update(task, completed=step.done, total=step.total, description=step.instance)
            if not console.is_terminal:
                console.out(f"{step.done}/{step.total} {step.instance}")

        return client.profile(progress=show, **arguments)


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
