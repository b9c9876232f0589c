"""Run a compiler as a child process, so that its crash or hang is an error here."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kernelserve_api.errors import DeviceError

TIME_LIMIT_S = 300
_LOG_CHARACTERS = 4000
_SCRATCH_BYTES = 64 << 20


def compile_failed(summary: str, log: str = "") -> DeviceError:
    log = log.strip()[:_LOG_CHARACTERS]
    return DeviceError(f"{summary}:\n{log}" if log else summary, code="compile_failed")


@contextmanager
def scratch_directory() -> Iterator[Path]:
    """A private folder for one compile. It is in memory if the disk is full or read-only."""
    parent = "/dev/shm"
    with suppress(OSError):
        if shutil.disk_usage(tempfile.gettempdir()).free >= _SCRATCH_BYTES:
            parent = tempfile.gettempdir()
    try:
        with tempfile.TemporaryDirectory(prefix="kernelserve-", dir=parent) as directory:
            yield Path(directory)
    except OSError as error:
        raise compile_failed(f"cannot compile in {parent}: {error}") from error


def run_compiler(
    name: str, command: Sequence[str], source: str, scratch: Path, crash_hint: str = ""
) -> bytes:
    """The standard output of a command that reads the source on its standard input."""
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"TMPDIR": str(scratch)},
            # Ctrl-C reaches a whole process group, and requests in flight still need their kernels.
            process_group=0,
        )
    except OSError as error:
        raise compile_failed(f"cannot start {name}: {error}") from error
    with child:
        try:
            output, errors = child.communicate(source.encode(), timeout=TIME_LIMIT_S)
        except subprocess.TimeoutExpired as error:
            raise compile_failed(f"{name} did not finish in {TIME_LIMIT_S} s") from error
        finally:
            if child.returncode is None:  # The work is done by the driver's own children.
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
    log = errors.decode(errors="replace")
    if child.returncode < 0:
        raise compile_failed(
            f"{name} crashed ({signal.strsignal(-child.returncode)})", f"{crash_hint}\n{log}"
        )
    if child.returncode:
        raise compile_failed(f"{name} failed", log)
    return output
