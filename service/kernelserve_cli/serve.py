"""`kernelserve serve`. Its flags are made from the fields of `Settings`."""

from inspect import Parameter
from typing import Any

import typer
from pydantic.fields import FieldInfo

from kernelserve_cli.arguments import with_parameters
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
    """Run the service on one device."""
    from kernelserve_service.server import Server

    settings = Settings.load(
        **{name: value for name, value in flags.items() if value not in (None, [])}
    )
    server = Server(settings)
    authorization = ' -H "authorization: Bearer $TOKEN"' if server.needs_token else ""
    print(
        f"kernelserve is serving {server.device} at {server.url}\n"
        f"Try: curl {server.url}/v1/reduce{authorization} "
        f"-H 'content-type: application/json' -d '{_EXAMPLE}'",
        flush=True,
    )
    server.run()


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
