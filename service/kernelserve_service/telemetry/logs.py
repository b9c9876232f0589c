"""Structured logs on stderr, written in batches by a thread.

A stalled reader of the log stalls no request: while nobody reads, the oldest lines are dropped.
"""

import logging
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pydantic_core import to_json

from kernelserve_service.settings import Settings

_FLUSH_INTERVAL_S = 0.1
_BACKLOG = 20_000


class _Entry(NamedTuple):
    time: float
    level: int
    message: str
    fields: dict[str, Any]


_entries: deque[_Entry] = deque(maxlen=_BACKLOG)


def configure(settings: Settings) -> None:
    as_text = settings.log_format == "text" or (
        settings.log_format == "auto" and sys.stderr.isatty()
    )
    handler = _Handler(_as_text if as_text else _as_json)
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for chatty in ("uvicorn.error", "filelock"):
        logging.getLogger(chatty).setLevel(logging.WARNING)


def event(level: int, message: str, **fields: Any) -> None:
    """Log a line with its own keys. A `LogRecord` would be much of a small request's time."""
    if logging.root.isEnabledFor(level):
        _entries.append(_Entry(time.time(), level, message, fields))


def _as_json(entry: _Entry) -> bytes:
    moment = datetime.fromtimestamp(entry.time, UTC)
    level = logging.getLevelName(entry.level).lower()
    return to_json({"time": moment, "level": level, "message": entry.message, **entry.fields})


def _as_text(entry: _Entry) -> bytes:
    clock = time.strftime("%H:%M:%S", time.localtime(entry.time))
    pairs = (f"{name}={value}" for name, value in entry.fields.items())
    level = logging.getLevelName(entry.level).lower()
    return " ".join([clock, level, entry.message, *pairs]).encode()


class _Handler(logging.Handler):
    """Writes the events, and makes events of what other modules log."""

    def __init__(self, render: Callable[[_Entry], bytes]) -> None:
        super().__init__()
        self._render = render
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_batches, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        fields = {}
        if record.exc_info:
            fields["traceback"] = "".join(traceback.format_exception(record.exc_info[1]))
        _entries.append(_Entry(record.created, record.levelno, record.getMessage(), fields))

    def close(self) -> None:
        self._closing.set()
        self._writer.join(timeout=1)
        super().close()

    def _write_batches(self) -> None:
        # A stream of its own: blocked on `sys.stderr`, this thread would hold that one's lock.
        with open(sys.stderr.fileno(), "wb", closefd=False) as stream:
            closing = False
            while not closing:
                closing = self._closing.wait(_FLUSH_INTERVAL_S)
                while _entries:
                    with suppress(OSError, ValueError):  # a full disk, or text that is not Unicode
                        stream.write(self._render(_entries.popleft()) + b"\n")
                with suppress(OSError):
                    stream.flush()
