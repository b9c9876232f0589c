"""`serve` for several devices: a replica for each, and HAProxy before them.

The replicas listen in a private folder, so every caller comes through HAProxy. They have the
parent's settings, and judge each caller as a lone server would.
"""

import logging
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory, gettempdir
from types import FrameType

import httpx

from kernelserve_api.errors import DeviceError, InvalidRequest
from kernelserve_cli.replicas import haproxy
from kernelserve_cli.replicas.children import Child, await_start, ending, family, replica_name, stop
from kernelserve_cli.replicas.devices import device_names
from kernelserve_cli.replicas.relay import relayed
from kernelserve_service.embedding import STOP_TIMEOUT_S, read_url, spawn
from kernelserve_service.http import listening, unix
from kernelserve_service.http.siblings import Sibling
from kernelserve_service.settings import Settings
from kernelserve_service.telemetry import logs

_FLUSH_S = 5  # for HAProxy to pass on the replicas' last replies
_FIRST_CHECKS_S = 10
_POLL_S = 0.05
_LONGEST_TMPDIR = 60  # A socket's path has 107 bytes at most.


class BalancedServer(ExitStack):
    """Once `start` returns, callers can connect. Whatever is left of it ends with the block."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        if settings.replica:
            raise InvalidRequest(
                "--replica names one server: with several devices, the replicas are called "
                f"{replica_name(0)}, {replica_name(1)} and so on",
                field="replica",
            )
        logs.configure(settings)
        listening.allow_open_files()
        self._settings = settings
        self._token = (listening.read_token(settings) or b"").decode()
        listening.tls_context(settings)  # for its errors, which are clearer than HAProxy's
        self._port = listening.bind(settings, has_token=bool(self._token))
        self._listeners = ExitStack()
        self._replicas: list[Child] = []
        self._balancer: Child | None = None
        self.device = ""
        self.needs_token = bool(self._token)
        self.url = listening.url_of(self._port, settings)

    def start(self) -> None:
        self.callback(logging.shutdown)  # so that an error's line comes after the log's
        program, devices = haproxy.find(), device_names(self._settings.device)
        roomy = None if len(gettempdir().encode()) <= _LONGEST_TMPDIR else "/tmp"
        folder = self.enter_context(TemporaryDirectory(prefix="kernelserve-node-", dir=roomy))
        self.enter_context(self._listeners).enter_context(self._port)
        self._unix_path = self._settings.unix_socket or Path(folder, "balancer")
        local = self._listeners.enter_context(_unix_listener(self._unix_path))

        siblings = [Sibling(replica_name(n), f"{folder}/{n}") for n in range(len(devices))]
        outputs = [self.enter_context(relayed(self._settings, replica=s.name)) for s in siblings]
        log = self.enter_context(relayed(self._settings, program="haproxy"))
        replicas = list(zip(siblings, devices, strict=True))
        launch_balancer = self.enter_context(
            haproxy.launcher(program, self._settings, replicas, (self._port, local), log)
        )

        children = self.enter_context(family())
        for number, device in enumerate(devices):
            settings = self._replica_settings(number, device)
            launch = partial(spawn, settings, siblings, stderr=outputs[number])
            children.append(Child(replica_name(number), launch, read_url, restarts=True))
        self._replicas = children.copy()
        await_start(self._replicas)
        serving = [d for d, replica in zip(devices, self._replicas, strict=True) if replica.url]
        if not serving:
            failures = dict.fromkeys(str(replica.failure) for replica in self._replicas)
            raise DeviceError(f"no replica started: {'; '.join(failures)}")
        self.device = ", ".join(serving)

        listening.listen(self._port, self._settings)
        self._balancer = balancer = Child("HAProxy", launch_balancer, self._greet, restarts=True)
        children.append(balancer)
        await_start([balancer])
        if not balancer.url:
            raise DeviceError(f"HAProxy did not start: {balancer.failure}")
        logs.event(logging.INFO, "serving", url=self.url)

    def drain(self) -> None:
        """Close the port, and let the requests in progress finish."""
        balancer = [self._balancer] if self._balancer else []
        stop(balancer, signal.SIGUSR1, timeout_s=0)
        self._listeners.close()
        stop(self._replicas, signal.SIGTERM, self._settings.drain_timeout_s + STOP_TIMEOUT_S)
        stop(balancer, signal.SIGUSR1, _FLUSH_S)
        logs.event(logging.INFO, "stopped")

    def _replica_settings(self, number: int, device: str) -> dict[str, object]:
        """All are given, so that a replica reads none from the environment, or from a file."""
        path = self._settings.unix_socket
        return self._settings.model_dump(mode="json") | {
            "device": device,
            "replica": replica_name(number),
            "unix_socket": path and f"{path}.{number}",
            "token": self._token or None,
            "token_file": None,
            "ssl_certfile": None,
            "ssl_keyfile": None,
            "log_format": "json",
        }

    def _greet(self, balancer: Popen[bytes]) -> str:
        """HAProxy takes every replica for ready until it has checked it, so wait for that."""
        deadline = time.monotonic() + _FIRST_CHECKS_S
        transport = httpx.HTTPTransport(uds=str(self._unix_path), verify=False)
        headers = {"authorization": f"Bearer {self._token}"} if self._token else {}
        with httpx.Client(transport=transport, headers=headers, timeout=1) as client:
            while balancer.poll() is None:
                with suppress(httpx.HTTPError):
                    reply = client.get("http://localhost/v1/replicas").raise_for_status()
                    seen = [replica["ready"] for replica in reply.json()["replicas"]]
                    if seen == [bool(replica.url) for replica in self._replicas]:
                        return self.url
                if time.monotonic() > deadline:
                    return self.url
                time.sleep(_POLL_S)
        raise DeviceError(f"it {ending(balancer.returncode)}: see the log. It must be 2.6 or newer")


@contextmanager
def _unix_listener(path: Path) -> Iterator[socket.socket]:
    with unix.listen(path) as listener:
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)  # while it listens, so that this cannot be a successor's


def serve(settings: Settings, announce: Callable[[str, str, bool], None]) -> None:
    """Until SIGTERM or SIGINT. A SIGINT after that does not wait for the requests in progress."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise KeyboardInterrupt

    with suppress(KeyboardInterrupt), BalancedServer(settings) as server:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, interrupt)
        with suppress(KeyboardInterrupt):
            server.start()
            announce(server.device, server.url, server.needs_token)
            while True:
                time.sleep(_POLL_S * 10)  # Not `pause`, since the signal may land on any thread.
        server.drain()
