"""A route: its handler, and what the OpenAPI document says about it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from pydantic import BaseModel
from starlette.responses import Response

from kernelserve_service.http.exchange import Exchange

Schema: TypeAlias = type[BaseModel] | Mapping[str, Any]
Content: TypeAlias = Mapping[str, Schema]
"""A body's schema for each media type."""

BINARY: Schema = {"type": "string", "format": "binary"}
ANY_OBJECT: Content = {"application/json": {"type": "object"}}


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    handler: Callable[[Exchange], Awaitable[Response]]
    summary: str
    reply: Content = field(default_factory=dict)
    body: Content = field(default_factory=dict)
    parameters: Sequence[Mapping[str, Any]] = ()
    status: int = 200


def parameter(place: str, name: str, description: str, **schema: Any) -> dict[str, Any]:
    return {
        "in": place,
        "name": name,
        "required": place == "path",
        "description": description,
        "schema": {"type": "string"} | schema,
    }
