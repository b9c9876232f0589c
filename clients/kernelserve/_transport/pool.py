"""Connections: making them, and keeping them between requests."""

import os
import socket
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import httpx

from kernelserve._transport.waiting import Wait, Waits, is_ready

Origin = tuple[str, int]

KEEP_ALIVE_S = 20.0
"""Shorter than the service's and a balancer's, so that they seldom close first."""

MAX_IDLE = 128


def connect(addresses: Iterable[tuple[Any, ...]], timeout: float | None) -> Waits[socket.socket]:
    """A connection to the first of `getaddrinfo`'s addresses that answers."""
    failure: httpx.TransportError = httpx.ConnectError("the host has no address")
    for family, kind, protocol, _, address in addresses:
        try:
            return (yield from _connect(socket.socket(family, kind, protocol), address, timeout))
        except TimeoutError:
            failure = httpx.ConnectTimeout(f"no answer in {timeout} s")
        except OSError as error:
            failure = httpx.ConnectError(error.strerror or str(error))
    raise failure


def _connect(sock: socket.socket, address: Any, timeout: float | None) -> Waits[socket.socket]:
    try:
        sock.setblocking(False)
        if is_tcp := sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            sock.connect(address)
        except BlockingIOError:
            if not is_tcp:  # Its backlog is full, and nothing is in progress.
                raise
            if not (yield Wait(sock, timeout, writable=True)):
                raise TimeoutError from None
            if number := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(number, os.strerror(number)) from None
    except BaseException:
        sock.close()
        raise
    return sock


class IdleConnections:
    """Safe to share between threads. A connection in use belongs to its request alone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: defaultdict[Origin, deque[tuple[socket.socket, float]]] = defaultdict(deque)
        self._process = os.getpid()
        self._closed = False

    def take(self, origin: Origin) -> socket.socket | None:
        if self._process != os.getpid():
            # A forked child that shared a connection would read its parent's replies.
            self._lock, self._process = threading.Lock(), os.getpid()
            self._drop_all()
        while True:
            with self._lock:
                if not self._idle[origin]:
                    return None
                sock, since = self._idle[origin].pop()
            # An idle connection has something to read only once the server has closed it.
            if time.monotonic() - since < KEEP_ALIVE_S and not is_ready(Wait(sock, 0)):
                return sock
            sock.close()

    def put(self, origin: Origin, sock: socket.socket) -> None:
        now = time.monotonic()
        with self._lock:
            idle = self._idle[origin]
            idle.append((sock, now))
            while idle and (
                self._closed or len(idle) > MAX_IDLE or now - idle[0][1] > KEEP_ALIVE_S
            ):
                idle.popleft()[0].close()

    def close(self) -> None:
        self._closed = True
        self._drop_all()

    def _drop_all(self) -> None:
        with self._lock:
            for idle in self._idle.values():
                while idle:
                    idle.pop()[0].close()

    __del__ = close
