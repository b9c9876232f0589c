"""The cache's disk tier: a private, bounded folder of binaries, each beside its source.

An entry, `KEY.bin`, is a line with the SHA-256 of the rest, a line of JSON that describes it, and
the binary. Any number of processes may share the folder, and any of them may die at any moment.
"""

import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from kernelserve_kernels.jit.compilers import elf
from kernelserve_kernels.jit.compilers.process import short_waits

FOLDER = "kernels-v1"
DEFAULT_LIMIT_BYTES = 1 << 30

_BINARY, _SOURCE, _TEMPORARY = ".bin", ".cpp", ".tmp"
_ABANDONED_AFTER_S = 600

log = logging.getLogger(__name__)


class StoredKernel(NamedTuple):
    key: str
    about: dict[str, Any]
    nbytes: int
    last_used: float


class DiskCache:
    """Never fails: what cannot be read is a miss, and what cannot be written is not kept."""

    def __init__(self, directory: Path, limit_bytes: int = DEFAULT_LIMIT_BYTES) -> None:
        self.path = directory / FOLDER
        self.limit_bytes = limit_bytes
        self.problem: str | None = None
        """Why the last write failed, if it did."""
        # Measuring the folder is slow, so it is done each time that this much has been written.
        self._slack = limit_bytes // 64
        self._unmeasured = self._slack

    def read(self, key: str) -> bytes | None:
        if (found := self._load(key)) is None:
            return None
        with suppress(OSError):
            os.utime(self.path / f"{key}{_BINARY}")
        return found[1]

    def write(self, key: str, binary: bytes, source: str, about: Mapping[str, Any]) -> None:
        body = json.dumps({**about, "key": key}).encode() + b"\n" + binary
        try:
            self._prepare()
            self._replace(f"{key}{_SOURCE}", source.encode())
            self._replace(f"{key}{_BINARY}", _checksum(body) + b"\n" + body)
        except OSError as error:
            if self.problem is None:
                log.warning("keeping kernels in memory only: cannot write %s: %s", self.path, error)
            self.problem = str(error)
            return
        self.problem = None
        self._unmeasured += len(body) + len(source)
        if self._unmeasured >= self._slack:
            self._unmeasured = 0
            self._trim(self.limit_bytes - self._slack)

    @contextmanager
    def lock(self, key: str, is_wanted: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Keeps other processes from compiling the same key. It only saves work, so it may fail.

        Like a compile, the wait ends with `CompileAbandoned` once the kernel is not wanted.
        """
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):
                self._prepare()
                # Keys share 256 lock files, because no moment is safe for deleting one.
                lock = FileLock(self.path / f"{key[:2]}.lock", mode=0o600)
                for timeout in short_waits(is_wanted):
                    with suppress(Timeout):
                        held.enter_context(lock.acquire(timeout=timeout, poll_interval=0.01))
                        break
            yield

    def entries(self) -> list[StoredKernel]:
        """The valid entries, the most recently used first. It holds one binary at a time."""
        found = (self._load(path.stem) for path, _ in self._files() if path.suffix == _BINARY)
        return sorted((entry for entry, _ in filter(None, found)), key=lambda e: -e.last_used)

    def describe(self, kernels: bool = False) -> dict[str, Any]:
        """Listing the `kernels` reads every entry, to check it."""
        entries, nbytes = self.usage()
        report: dict[str, Any] = {
            "directory": str(self.path),
            "entries": entries,
            "bytes": nbytes,
            "max_bytes": self.limit_bytes,
            "problem": self.problem,
        }
        if kernels:
            report["kernels"] = [
                entry.about | {"bytes": entry.nbytes, "last_used": entry.last_used}
                for entry in self.entries()
            ]
        return report

    def usage(self) -> tuple[int, int]:
        """The number of entries, and the bytes that they and their sources take."""
        files = self._files()
        return sum(path.suffix == _BINARY for path, _ in files), sum(s.st_size for _, s in files)

    def clear(self) -> None:
        """Unlike the rest, this raises `OSError`: someone has asked, and should know."""
        for path, status in self._files():
            if path.suffix != _TEMPORARY or _is_abandoned(status.st_mtime):
                path.unlink(missing_ok=True)

    def _load(self, key: str) -> tuple[StoredKernel, bytes] | None:
        try:
            with open(self.path / f"{key}{_BINARY}", "rb") as file:
                status = os.fstat(file.fileno())
                if not _is_trusted(status):
                    return None
                checksum, _, body = file.read().partition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(body):
            return None
        line, _, binary = body.partition(b"\n")
        about = json.loads(line)
        # The checksum vouches only for what was written, and the writer may not have checked that.
        if about["key"] != key or not elf.is_whole(binary):
            return None
        return StoredKernel(key, about, len(binary), status.st_mtime), binary

    def _prepare(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        status = self.path.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        if status.st_mode & 0o022:
            self.path.chmod(0o700)

    def _replace(self, name: str, content: bytes) -> None:
        # No fsync: after a power cut the checksum fails, and the entry is compiled again.
        descriptor, temporary = tempfile.mkstemp(_TEMPORARY, dir=self.path)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            os.replace(temporary, self.path / name)
        finally:
            Path(temporary).unlink(missing_ok=True)

    def _files(self) -> list[tuple[Path, os.stat_result]]:
        files = []
        with suppress(OSError):
            for path in self.path.iterdir():
                if path.suffix in (_BINARY, _SOURCE, _TEMPORARY):
                    with suppress(FileNotFoundError):
                        files.append((path, path.stat()))
        return files

    def _trim(self, room: int) -> None:
        """Keep the most recently used entries that fit, and drop what dead writers left."""
        groups: dict[str, list[tuple[Path, os.stat_result]]] = {}
        for path, status in self._files():
            groups.setdefault(path.stem, []).append((path, status))
        last_used = {key: max(s.st_mtime for _, s in files) for key, files in groups.items()}
        for key in sorted(groups, key=last_used.__getitem__, reverse=True):
            is_whole = any(path.suffix == _BINARY for path, _ in groups[key])
            if is_whole:
                room -= sum(status.st_size for _, status in groups[key])
            if room < 0 if is_whole else _is_abandoned(last_used[key]):
                for path, _ in groups[key]:
                    with suppress(OSError):
                        path.unlink()


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


def _is_abandoned(written: float) -> bool:
    return time.time() - written > _ABANDONED_AFTER_S


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is code that we will run, so it must be our own or root's."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o002
