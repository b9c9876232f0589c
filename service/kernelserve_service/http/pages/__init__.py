"""The pages for a browser. They hold no data: their scripts fetch it, and ask for the token."""

from functools import cache, partial
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kernelserve_service.http.replies import BufferResponse

_SWAGGER = [
    files("fastapi_offline") / "static" / n for n in ("swagger-ui.css", "swagger-ui-bundle.js")
]
_FILES = {f"/pages/{f.name}": f for f in [*(files(__name__) / "static").iterdir(), *_SWAGGER]}
_PAGES = {"/": "/pages/status.html", "/docs": "/pages/docs.html"}
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "cache-control": "no-cache",
    "vary": "accept",
    "x-content-type-options": "nosniff",
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
}


def is_page(path: str) -> bool:
    """Whether it is a page or one of its files, and so needs no token."""
    return path in _FILES


def add_to(app: FastAPI) -> None:
    """Call it once the gate is there, since a browser must be told apart before that."""
    for path in _FILES:
        app.add_route(path, partial(_serve, path), include_in_schema=False)
    app.add_route("/docs", partial(_serve, _PAGES["/docs"]), include_in_schema=False)
    app.add_middleware(_ForBrowsers)


class _ForBrowsers:
    """Takes a browser to a page's file. A program meets the gate there, as at any other path."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        page = _PAGES.get(scope["path"])
        if page and "text/html" in Headers(scope=scope).get("accept", ""):
            scope["path"] = page
        await self._app(scope, receive, send)


async def _serve(path: str, request: Request) -> Response:
    media_type = f"{_MEDIA_TYPES[PurePath(path).suffix]}; charset=utf-8"
    return BufferResponse([_read(path)], media_type, headers=_HEADERS)


@cache
def _read(path: str) -> bytes:
    return _FILES[path].read_bytes()
