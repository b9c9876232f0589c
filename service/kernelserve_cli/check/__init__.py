"""`kernelserve check`: judge live services through the public SDK, each device by itself."""

import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelserve_api.errors import InvalidRequest, KernelServeError, Unauthorized
from kernelserve_cli.atomic import check_writable, replacing
from kernelserve_cli.connection import CacheDir, Devices, Replica, Token, Url, device_spec
from kernelserve_cli.replicas import names_all
from kernelserve_cli.terminal import Terminal


def _load_option(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Speed and burn-in")


def check(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="CASE", help="Run only the cases whose names hold one of these patterns."
        ),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Run a few cases, at small sizes.")
    ] = False,
    full_size: Annotated[
        bool, typer.Option("--full-size", help="Shrink nothing, even on a simulated device.")
    ] = False,
    reports: Annotated[
        list[Path] | None,
        typer.Option(
            "--report", metavar="FILE", help="Also write .json, .html or JUnit .xml. Repeat it."
        ),
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML, under any name.")
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs", "-j", min=1, metavar="N", help="How many cases run at once on each device."
        ),
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Name the cases, and stop.")] = False,
    speed: Annotated[
        bool, _load_option("Also measure copies, transfers and the main kernels.", "--speed")
    ] = False,
    baseline: Annotated[
        Path | None, _load_option("Hold speeds to this earlier JSON report's.", metavar="FILE")
    ] = None,
    slow_below: Annotated[
        str | None,
        _load_option("Of the baseline, or of like neighbours. Default: 85%.", metavar="SHARE"),
    ] = None,
    burn_in: Annotated[
        str | None,
        _load_option("Keep each device busy this long, such as 10m.", metavar="TIME"),
    ] = None,
    url: Url = None,
    token: Token = None,
    replica: Replica = None,
    device: Devices = None,
    cache_dir: CacheDir = None,
) -> None:
    """Test each device's answers against a reference, and its speed and endurance.

    It exits with 1 for a wrong answer, a lost device or a refused test, and 3 if one is only slow.
    """
    from kernelserve_cli.check.cases import select
    from kernelserve_cli.check.certify import Certification
    from kernelserve_cli.check.plan import Plan, duration, share
    from kernelserve_cli.check.reports import writers
    from kernelserve_cli.check.reports.terminal import print_summary
    from kernelserve_cli.check.standards import Baseline
    from kernelserve_cli.fleet import absent, fleet

    for pattern in patterns or ():
        if not select([pattern], quick=quick):
            among = "quick case" if quick else "case"
            raise InvalidRequest(f"no {among} has {pattern!r} in its name; --list names them")
    if list_only:
        print(*(case.name for case in select(patterns or (), quick=quick)), sep="\n")
        return
    plan = Plan(
        patterns=patterns or (),
        quick=quick,
        full_size=full_size,
        jobs=jobs,
        speed=speed or baseline is not None or slow_below is not None,
        slow_below=share("85%" if slow_below is None else slow_below),
        baseline=Baseline.read(baseline) if baseline else None,
        burn_in_s=None if burn_in is None else duration(burn_in),
        cache_dir=cache_dir,
    )

    console, wanted = Terminal(), writers(reports or (), junit)
    for path in wanted:
        if baseline and path.resolve() == baseline.resolve():
            raise InvalidRequest(f"the report {path} would replace the baseline: name another file")
        check_writable(path)
    with ExitStack() as stack:
        try:
            members = stack.enter_context(fleet(url, token, device, cache_dir, replica))
        except KernelServeError as error:
            if not wanted or isinstance(error, InvalidRequest | Unauthorized):
                raise
            # An earlier report must not stand for this check.
            members = [absent(url, device, replica, str(error))]
        else:
            address = members[0].address
            is_every_gpu = not address and names_all(device_spec(device))
            if plan.baseline and not replica and (is_every_gpu or address == plan.baseline.node):
                members += plan.baseline.missing_from(members)
        if members[0].address:  # That service would keep a burn-in's tensors for an hour.
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        report = stack.enter_context(Certification(console, members, plan)).run()
    with ExitStack() as outputs:  # Each is tried, whatever becomes of the others.
        outputs.callback(print_summary, console, report)
        for path, writer in wanted.items():
            outputs.callback(_write, path, writer(report))
    raise typer.Exit(report.exit_status)


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)
