"""The commands for your own kernels: `launch`, `evaluate` and `compile`, and `explain`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelserve_api.formats.query import fields_from_text
from kernelserve_api.printing import escaped_lines
from kernelserve_api.replies import CompiledKernel, Evaluation, LaunchRun, Reply
from kernelserve_api.requests.programs import EvaluateRequest, LaunchRequest
from kernelserve_cli.arguments import Output, writer
from kernelserve_cli.connection import CacheDir, Device, Token, Url, connect
from kernelserve_cli.display import figure, print_arrays, print_table
from kernelserve_cli.jobs import read_job, read_text
from kernelserve_cli.problems import pair, with_problem

Job = Annotated[Path, typer.Argument(help="The request, as TOML or JSON.", show_default=False)]
Seed = Annotated[int | None, typer.Option(help="Of the random inputs, in place of the job's.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
Arch = Annotated[
    str | None, typer.Option(metavar="gfx942", help="The target. Default: the device's.")
]
Assembly = Annotated[bool, typer.Option("--assembly", help="Show each kernel's assembly.")]

_RESOURCES = ("registers", "shared_bytes", "scratch_bytes", "spills")


def register(app: typer.Typer) -> None:
    commands = {"launch": launch, "evaluate": evaluate, "compile": compile_file, "explain": explain}
    for name, command in commands.items():
        app.command(name, rich_help_panel="On kernels")(command)  # type: ignore[type-var]


def launch(
    job: Job,
    output: Output = None,
    seed: Seed = None,
    url: Url = None,
    token: Token = None,
    device: Device = None,
    cache_dir: CacheDir = None,
) -> None:
    """Run your own kernels once. It takes a job of `evaluate` too."""
    fields = _fields(job, seed)
    if fields.keys() - LaunchRequest.field_names:
        judged = EvaluateRequest(**fields)
        fields = {name: fields.get(name) for name in LaunchRequest.field_names}
        fields["defines"] = judged.usual_defines
    request = LaunchRequest(**fields | {"keep": None})
    with writer(output, request.output_names) as write:
        with connect(url, token, device, cache_dir, allow_kernels=True) as client:
            result = client.run(request)
        assert isinstance(result.run, LaunchRun)
        _print_text(result.run.printed)
        if write:
            write(result)
        else:
            print_arrays(result.outputs)


def evaluate(
    job: Job,
    seed: Seed = None,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
    device: Device = None,
    cache_dir: CacheDir = None,
) -> None:
    """Check and time your own kernels. It exits with 1 unless they pass."""
    request = EvaluateRequest(**_fields(job, seed))
    with connect(url, token, device, cache_dir, allow_kernels=True) as client:
        report = client.evaluate(request)
    if as_json:
        _print_json(report)
    else:
        _print_evaluation(report, list(request.tune))
    if report.status != "passed":
        raise typer.Exit(1)


def compile_file(
    file: Annotated[Path, typer.Argument(help="HIP or CUDA source.", show_default=False)],
    defines: Annotated[
        list[str] | None, typer.Option("--define", "-D", metavar="NAME=VALUE", help="A define.")
    ] = None,
    kernels: Annotated[
        list[str] | None,
        typer.Option("--kernel", metavar="f<float>", help="A template's instance to compile."),
    ] = None,
    arch: Arch = None,
    assembly: Assembly = False,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
    device: Device = None,
    cache_dir: CacheDir = None,
) -> None:
    """Compile your own kernels, and show what they take of a GPU."""
    source, values = (
        read_text(file),
        fields_from_text(
            pair("-D", text if "=" in text else f"{text}=1") for text in defines or ()
        ),
    )
    with connect(url, token, device, cache_dir, allow_kernels=True) as client:
        report = client.compile(source, values, kernels=kernels, arch=arch, assembly=assembly)
    if as_json:
        return _print_json(report)
    _print_text(report.log)
    return _print_kernels(report.kernels, _RESOURCES)


@with_problem
def explain(
    problem: dict[str, Any],
    arch: Arch = None,
    source: Annotated[bool, typer.Option("--source", help="Show each kernel's source.")] = False,
    assembly: Assembly = False,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
    device: Device = None,
    cache_dir: CacheDir = None,
) -> None:
    """Show the built-in kernels that a problem would run."""
    with connect(url, token, device, cache_dir) as client:
        report = client.explain(**problem, arch=arch, assembly=assembly)
    if as_json:
        return _print_json(report)
    _print_text(f"{problem['operation']} on {report.arch} runs {report.instance}")
    _print_kernels(report.kernels, ("grid", "block", *_RESOURCES))
    for kernel in report.kernels if source else ():
        _print_text(f"\n// {kernel.name}, with args {kernel.args}\n{kernel.source}")
    return None


def _fields(job: Path, seed: int | None) -> dict[str, Any]:
    return read_job(job) | ({} if seed is None else {"seed": seed})


def _print_text(text: str) -> None:
    if text:
        print(escaped_lines(text.removesuffix("\n")))


def _print_json(report: Reply) -> None:
    print(report.model_dump_json(indent=2, ensure_ascii=True))


def _cells(reply: Reply, fields: Sequence[str]) -> list[str]:
    return ["" if reply[field] is None else figure(reply[field], 4) for field in fields]


def _print_kernels(kernels: Sequence[CompiledKernel], fields: Sequence[str]) -> None:
    print_table(["kernel"], fields, ([each.name, *_cells(each, fields)] for each in kernels))
    for kernel in kernels:
        if kernel.assembly:
            _print_text(f"\n{kernel.name}:\n{kernel.assembly}")


def _print_evaluation(report: Evaluation, tuned: Sequence[str]) -> None:
    figures = ("kernel_ms", "gb_per_s", "copy_share", "speedup", "max_abs_error", "bias")
    known = [field for field in figures if any(each[field] is not None for each in report.results)]
    variants = [[str(each.defines[name]) for name in tuned] for each in report.results]
    pairs = list(zip(variants, report.results, strict=True))
    _print_text(report.results[0].printed)
    rows = ([*values, each.status, *_cells(each, known)] for values, each in pairs)
    print_table([*tuned, "status"], known, rows)
    for values, each in pairs[1:]:
        if each.status != "passed":
            _print_text(f"\n{', '.join(map('{}={}'.format, tuned, values))}: {each.message}")
    _print_text(f"\n{report.status} on {report.device}, with seed {report.seed}: {report.message}")
    if not report.complete:
        print("The time limit left some variants or trials untried: raise time_limit_s.")
