"""The OpenAPI document. Routes read their own bodies, so FastAPI could not infer it."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from kernelserve_api.errors import STATUS_OF_CODE
from kernelserve_api.replies import Error
from kernelserve_service.http.gate import HEALTH_PATHS
from kernelserve_service.http.replies import JSON
from kernelserve_service.http.route import Content, Route, Schema

_REFERENCE = "#/components/schemas/{model}"
_DESCRIPTION = (
    "Layernorm and reductions from compiled, cached kernels. Bodies are JSON, safetensors or "
    ".npy; a reply has the request's format unless `Accept` names another."
)


def document(routes: Sequence[Route], *, needs_token: bool) -> dict[str, Any]:
    schemas = [Error, *(s for r in routes for s in (*r.body.values(), *r.reply.values()))]
    models: dict[type[BaseModel], None] = dict.fromkeys(s for s in schemas if isinstance(s, type))
    _, definitions = models_json_schema(
        [(model, "validation") for model in models], ref_template=_REFERENCE
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, needs_token)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "kernelserve",
            "version": version("kernelserve"),
            "description": _DESCRIPTION,
        },
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "responses": {f"Error{status}": _error(status) for status in _ERROR_STATUSES},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


_ERROR_STATUSES = sorted(set(STATUS_OF_CODE.values()))


def _operation(route: Route, needs_token: bool) -> dict[str, Any]:
    is_health = route.path in HEALTH_PATHS
    success: dict[str, Any] = {"description": "Success"}
    if route.reply:
        success["content"] = _content(route.reply)
    errors = {
        str(status): {"$ref": f"#/components/responses/Error{status}"}
        for status in ([503] if is_health else _ERROR_STATUSES)
    }
    operation = {
        "operationId": "_".join([route.method.lower(), *re.findall(r"\w+", route.path)]),
        "summary": route.summary,
        "tags": [_tag(route.path)],
        "parameters": list(route.parameters),
        "responses": {str(route.status): success, **errors},
        "security": [{"token": []}] if needs_token and not is_health else [],
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": _content(route.body)}
    return operation


def _tag(path: str) -> str:
    return {"v1": "kernelserve", "v2": "Open Inference Protocol"}.get(path[1:3], "monitoring")


def _error(status: int) -> dict[str, Any]:
    codes = [f"`{code}`" for code, its_status in STATUS_OF_CODE.items() if its_status == status]
    return {"description": " or ".join(codes), "content": _content({JSON: Error})}


def _content(content: Content) -> dict[str, Any]:
    return {media_type: _media(schema) for media_type, schema in content.items()}


def _media(schema: Schema) -> dict[str, Any]:
    if not isinstance(schema, type):
        return {"schema": schema}
    media = {"schema": {"$ref": _REFERENCE.format(model=schema.__name__)}}
    if example := getattr(schema, "example", None):
        media["example"] = example
    return media
