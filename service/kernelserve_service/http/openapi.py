"""What FastAPI cannot infer for the OpenAPI document, since our routes read their own bodies."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import Route

from kernelserve_api.errors import STATUS_OF_CODE
from kernelserve_api.replies import Error
from kernelserve_service.http.exchange import EXCHANGE
from kernelserve_service.http.gate import HEALTH_PATHS
from kernelserve_service.http.replies import JSON, BufferResponse, to_json
from kernelserve_service.http.schemas import REFERENCE, restate

Schema: TypeAlias = type[BaseModel] | Mapping[str, Any]
Content: TypeAlias = Mapping[str, Schema]
"""A body's schema for each media type."""

BINARY: Schema = {"type": "string", "format": "binary"}
ANY_OBJECT: Content = {JSON: {"type": "object", "additionalProperties": True}}

_TAGS = {"/v1": "kernelserve", "/v2": "Open Inference Protocol"}
_ERROR_STATUSES = sorted(set(STATUS_OF_CODE.values()))

_mentioned: dict[type[BaseModel], None] = {}


def described(
    summary: str,
    reply: Content | None = None,
    body: Content | None = None,
    parameters: Sequence[Mapping[str, Any]] = (),
) -> dict[str, Any]:
    """Keywords for a route's decorator."""
    extra: dict[str, Any] = {"parameters": list(parameters)}
    if body:
        extra["requestBody"] = {"required": True, "content": _content(body)}
    responses = {200: {"content": _content(reply)}} if reply else {}
    return {"summary": summary, "responses": responses, "openapi_extra": extra}


def parameter(place: str, name: str, description: str, **schema: Any) -> dict[str, Any]:
    return {
        "in": place,
        "name": name,
        "required": place == "path",
        "description": description,
        "schema": {"type": "string"} | schema,
    }


def operation_id(route: APIRoute) -> str:
    return "_".join([min(route.methods or ()).lower(), *re.findall(r"\w+", route.path)])


def complete(document: dict[str, Any], *, needs_token: bool) -> dict[str, Any]:
    """Add the models that `described` has seen, the errors and the token to FastAPI's document."""
    components = document.setdefault("components", {})
    components["responses"] = {f"Error{status}": _error(status) for status in _ERROR_STATUSES}
    components.setdefault("securitySchemes", {})["token"] = {"type": "http", "scheme": "bearer"}
    models = [(model, "validation") for model in _mentioned]
    _, definitions = models_json_schema(models, ref_template=REFERENCE)  # type: ignore[arg-type]
    restate(definitions["$defs"])
    components.setdefault("schemas", {}).update(definitions["$defs"])
    for path, operations in document["paths"].items():
        for operation in operations.values():
            for status in [503] if path in HEALTH_PATHS else _ERROR_STATUSES:
                error = {"$ref": f"#/components/responses/Error{status}"}
                operation["responses"].setdefault(str(status), error)
            operation.setdefault("tags", [_TAGS.get(path[:3], "monitoring")])
            is_guarded = needs_token and path not in HEALTH_PATHS
            operation.setdefault("security", [{"token": []}] if is_guarded else [])
    return document


def serve_off_the_loop(app: FastAPI) -> None:
    """FastAPI's own route makes the document on the event loop, and spells it anew each time."""
    spell = cache(lambda: to_json(app.openapi()))

    async def document(request: Request) -> Response:
        text = await request.scope[EXCHANGE].scheduler.text.report(spell)
        return BufferResponse([text], JSON)

    for position, route in enumerate(app.routes):
        if isinstance(route, Route) and route.path == app.openapi_url:
            app.routes[position] = Route(route.path, document, include_in_schema=False)


def _error(status: int) -> dict[str, Any]:
    codes = [f"`{code}`" for code, its_status in STATUS_OF_CODE.items() if its_status == status]
    return {"description": " or ".join(codes), "content": _content({JSON: Error})}


def _content(content: Content) -> dict[str, Any]:
    return {media_type: _media(schema) for media_type, schema in content.items()}


def _media(schema: Schema) -> dict[str, Any]:
    if not isinstance(schema, type):
        return {"schema": schema}
    _mentioned[schema] = None
    media = {"schema": {"$ref": REFERENCE.format(model=schema.__name__)}}
    if example := getattr(schema, "example", None):
        media["example"] = example
    return media
