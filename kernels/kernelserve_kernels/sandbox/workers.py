"""The service's side of the workers. It trusts nothing that one of them says or does."""

import fcntl
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import BaseModel, FiniteFloat

from kernelserve_api.errors import DeviceError, InvalidRequest, KernelServeError
from kernelserve_kernels import confinement
from kernelserve_kernels.devices.base import Device
from kernelserve_kernels.devices.gpu import GpuDevice
from kernelserve_kernels.devices.lane import GATE
from kernelserve_kernels.devices.machine import thread_count
from kernelserve_kernels.devices.simulator import support_binaries
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.jit.cache import KernelCache
from kernelserve_kernels.jit.compilers.process import scratch_directory
from kernelserve_kernels.sandbox.orders import LENGTH_BYTES, Open, Order, Start

EVICT = Kernel.of("timing/evict.hip")

Waiting: TypeAlias = Generator[Literal["wait"], None, float]
"""Each step blocks briefly. The last gives the milliseconds that the worker measured."""

_COMMAND = (sys.executable, "-P", "-u", "-m", f"{__package__}.child")
# NumPy's threads would start before Landlock, and so escape it. Each arena of malloc's maps 64 MiB.
_VARIABLES = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MALLOC_ARENA_MAX"), "1")
_POLL_S, _SEND_S, _START_S, _DEATH_S = 0.1, 5, 120, 2
_ANSWER_BYTES, _LAST_WRITE_BYTES = 8 << 10, 64 << 10
_MOST_IDLE = 3  # for a program and its reference, and a spare


class _Answer(BaseModel):
    ms: FiniteFloat = 0
    error: str | None = None
    code: str = "device_error"


class Worker:
    """For one thread at a time. After any error, it is of no more use."""

    def __init__(self, start: Start, log_bytes: int) -> None:
        self._log_bytes = log_bytes
        self._is_new = True
        try:
            with ExitStack() as parts:
                self._start(parts)
                self._parts = parts.pop_all()
        except OSError as error:
            raise DeviceError(f"no worker for callers' kernels can start: {error}") from None
        self._send(start)

    def ready(self) -> Generator[Literal["wait"], None, None]:
        if self._is_new:
            try:
                yield from self._answer(_START_S)
            except KernelServeError as error:
                details = f"{error}\n{self.printed()}".strip()
                raise DeviceError(f"no worker for callers' kernels can start: {details}") from None
            self._is_new = False
        self.printed()

    def ask(self, order: Order, timeout_s: float) -> Waiting:
        self._send(order)
        return (yield from self._answer(timeout_s))

    def printed(self) -> str:
        """All that it has printed since the last call."""
        count = os.lseek(self._output, 0, os.SEEK_CUR)
        os.lseek(self._output, 0, os.SEEK_SET)
        text = os.pread(self._output, min(count, self._log_bytes), 0).decode(errors="replace")
        return text if count <= self._log_bytes else f"{text}\n[cut short: --max-log-bytes]\n"

    def reap(self, *held: object) -> None:
        """`held` is memory that it may be using for as long as it lives."""
        self.process.wait()
        self._parts.close()

    def _start(self, parts: ExitStack) -> None:
        # It cannot grow, so a kernel can print for ever without blocking or filling anything.
        self._output = os.memfd_create("printed", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        parts.callback(os.close, self._output)
        os.ftruncate(self._output, self._log_bytes + _LAST_WRITE_BYTES)
        fcntl.fcntl(self._output, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
        self._socket, theirs = socket.socketpair()
        parts.enter_context(self._socket).settimeout(_SEND_S)
        with theirs:
            self.process = subprocess.Popen(
                (*_COMMAND, str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                cwd=parts.enter_context(scratch_directory()),
                env=confinement.environment() | _VARIABLES,
                start_new_session=True,
            )

    def _send(self, order: Order) -> None:
        """If this fails, no answer will come, and that is reported."""
        handle = order.handle if isinstance(order, Open) else None
        data = pickle.dumps(order)
        with suppress(OSError):
            length = len(data).to_bytes(LENGTH_BYTES)
            socket.send_fds(self._socket, [length], [handle] if isinstance(handle, int) else [])
            self._socket.sendall(data)

    def _answer(self, timeout_s: float) -> Waiting:
        deadline, poll = time.monotonic() + timeout_s, select.poll()
        poll.register(self._socket, select.POLLIN)
        while not poll.poll(1000 * min(_POLL_S, timeout_s)):
            if time.monotonic() > deadline:
                message = f"the kernels had not ended after {timeout_s:g} s (timeout_s)"
                raise InvalidRequest(message, code="kernel_timeout")
            yield "wait"
        try:
            answer = _Answer.model_validate_json(self._socket.recv(_ANSWER_BYTES))
        except (OSError, ValueError):
            yield "wait"
            raise InvalidRequest(self._ending(), code="kernel_fault") from None
        if answer.error is None:
            return answer.ms
        if answer.code in ("kernel_fault", "kernel_launch_error"):
            raise InvalidRequest(answer.error, code=answer.code)
        raise DeviceError(answer.error)

    def _ending(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            if (status := self.process.wait(_DEATH_S)) < 0:
                cause = "as after a stack overflow or a wild access"
                return f"the kernels' process crashed ({signal.strsignal(-status)}), {cause}"
        return "the kernels' process ended, or stopped making sense"


class Workers:
    """It keeps a spare, so that nobody waits for a start. Safe to share between threads."""

    def __init__(self, device: Device, cache_dir: Path | None, log_bytes: int) -> None:
        """Raises `DeviceError` if this host cannot confine a worker."""
        self.on_gpu = isinstance(device, GpuDevice)
        if self.on_gpu:
            cache = KernelCache(cache_dir, device.compiler)
            name, support = device.facts.name, (cache.binary(GATE)[0], cache.binary(EVICT)[0])
        else:
            name = "sim:64" if device.facts.family == "cpu" else device.facts.name
            support = support_binaries(cache_dir)
        self._start, self._log_bytes = Start(name, thread_count(), support), log_bytes
        # A worker dies with the thread that started it, so this one lasts as long as the service.
        self._parent = ThreadPoolExecutor(1, "worker-parent")
        self._reaper = ThreadPoolExecutor(4, "worker-reaper")
        self._lock = threading.Lock()
        self._idle: list[Worker] = []
        self._last_death: Future[None] | None = None
        self.give_back(first := self.take())
        try:
            list(first.ready())
        except DeviceError:
            self.close()
            raise

    def take(self) -> Worker:
        """It may block briefly. Then wait until the worker is `ready`."""
        if self._last_death:  # A kernel that is still running would slow the next one.
            wait([self._last_death], _DEATH_S)
        with self._lock:
            for dead in [each for each in self._idle if each.process.poll() is not None]:
                self._idle.remove(dead)
                self.retire(dead)
            while len(self._idle) < 2:
                starting = self._parent.submit(Worker, self._start, self._log_bytes)
                self._idle.append(starting.result())
            return self._idle.pop(0)

    def give_back(self, worker: Worker) -> None:
        with self._lock:
            self._idle.insert(0, worker)
            while len(self._idle) > _MOST_IDLE:
                self.retire(self._idle.pop())

    def retire(self, worker: Worker, *held: object) -> None:
        worker.process.kill()
        self._last_death = self._reaper.submit(worker.reap, *held)

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for worker in idle:
            self.retire(worker)
        self._parent.shutdown()
        self._reaper.shutdown()
