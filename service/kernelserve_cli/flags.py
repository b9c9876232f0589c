"""A request model's fields as flags, and the flags' text as those fields' values."""

from collections.abc import Mapping
from inspect import Parameter
from typing import Any

import typer
from pydantic.fields import FieldInfo

from kernelserve_api.enums import Option, ReduceTensorIndices
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.formats.query import fields_from_text
from kernelserve_api.requests import OperationRequest

_NOT_FLAGS = {"x", "keep", "encoding"}
_CHAIN_HELP = "As in cos,exp,pow:base=2."
_SPELLINGS = {
    "axes": ("AXES", "As in 1 or 0,-1."),
    "q": ("SHARES", "As in 0.5 or 0.5,0.9."),
    "range": ("LOW,HIGH", "As in -1,1."),
    "quantize": ("TYPE", """As in int8, or '{"out_dtype": "int8", "group_size": 128}'."""),
}
"""The placeholder for a field's text, and an example of it."""


def flags_of(model: type[OperationRequest]) -> list[Parameter]:
    """The operation's own fields come before those that every operation has."""
    names = [name for name in model.model_fields if name not in _NOT_FLAGS]
    names.sort(key=lambda name: name in OperationRequest.model_fields)
    return [_flag(model, name, model.model_fields[name]) for name in names]


def fields_of(model: type[OperationRequest], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The request's fields from the flags that were given. Tensors are left out: they are files."""
    pairs: list[tuple[str, Any]] = []
    for name, given in flags.items():
        if name in model.tensor_fields or given is None:
            continue
        if isinstance(given, bool):
            pairs.append((name, ReduceTensorIndices(given) if name == "indices" else given))
        else:
            pairs += [
                (name, chain_of(text) if name in model.chain_fields else text) for text in given
            ]
    return fields_from_text(pairs)


def chain_of(text: str) -> Any:
    """The steps of `cos,pow:base=2`. JSON is left as it is."""
    is_json = text.lstrip().startswith(("[", "{"))
    return text if is_json else [_function(step.strip()) for step in text.split(",")]


def _flag(model: type[OperationRequest], name: str, field: FieldInfo) -> Parameter:
    help, metavar = field.description or "", name.rpartition("_")[2].upper()
    is_switch = field.annotation in (bool, ReduceTensorIndices)
    if name in model.tensor_fields:
        metavar = "FILE"
    elif name in model.chain_fields:
        help, metavar = f"{help} {_CHAIN_HELP}", "STEPS"
    elif name in _SPELLINGS:
        metavar, example = _SPELLINGS[name]
        help = f"{help} {example}"
    elif name == "indices":
        help = "Also give the position of each result, for min, max and amax."
    elif isinstance(field.annotation, type) and issubclass(field.annotation, Option):
        help, metavar = ", ".join(field.annotation.__members__).lower(), "NAME"

    default = None if field.is_required() else field.default
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else str(default).lower()
    dashed = name.replace("_", "-")
    option = typer.Option(
        ... if field.is_required() else None,
        f"--{dashed}/--no-{dashed}" if default is True else f"--{dashed}",
        help=help,
        metavar=None if is_switch else metavar,
        show_default=not is_switch and default is not None and (shown or False),
        hidden=name == "out_dtype" and not field.is_required() and _has_fixed_types(model),
    )
    # Keep every repeat of a flag. A list joins its repeats, and any other field refuses them.
    kind = bool if is_switch else str if metavar == "FILE" else list[str]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=kind | None)


def _has_fixed_types(model: type[OperationRequest]) -> bool:
    """Every request has `out_dtype`, but it is of use only for a `y` or a `dx`."""
    return {"y", "dx"}.isdisjoint(model.parse(model.example).output_names)


def _function(step: str) -> str | dict[str, Any]:
    name, has_constant, constant = step.partition(":")
    role, _, number = constant.partition("=")
    if not has_constant and name != "pow":
        return name
    try:
        return {"fn": name, role: float(number)}
    except ValueError:
        message = f"cannot read the step {step!r}: write pow:base=2 or pow:exponent=0.5"
        raise InvalidRequest(message) from None
