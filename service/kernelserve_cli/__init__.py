"""The `kernelserve` program. A command imports the service and the kernels only when it runs."""

import gc
import sys
from contextlib import suppress
from importlib.metadata import version
from io import TextIOWrapper
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from kernelserve_api.errors import KernelServeError
from kernelserve_cli import cache, check, custom, files, profile, serve
from kernelserve_cli.terminal import error_line

_NEW_OBJECTS_PER_COLLECTION = 50_000


class _Program(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        _hide_types_of_switches(self)


def _hide_types_of_switches(command: Any) -> None:
    """Typer's help would put `<bool>` after each, `--help` too, as if it took a value."""
    for parameter in command.get_params(typer.Context(command)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _hide_types_of_switches(subcommand)


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=_Program,
        help="Normalizations, reductions and more, from compiled, cached kernels.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_common_options)
    serve.register(app)
    files.register(app)
    custom.register(app)
    app.command()(profile.profile)
    app.command()(check.check)
    cache.register(app)
    return app


def main() -> None:
    # Modules live as long as the program. Walking them would take a fifth of a short command.
    gc.freeze()
    gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION)
    if isinstance(sys.stdout, TextIOWrapper):
        # A name may be beyond the stream's encoding, and a full disk must show before the exit.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        build_app()(prog_name="kernelserve")
    except (KernelServeError, OSError) as error:
        sys.exit(error_line(error))
    finally:
        _drop_unwritten()


def _drop_unwritten() -> None:
    """Python would try again as it exits, and replace the command's status with its own."""
    try:
        print(end="", flush=True)
    except OSError:
        with suppress(OSError):
            sys.stdout.close()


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
