"""The process: its socket, uvicorn, signals, and the watchdog that ends it after a fault."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from types import FrameType
from typing import NoReturn

import uvicorn
import uvloop

from kernelserve_api.errors import InvalidRequest
from kernelserve_kernels.devices import open_device
from kernelserve_kernels.devices.base import Device
from kernelserve_service.http import unix
from kernelserve_service.http.app import create_app
from kernelserve_service.http.connections import Connections, Handshake
from kernelserve_service.http.protocol import HEAD_TIMEOUT_S, choose_protocol
from kernelserve_service.node import Node
from kernelserve_service.settings import Settings
from kernelserve_service.telemetry import logs

FAULT_EXIT_CODE = 70

_NEW_OBJECTS_PER_COLLECTION = 10_000  # with full caches, a full one stops every thread for 0.1 s
_GIL_TURN_S = 0.0005  # the loop waits this long for a busy helper thread, several times a request
_WATCH_INTERVAL_S = 0.1
_FAULT_GRACE_S = 1.5
_OPEN_FILES = 65_536

_log = logging.getLogger(__name__)


class Server:
    """Once it is made, the device is open and callers can connect. `run` answers them."""

    def __init__(
        self,
        settings: Settings,
        open_device: Callable[[str, Path], Device] = open_device,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        logs.configure(settings)
        _allow_open_files()
        token = read_token(settings)
        tls = _tls_context(settings)
        self._socket = bind(settings, has_token=token is not None)
        host, port = self._socket.getsockname()[:2]
        self._replica = settings.replica or f"{socket.gethostname()}-{port}"
        self._clock = clock
        self._node = Node(settings, open_device(settings.device, settings.cache_dir), clock)
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._connections = Connections(_most_connections(settings))
        self._http = self._runner.run(choose_protocol(self._connections))
        self._uvicorn = _Uvicorn(self._configure(settings, token, tls), self._node)
        with _listening_errors(settings):
            self._socket.listen()
        self._unix = settings.unix_socket and unix.listen(settings.unix_socket)

        self.device = self._node.engine.device.facts.name
        self.needs_token = token is not None
        scheme = "https" if settings.ssl_certfile else "http"
        host = "localhost" if ip_address(host).is_unspecified else host
        self.url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"

    def run(self) -> None:
        """Serve until SIGTERM, SIGINT or `stop`, then finish the requests in progress."""
        logs.event(logging.INFO, "serving", url=self.url, replica=self._replica)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        sys.setswitchinterval(_GIL_TURN_S)
        gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION)
        gc.freeze()  # so that a full collection does not stop the loop to walk every module
        with self._runner:
            is_drained = self._runner.run(self._serve())
        if self._node.scheduler.fault:
            _exit_now(FAULT_EXIT_CODE)
        if not is_drained:
            _log.warning("stopped with requests unfinished (--drain-timeout-s)")
            _exit_now(0)
        self._node.close()
        _log.info("stopped")

    def stop(self) -> None:
        self._uvicorn.drain()

    def _configure(
        self, settings: Settings, token: bytes | None, tls: ssl.SSLContext | None
    ) -> uvicorn.Config:
        protocol = partial(Handshake, self._connections, tls, self._http) if tls else self._http
        return uvicorn.Config(
            create_app(self._node, self._replica, token),
            http=protocol,  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=HEAD_TIMEOUT_S,
            timeout_graceful_shutdown=settings.drain_timeout_s,  # type: ignore[arg-type]
        )

    async def _serve(self) -> bool:
        """Whether, in the end, every request was finished."""
        server = self._uvicorn
        if self._unix:
            state = server.server_state
            http = partial(self._http, config=server.config, server_state=state, app_state={})
            caller = partial(unix.LocalCaller, self._connections, self._node.segments, http)
            server.unix = await asyncio.get_running_loop().create_unix_server(
                caller, sock=self._unix
            )
        await server.serve([self._socket])
        return not server.server_state.tasks

    def _watch(self) -> None:
        while not (fault := self._node.scheduler.fault):
            self._node.store.expire()
            time.sleep(_WATCH_INTERVAL_S)
        deadline = self._clock() + _FAULT_GRACE_S  # Callers get their errors, and probes see it.
        _log.critical("exiting for a restart: %s", fault)
        while self._clock() < deadline:
            time.sleep(_WATCH_INTERVAL_S)
        _exit_now(FAULT_EXIT_CODE)


def _exit_now(code: int) -> NoReturn:
    """An orderly exit would wait for the device, the compilers and the parsers."""
    logging.shutdown()
    os._exit(code)


def _allow_open_files() -> None:
    """At the usual limit of 1,024, idle connections would leave a compile no files to open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _most_connections(settings: Settings) -> int:
    """A quarter of the open files is left to compiles, parsers and the driver."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= (most := files * 3 // 4) < settings.max_connections:
        _log.warning("--max-connections is %d, since only %d files may be open", most, files)
        return most
    return settings.max_connections


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, node: Node) -> None:
        super().__init__(config)
        self._node = node
        self.unix: asyncio.Server | None = None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.unix and (path := self._node.settings.unix_socket):
            with suppress(OSError):  # while it listens, so that this cannot be a successor's
                path.unlink()
            self.unix.close()
        await super().shutdown(sockets)

    def drain(self) -> None:
        self._node.is_draining = self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """As uvicorn's, but the signal is not raised again: a clean stop exits with 0."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.drain()


def read_token(settings: Settings) -> bytes | None:
    if settings.token is not None and settings.token_file:
        raise InvalidRequest("give --token or --token-file, not both")
    if settings.token_file:
        try:
            token = settings.token_file.read_text("utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise InvalidRequest(f"cannot read {settings.token_file}: {why}") from None
    elif settings.token is not None:
        token = settings.token.get_secret_value().strip()
    else:
        return None
    if not (token and token.isascii() and token.isprintable()):
        raise InvalidRequest("the token must be one line of ASCII text, and not empty")
    return token.encode()


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        if settings.ssl_keyfile:
            raise InvalidRequest("--ssl-keyfile needs --ssl-certfile")
        return None
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError as error:
        raise InvalidRequest(
            f"--ssl-certfile and --ssl-keyfile are not a PEM certificate and its key: {error}"
        ) from None
    return context


def bind(settings: Settings, *, has_token: bool) -> socket.socket:
    """Claim the port before the slow work of opening a device, but accept nobody yet."""
    with _listening_errors(settings):
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        if not (has_token or settings.no_auth or ip_address(address[0]).is_loopback):
            raise InvalidRequest(
                f"listening on {settings.host} needs --token or --token-file, "
                "or --no-auth to let in anyone who can reach it"
            )
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # a caller that never reads must not keep its place
            milliseconds = int(min(settings.body_timeout_s * 1e3, 2**31 - 1))
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        bound.bind(address)
        return bound


@contextmanager
def _listening_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(
            f"cannot listen on {settings.host} port {settings.port}: "
            f"{getattr(error, 'strerror', error)} (see --host and --port)"
        ) from None
