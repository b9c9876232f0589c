"""The flags that describe a problem with no data, for `profile` and `explain`."""

from functools import wraps
from inspect import signature
from typing import Annotated, Any

import typer

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.formats.query import fields_from_text
from kernelserve_cli.arguments import Command, with_parameters
from kernelserve_cli.flags import chain_of


def _field(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=help, metavar=metavar, rich_help_panel="The operation's fields"
    )


def _problem(
    operation: Annotated[str, typer.Argument(help="Such as layernorm or reduce.")],
    shape: Annotated[str, typer.Option(metavar="4000,2000", help="The shape of x.")],
    dtype: Annotated[str, typer.Option(help="The type of x.")] = "float32",
    op: Annotated[str | None, _field("The reduction, such as max.")] = None,
    axes: Annotated[list[str] | None, _field("The axes that a slice spans.", metavar="0,2")] = None,
    indices: Annotated[bool, _field("Find the indices too.", "--indices")] = False,
    groups: Annotated[str | None, _field("For groupnorm.", metavar="N")] = None,
    steps: Annotated[list[str] | None, _field("For map.", metavar="exp,sqrt")] = None,
    bins: Annotated[str | None, _field("For histogram.", metavar="N")] = None,
    q: Annotated[str | None, _field("For quantile.", "--q", metavar="0.5,0.9")] = None,
    out_dtype: Annotated[
        str | None, _field("The type of y, as for quantize.", metavar="TYPE")
    ] = None,
    others: Annotated[
        list[str] | None, _field("Any other, such as stats=true.", "--field", metavar="NAME=VALUE")
    ] = None,
) -> dict[str, Any]:
    named = {"shape": shape, "op": op, "groups": groups, "bins": bins, "q": q}
    named |= {"out_dtype": out_dtype, "indices": "FLATTENED_INDICES" if indices else None}
    pairs = [(name, text) for name, text in named.items() if text is not None]
    pairs += [("axes", text) for text in axes or ()]
    pairs += [("steps", chain_of(text)) for text in steps or ()]
    fields = fields_from_text([*pairs, *(pair("--field", text) for text in others or ())])
    lengths = fields.pop("shape")
    lengths = [lengths] if isinstance(lengths, int) else lengths
    return {"operation": operation, "shape": lengths, "dtype": dtype, "fields": fields}


def with_problem(command: Command) -> Command:
    """Gives a command these flags in place of its first parameter, which gets what they say."""
    flags, (_, *own) = signature(_problem).parameters, signature(command).parameters.values()

    @wraps(command)
    def with_flags(**given: Any) -> None:
        command(_problem(**{name: given.pop(name) for name in flags}), **given)

    return with_parameters(with_flags, [*flags.values(), *own])


def pair(flag: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InvalidRequest(f"{flag} takes NAME=VALUE, not {brief(text)}")
    return name, value
