"""The `kernelserve` program. A command imports the service and the kernels only when it runs."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from kernelserve_api.errors import KernelServeError
from kernelserve_cli import cache, check, files, profile, serve
from kernelserve_cli.terminal import error_line


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Layernorm and reductions from compiled, cached kernels.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_common_options)
    serve.register(app)
    files.register(app)
    app.command()(profile.profile)
    app.command()(check.check)
    cache.register(app)
    return app


def main() -> None:
    try:
        build_app()(prog_name="kernelserve")
    except KernelServeError as error:
        sys.exit(error_line(error))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kernelserve {version('kernelserve')}")
        raise typer.Exit


def _common_options(
    _: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass
