"""Lets blocking and asyncio code share one implementation of the socket work.

The work is a generator that yields whenever it must wait. `run` or `run_async` does the waiting.
"""

import asyncio
import os
import select
import socket
from collections.abc import Generator
from time import perf_counter
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Wait(NamedTuple):
    """Until the socket can be read, or with `writable`, either read or written."""

    socket: socket.socket
    timeout: float | None
    writable: bool = False


Waits = Generator[Wait, bool, T]
"""Each wait is answered with whether it ended in time."""


def is_ready(wait: Wait, awake_until: float = 0) -> bool:
    """The thread does not sleep before `awake_until`, but lets any other have its core."""
    poller = select.poll()
    poller.register(wait.socket, select.POLLIN | (select.POLLOUT if wait.writable else 0))
    while awake_until and perf_counter() < awake_until:
        if poller.poll(0):
            return True
        os.sched_yield()
    return bool(poller.poll(None if wait.timeout is None else wait.timeout * 1000))


def run(work: Waits[T], awake_until: float = 0) -> T:
    try:
        wait = next(work)
        while True:
            wait = work.send(is_ready(wait, awake_until))
    except StopIteration as finished:
        result: T = finished.value
        return result
    finally:
        work.close()


async def run_async(work: Waits[T]) -> T:
    try:
        wait = next(work)
        while True:
            wait = work.send(await _becomes_ready(wait))
    except StopIteration as finished:
        result: T = finished.value
        return result
    finally:
        work.close()


async def _becomes_ready(wait: Wait) -> bool:
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[bool] = loop.create_future()
    descriptor = wait.socket.fileno()
    timer = None if wait.timeout is None else loop.call_later(wait.timeout, _settle, ready, False)
    loop.add_reader(descriptor, _settle, ready, True)
    if wait.writable:
        loop.add_writer(descriptor, _settle, ready, True)
    try:
        return await ready
    finally:
        loop.remove_reader(descriptor)
        if wait.writable:
            loop.remove_writer(descriptor)
        if timer is not None:
            timer.cancel()


def _settle(future: "asyncio.Future[bool]", value: bool) -> None:
    if not future.done():
        future.set_result(value)
