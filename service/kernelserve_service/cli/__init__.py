"""The `kernelserve` program. Each command module imports what is slow only when it runs."""

import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Annotated

import typer

from kernelserve._errors import KernelServeError

_COMMAND_MODULES = ("serve", "files", "profile", "check", "cache")


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Layernorm and reductions from compiled, cached kernels.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_common_options)
    for name in _COMMAND_MODULES:
        if find_spec(f"{__name__}.{name}"):
            import_module(f"{__name__}.{name}").register(app)
    return app


def main() -> None:
    try:
        build_app()(prog_name="kernelserve")
    except KernelServeError as error:
        sys.exit(f"error: {error}")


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
