"""The service's own middleware: what is checked before any route, and recorded after it."""

import asyncio
import hmac
import logging
from contextlib import suppress
from functools import cache, partial
from operator import mul
from time import perf_counter
from traceback import format_exception

from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelserve_api.errors import (
    STATUS_OF_CODE,
    KernelServeError,
    NotFound,
    OutOfMemory,
    Unauthorized,
    Unavailable,
)
from kernelserve_service.http.exchange import EXCHANGE, Exchange
from kernelserve_service.http.origins import check_origin
from kernelserve_service.http.pages import is_page
from kernelserve_service.http.protocol import LINGER_S
from kernelserve_service.http.replies import error_reply
from kernelserve_service.node import Node
from kernelserve_service.node.job import CallerGone
from kernelserve_service.telemetry import logs

HEALTH_PATHS = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})

_POLLED = frozenset({"/metrics", "/v1/replicas", "/v1/status"})
_CALLER_GONE = 499  # never sent; the customary status for logs
_SKIPPABLE_BYTES = 64 << 10
_TO_MILLISECONDS = partial(mul, 1e3)


class Gate:
    def __init__(self, app: ASGIApp, node: Node, replica: str, token: bytes | None) -> None:
        self._app, self._node, self._replica, self._token = app, node, replica, token
        # Such a service listens on loopback, which any page in the user's browser can reach.
        self._checks_origin = token is None and not node.settings.no_auth

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope[EXCHANGE] = Exchange(self._node, self._replica, scope, receive)
        sender = _ReplySender(exchange, send)
        try:
            with self._node.scheduler.hosting(exchange.job):
                if self._checks_origin and (origin := exchange.header(b"origin")):
                    check_origin(origin, exchange.settings.allow_origin)
                if scope["path"] not in HEALTH_PATHS and not is_page(scope["path"]):
                    self._check_token(exchange)
                    sender.name_replica()
                    self._check_head(exchange)
                await self._app(scope, exchange.receive, sender)
                if exchange.job.kept_ids and (call_id := exchange.header(b"kernelserve-call")):
                    self._node.store.attribute(exchange.job.kept_ids, call_id)
        except CallerGone:
            sender.status = _CALLER_GONE
            if exchange.connection:
                exchange.connection.abort()
        except (Exception, asyncio.CancelledError) as error:
            reply = error_reply(explain(exchange, error))
            if sender.status is not None:
                raise
            with suppress(CallerGone):
                await reply(scope, receive, sender)
        finally:
            self._record(exchange, sender.status or _CALLER_GONE)
        await sender.finish()

    def _check_token(self, exchange: Exchange) -> None:
        if self._token is None:
            return
        scheme, _, given = exchange.header(b"authorization").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthorized("this service needs a token: send 'Authorization: Bearer TOKEN'")
        if not hmac.compare_digest(given.strip().encode("latin-1"), self._token):
            raise Unauthorized("the bearer token is wrong")

    def _check_head(self, exchange: Exchange) -> None:
        wanted = exchange.header(b"kernelserve-replica")
        if wanted and wanted != self._replica:
            raise NotFound(
                f"the request is for replica {wanted[:253]!r}, but reached {self._replica!r}",
                code="wrong_replica",
            )
        if exchange.declared_bytes:
            exchange.settings.check(
                "max_body_bytes", exchange.declared_bytes, "the body has {} bytes"
            )

    def _record(self, exchange: Exchange, status: int) -> None:
        scope = exchange.scope
        seconds = perf_counter() - exchange.started
        # The route's pattern, since the path itself may hold a tensor's id, or anything at all.
        route = found.path if isinstance(found := scope.get("route"), APIRoute) else "other"
        self._node.metrics.observe(route, status, seconds, exchange.job.seconds.items())
        is_probe = scope["path"] in HEALTH_PATHS or route in _POLLED
        logs.event(
            logging.DEBUG if is_probe else logging.INFO,
            "request",
            request_id=exchange.id,
            client=scope["client"] and scope["client"][0],
            method=scope["method"],
            route=route,
            status=status,
            ms=round(seconds * 1e3, 3),
            body_bytes=exchange.job.body_bytes,
            **exchange.log_fields,
        )


def explain(exchange: Exchange, error: BaseException) -> KernelServeError:
    """What the caller is told about a failure. The service's own failures are logged."""
    if isinstance(error, KernelServeError):
        known = error
    elif isinstance(error, MemoryError):
        known = OutOfMemory("the node's host memory ran out")
    elif isinstance(error, asyncio.CancelledError):
        known = Unavailable("the service stopped before the request was done", code="not_ready")
    else:
        known = KernelServeError(f"internal error: see request {exchange.id} in the service's log")
    if STATUS_OF_CODE.get(known.code, 500) == 500:
        details = {} if known is error else {"traceback": "".join(format_exception(error))}
        logs.event(logging.ERROR, str(error), request_id=exchange.id, **details)
    exchange.log_fields["code"] = known.code
    # Its frames hold the request's buffers, in a cycle that only the collector would break.
    error.__traceback__ = error.__context__ = None
    return known


class _ReplySender:
    """Adds the headers that every reply has, and ends an early reply so that it arrives.

    Closing a socket with bytes unread resets it, and the caller may see a broken pipe in place of
    the refusal. So the reply is sent whole, and what follows is discarded for a while.
    """

    def __init__(self, exchange: Exchange, send: Send) -> None:
        self.status: int | None = None
        self._exchange = exchange
        self._send = send
        self._headers = [(b"x-request-id", exchange.id.encode())]
        self._lingers = False

    def name_replica(self) -> None:
        self._headers.append((b"kernelserve-replica", self._exchange.replica.encode()))

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._headers.append((b"server-timing", self._server_timing()))
            self._lingers = self._exchange.has_unread_body and not self._can_skip_body()
            if self._lingers:
                self._headers.append((b"connection", b"close"))
            message["headers"] = [*message.get("headers", ()), *self._headers]
        elif self._lingers:
            message["more_body"] = True
        await self._send(message)

    async def finish(self) -> None:
        if self._lingers:
            with suppress(TimeoutError):
                async with asyncio.timeout(LINGER_S):
                    while (await self._exchange.receive()).get("more_body"):
                        pass
            await self._send({"type": "http.response.body"})

    def _can_skip_body(self) -> bool:
        """uvicorn skips a body that is on its way, and the connection then serves again."""
        declared = self._exchange.declared_bytes
        is_small = declared is not None and declared <= _SKIPPABLE_BYTES
        return is_small and not self._exchange.header(b"expect")

    def _server_timing(self) -> bytes:
        seconds = self._exchange.job.seconds
        parts = *seconds.values(), perf_counter() - self._exchange.started
        return _timing_format(*seconds, "total") % tuple(map(_TO_MILLISECONDS, parts))


@cache
def _timing_format(*phases: str) -> bytes:
    return ", ".join(f"{phase};dur=%.3f" for phase in phases).encode()
