"""Restates the models' JSON schemas, so that a generated client gets useful types."""

import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from pydantic import TypeAdapter

from kernelserve_api.enums import Option
from kernelserve_api.errors import STATUS_OF_CODE
from kernelserve_api.functions import Functions
from kernelserve_api.tensors import Tensor
from kernelserve_service.http.replies import to_json

Json: TypeAlias = dict[str, Any]

REFERENCE = "#/components/schemas/{model}"

_UNIONS = {"Tensor": Tensor, "Functions": Functions}
_BALANCERS_CODE = "replica_lost"


def restate(schemas: dict[str, Json]) -> None:
    for name, union in _UNIONS.items():
        _name_union(schemas, name, union)
    for option in Option.__subclasses__():
        _spell_out(_name_union(schemas, option.__name__, option))
    for schema in _objects(schemas):
        _describe_defaults(schema)
    schemas["Error"]["properties"]["code"]["enum"] = [*STATUS_OF_CODE, _BALANCERS_CODE]


def _name_union(schemas: dict[str, Json], name: str, union: Any) -> Json:
    """Pydantic repeats a union in each field, so users could not name its type."""
    choices = TypeAdapter(union).json_schema(ref_template=REFERENCE)["anyOf"]
    reference = {"$ref": REFERENCE.format(model=name)}
    for schema in _objects(schemas):
        if all(choice in schema.get("anyOf", ()) for choice in choices):
            others = [choice for choice in schema.pop("anyOf") if choice not in choices]
            schema |= {"anyOf": [reference, *others]} if others else reference
    schemas[name] = {"title": name, "anyOf": choices}
    return schemas[name]


def _spell_out(option: Json) -> None:
    """A pattern such as `[Mm][Aa][Xx]` would become a plain string, which lets a typo pass."""
    named, _, any_case = option["anyOf"]
    names = re.findall(r"[A-Z]\w+", re.sub(r"[\[\]a-z]", "", any_case["pattern"]))
    named["enum"] = [*names, *map(str.lower, names)]
    option["anyOf"].remove(any_case)


def _describe_defaults(schema: Json) -> None:
    """Generators take a field with a `default` to be always there. Only in a reply is it so."""
    is_request = schema.get("additionalProperties") is False
    for field in schema.get("properties", {}).values():
        if field.get("default") is None:
            field.pop("default", None)
        elif is_request:
            default = to_json(field.pop("default")).decode()
            field["description"] = f"{field.get('description', '')} Default: `{default}`.".lstrip()


def _objects(value: object) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects(item)
