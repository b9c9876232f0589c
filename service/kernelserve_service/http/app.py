"""The FastAPI application: the routers, behind the gate."""

from functools import cache
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from starlette.exceptions import HTTPException

from kernelserve_api.errors import InvalidRequest, NotFound, brief
from kernelserve_service.http import openapi, pages
from kernelserve_service.http.gate import Gate
from kernelserve_service.http.replies import json_reply
from kernelserve_service.http.routes import ROUTERS, ROUTES
from kernelserve_service.node import Node

_DESCRIPTION = (
    "Normalizations, reductions and more, from compiled, cached kernels. Bodies are JSON, "
    "safetensors or .npy; a reply has the request's format unless `Accept` names another."
)


def create_app(node: Node, replica: str, token: bytes | None = None) -> FastAPI:
    app = FastAPI(
        title="kernelserve",
        version=version("kernelserve"),
        description=_DESCRIPTION,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        # A span would hold tensor ids, and even asking whether one is wanted slows a small call.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        generate_unique_id_function=openapi.operation_id,
        exception_handlers={404: _not_found, 405: _wrong_method},
    )
    for router in ROUTERS:
        app.include_router(router)
    for route in ROUTES:  # Probes and caches send HEAD, which FastAPI does not add by itself.
        if "GET" in (route.methods or ()):
            hidden = app.head(route.path, dependencies=route.dependencies, include_in_schema=False)
            hidden(route.endpoint)
    app.add_middleware(Gate, node=node, replica=replica, token=token)
    pages.add_to(app)
    inferred = app.openapi
    app.openapi = cache(  # type: ignore[method-assign]
        lambda: openapi.complete(inferred(), needs_token=token is not None)
    )
    openapi.serve_off_the_loop(app)
    return app


async def _not_found(request: Request, error: HTTPException) -> Response:
    if "endpoint" in request.scope:  # A route raised it.
        return await http_exception_handler(request, error)
    raise NotFound(f"there is no route {brief(request.scope['path'])}: /docs lists them")


async def _wrong_method(request: Request, error: HTTPException) -> Response:
    """FastAPI names only the methods of the first route that has the path."""
    path = request.scope["path"]
    request.scope.pop("route", None)  # It did not serve the request, so it is not counted.
    methods = {name for r in ROUTES if r.path_regex.match(path) for name in r.methods or ()}
    methods |= {"HEAD"} if "GET" in methods else set()
    allowed = ", ".join(sorted(methods)) or (error.headers or {}).get("Allow", "")
    wrong = InvalidRequest(f"{brief(path)} takes {allowed}, not {request.method}")
    return json_reply(wrong.to_json(), status=405, headers={"allow": allowed})
