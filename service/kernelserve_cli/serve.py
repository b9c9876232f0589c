"""`kernelserve serve`. Its flags are made from the fields of `Settings`."""

from inspect import Parameter
from typing import Any

import typer
from pydantic.fields import FieldInfo

from kernelserve_cli.arguments import with_parameters
from kernelserve_cli.replicas import names_several
from kernelserve_service.settings import ENV_PREFIX, Settings, flag

_EXAMPLE = '{"x": [[1, 5, 2], [7, 0, 7]], "op": "MAX", "axes": [1]}'
_METAVARS = {
    "bytes": "SIZE",
    "s": "SECONDS",
    "certfile": "FILE",
    "keyfile": "FILE",
    "socket": "PATH",
}


def register(app: typer.Typer) -> None:
    options = [_option(name, field) for name, field in Settings.model_fields.items()]
    app.command(epilog=f"Each flag is also a variable, such as {ENV_PREFIX}MAX_BODY_BYTES=1GiB.")(
        with_parameters(serve, options)
    )


def serve(**flags: Any) -> None:
    """Run the service, on one device or on several."""
    from kernelserve_cli.replicas import balanced
    from kernelserve_service.server import Server

    settings = Settings.load(
        **{name: value for name, value in flags.items() if value not in (None, [])}
    )
    if names_several(settings.device):
        balanced.serve(settings, announce)
    else:
        server = Server(settings)
        announce(server.device, server.url, server.needs_token)
        server.run()


def announce(device: str, url: str, needs_token: bool) -> None:
    authorization = ' -H "authorization: Bearer $TOKEN"' if needs_token else ""
    # One write, newline and all, or a line of the log could land in the middle.
    print(
        f"kernelserve is serving {device} at {url}\n"
        f"Try: curl {url}/v1/reduce{authorization} "
        f"-H 'content-type: application/json' -d '{_EXAMPLE}'\n",
        end="",
        flush=True,
    )


def _option(name: str, field: FieldInfo) -> Parameter:
    """Values stay text here: `Settings` reads a flag exactly as it reads a variable."""
    is_switch = field.annotation is bool
    last_word = name.rpartition("_")[2]
    option = typer.Option(
        None,
        flag(name),
        help=(field.description or "").replace("[", r"\["),
        metavar="" if is_switch else _METAVARS.get(last_word, last_word.upper()),
        show_default=str(field.default) if field.default else False,
    )
    is_repeatable = isinstance(field.default, tuple)
    annotation = bool | None if is_switch else list[str] | None if is_repeatable else str | None
    return Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=annotation)
