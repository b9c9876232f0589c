"""Run a compiler as a child process, so that its crash or hang is an error here."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.jit.compilers import CompileAbandoned, elf

TIME_LIMIT_S = 300
_POLL_S = 0.05
_NICENESS = 10
_SCRATCH_BYTES = 64 << 20

# With -S it starts sooner. With -P its imports do not look in this folder.
RTC_CHILD = (sys.executable, "-S", "-P", str(Path(__file__).with_name("rtc_child.py")))


def compile_failed(summary: str, log: str = "") -> DeviceError:
    log = log.strip()
    return DeviceError(f"{summary}:\n{log}" if log else summary, code="compile_failed")


def short_waits(is_wanted: Callable[[], bool], limit_s: float | None = None) -> Iterator[float]:
    """Timeouts that together last as long as a compile may. Raises `CompileAbandoned`."""
    deadline = time.monotonic() + (limit_s or TIME_LIMIT_S)
    while time.monotonic() < deadline:
        if not is_wanted():
            raise CompileAbandoned
        yield _POLL_S


@dataclass(frozen=True)
class CompilerCommand:
    """A program that is called as `COMMAND SOURCE -o OUTPUT FLAG...`."""

    name: str
    command: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    inherits: bool = True
    """Whether it also gets this process's variables."""
    limit_s: float | None = None
    log_bytes: int = 4000

    def build(self, source: str, flags: Sequence[str], is_wanted: Callable[[], bool]) -> bytes:
        with scratch_directory() as scratch:
            unit, output = scratch / "kernel.cpp", scratch / "kernel.so"
            unit.write_text(source, encoding="utf-8")
            self._run((str(unit), "-o", str(output), *flags), scratch, is_wanted)
            binary = output.read_bytes() if output.exists() else b""
        if not elf.is_whole(binary):
            raise compile_failed(
                f"{self.name} reported success, but its {len(binary)} bytes of output are not a "
                f"whole binary. Is {scratch.parent} full?"
            )
        return binary

    def ask(self, *options: str) -> str:
        """What it prints when it is called with these alone."""
        with scratch_directory() as scratch:
            return self._run(options, scratch, lambda: True).decode()

    def _run(self, options: Sequence[str], scratch: Path, is_wanted: Callable[[], bool]) -> bytes:
        variables = {**(os.environ if self.inherits else {}), **self.variables}
        variables["TMPDIR"] = str(scratch)
        # A pipe would bring all of an endless log into this process.
        with open(scratch / "errors", "w+b") as errors:
            try:
                with _background_process((*self.command, *options), variables, errors) as child:
                    for timeout in short_waits(is_wanted, self.limit_s):
                        with suppress(subprocess.TimeoutExpired):
                            output, _ = child.communicate(timeout=timeout)
                            break
                    else:
                        limit_s = self.limit_s or TIME_LIMIT_S
                        raise compile_failed(f"{self.name} did not finish in {limit_s:g} s")
            except OSError as error:
                raise compile_failed(f"cannot start {self.name}: {error}") from error
            log = os.pread(errors.fileno(), self.log_bytes, 0).decode(errors="replace")
        if (status := child.returncode) == 0:
            return output
        outcome = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
        raise compile_failed(f"{self.name} {outcome}", log)


@contextmanager
def _background_process(
    command: Sequence[str], variables: Mapping[str, str], errors: IO[bytes]
) -> Iterator[subprocess.Popen[bytes]]:
    """It and its children yield the CPU to us, and end with this block or with this process.

    They have a process group of their own, so Ctrl-C spares the kernels that requests in flight
    still need. Its leader kills the group when its input closes, which our death also brings about.
    The command starts only when `communicate` closes its input, so it cannot fork before it yields.
    """
    guard = ("/bin/sh", "-c", "read _; kill -s KILL 0")
    gate = ("/bin/sh", "-c", 'read _; exec "$@"', "sh")
    with (
        subprocess.Popen(guard, stdin=subprocess.PIPE, process_group=0) as leader,
        subprocess.Popen(
            (*gate, *command),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=variables,
            process_group=leader.pid,
        ) as child,
    ):
        try:
            with suppress(PermissionError):  # A sandbox may forbid it.
                os.setpriority(os.PRIO_PGRP, leader.pid, os.nice(0) + _NICENESS)
            yield child
        finally:
            os.killpg(leader.pid, signal.SIGKILL)
            child.kill()  # It may have left the group.


@contextmanager
def scratch_directory() -> Iterator[Path]:
    """A private folder for one child. It is in memory if the disk is full or read-only."""
    parent = "/dev/shm"
    with suppress(OSError):
        if shutil.disk_usage(tempfile.gettempdir()).free >= _SCRATCH_BYTES:
            parent = tempfile.gettempdir()
    try:
        with tempfile.TemporaryDirectory(prefix="kernelserve-", dir=parent) as directory:
            yield Path(directory)
    except OSError as error:
        raise compile_failed(f"cannot compile in {parent}: {error}") from error
