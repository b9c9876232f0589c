"""A request's fields from text, as a query string or a command line gives them."""

import math
from collections.abc import Iterable
from typing import Any

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import printable
from kernelserve_api.formats import json_text
from kernelserve_api.requests import OPERATIONS

_LISTS = {"axes", "pre", "post", "steps", "keep", "outputs", "shape", "range"}
_FLAGS = {
    name
    for model in OPERATIONS.values()
    for name, field in model.model_fields.items()
    if field.default is False
}
_WORDS = {"true": True, "false": False, "null": None}
_FLAG_WORDS = {"": True, "1": True, "0": False}


def fields_from_text(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Reads `0,2`, `true`, numbers, names and JSON. A list may also come one item at a time."""
    fields: dict[str, Any] = {}
    for name, text in pairs:
        try:
            value = _value(name, text.strip()) if isinstance(text, str) else text
        except InvalidRequest as error:
            raise InvalidRequest(f"{printable(name)}: {error}", field=printable(name)) from None
        if name not in fields:
            fields[name] = value
        elif name == "q":  # One alone stays a number, which adds no axis.
            fields[name] = _listed(fields[name]) + _listed(value)
        elif name in _LISTS and isinstance(value, list) and isinstance(fields[name], list):
            fields[name] = fields[name] + value
        else:
            raise InvalidRequest(f"{brief(name)} is given twice", field=printable(name))
    return fields


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _value(name: str, text: str) -> Any:
    if text.startswith(("[", "{")):
        return json_text.loads(text)
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if name in _FLAGS and text in _FLAG_WORDS:
        return _FLAG_WORDS[text]
    if name == "instance":
        return text
    if name in _LISTS or "," in text:
        return [_scalar(item.strip()) for item in text.split(",")] if text else []
    return _scalar(text)


def _scalar(text: str) -> int | float | str:
    try:
        if math.isfinite(value := float(text)):
            return int(text) if text.lstrip("+-").isdecimal() else value
    except ValueError:
        pass
    return text
