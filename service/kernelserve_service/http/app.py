"""The FastAPI application: the table of routes, behind the gate."""

from functools import cache

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from kernelserve_api.errors import InvalidRequest, NotFound, brief
from kernelserve_service.http.exchange import EXCHANGE
from kernelserve_service.http.gate import Gate
from kernelserve_service.http.openapi import document
from kernelserve_service.http.replies import Reply, json_reply
from kernelserve_service.http.route import Route
from kernelserve_service.http.routes import ROUTES
from kernelserve_service.node import Node


def create_app(node: Node) -> ASGIApp:
    """FastAPI, with a shortcut for fixed paths: its layers are a tenth of a small request."""
    framework = _create_framework(node)
    shortcuts = {
        (route.method, route.path): Gate(_Endpoint({route.method: route}), node)
        for route in ROUTES
        if "{" not in route.path
    }

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await shortcuts.get((scope["method"], scope["path"]), framework)(scope, receive, send)

    return app


def _create_framework(node: Node) -> FastAPI:
    app = FastAPI(title="kernelserve", redoc_url=None, swagger_ui_oauth2_redirect_url=None)
    app.openapi = cache(  # type: ignore[method-assign]
        lambda: document(ROUTES, needs_token=node.token is not None)
    )
    app.router.redirect_slashes = False
    for path in dict.fromkeys(route.path for route in ROUTES):
        routes = {route.method: route for route in ROUTES if route.path == path}
        app.add_route(path, _Endpoint(routes), methods=list(routes))  # type: ignore[arg-type]
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_middleware(Gate, node=node)
    return app


class _Endpoint:
    """The routes of one path. As plain ASGI, it skips dependency injection, which none needs."""

    def __init__(self, routes: dict[str, Route]) -> None:
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._routes.get(scope["method"]) or self._routes["GET"]  # for HEAD
        exchange = scope[EXCHANGE]
        exchange.route = route.path
        reply = await route.handler(exchange)
        await reply(scope, receive, send)


async def _no_such_route(request: Request, error: Exception) -> Reply:
    assert isinstance(error, HTTPException)
    path = brief(request.scope["path"])
    if error.status_code == 405 and error.headers:
        allowed = error.headers["Allow"]
        wrong = InvalidRequest(f"{path} takes {allowed}, not {request.method}")
        return json_reply(wrong.to_json(), status=405, headers={"allow": allowed})
    raise NotFound(f"there is no route {path}: /docs lists them")
