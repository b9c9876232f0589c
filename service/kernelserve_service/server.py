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
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import NoReturn

import uvicorn
import uvloop

from kernelserve_kernels.devices import open_device
from kernelserve_kernels.devices.base import Device
from kernelserve_service.http import listening, unix
from kernelserve_service.http.app import create_app
from kernelserve_service.http.connections import Connections, Handshake
from kernelserve_service.http.protocol import HEAD_TIMEOUT_S, choose_protocol
from kernelserve_service.http.siblings import Sibling
from kernelserve_service.node import Node
from kernelserve_service.settings import Settings
from kernelserve_service.telemetry import logs

FAULT_EXIT_CODE = 70

_NEW_OBJECTS_PER_COLLECTION = 10_000  # with full caches, a full one stops every thread for 0.1 s
_GIL_TURN_S = 0.0005  # the loop waits this long for a busy helper thread, several times a request
_WATCH_INTERVAL_S = 0.1
_FAULT_GRACE_S = 1.5

_log = logging.getLogger(__name__)


class Server:
    """Once it is made, the device is open and callers can connect. `run` answers them."""

    def __init__(
        self,
        settings: Settings,
        open_device: Callable[[str, Path], Device] = open_device,
        clock: Callable[[], float] = time.monotonic,
        siblings: Sequence[Sibling] = (),
    ) -> None:
        """If it is one of `siblings`, it listens on its socket there, in place of a port."""
        logs.configure(settings)
        listening.allow_open_files()
        token = listening.read_token(settings)
        tls = listening.tls_context(settings)
        port = None if siblings else listening.bind(settings, has_token=token is not None)
        number = port and port.getsockname()[1]
        self._replica = settings.replica or f"{socket.gethostname()}-{number}"
        self._clock, self._siblings = clock, siblings
        self._node = Node(settings, open_device(settings.device, settings.cache_dir), clock)
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._connections = Connections(_most_connections(settings))
        self._http = self._runner.run(choose_protocol(self._connections))
        self._uvicorn = _Uvicorn(self._configure(settings, token, tls), self._node)
        if port:
            listening.listen(port, settings)
            self._socket, self.url = port, listening.url_of(port, settings)
        else:
            path = dict(siblings)[self._replica]
            self._socket, self.url = unix.listen(Path(path)), f"unix://{path}"
        self._unix = settings.unix_socket and unix.listen(settings.unix_socket)

        self.device = self._node.engine.device.facts.name
        self.needs_token = token is not None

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
        app = create_app(self._node, self._replica, token)
        app.state.siblings = self._siblings
        return uvicorn.Config(
            app,
            http=protocol,  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=bool(self._siblings),  # Their balancer says who the caller is.
            forwarded_allow_ips="*",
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
