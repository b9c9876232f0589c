"""Structured logs on stderr, written in batches by a thread.

A stalled reader of the log stalls no request: while nobody reads, the oldest lines are dropped.
"""

import logging
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from typing import Any, NamedTuple

from pydantic_core import to_json

from kernelserve_service.settings import Settings

_FLUSH_INTERVAL_S = 0.1
_MAX_WAITING_LINES = 20_000


class _Line(NamedTuple):
    time: float
    level: int
    message: str
    fields: dict[str, Any]


class _Backlog(queue.SimpleQueue[Any]):
    """Bounded by dropping its oldest line. Unlike `queue.Queue`, it is safe in a finalizer."""

    def put_nowait(self, line: Any) -> None:
        if self.qsize() >= _MAX_WAITING_LINES:
            with suppress(queue.Empty):
                self.get_nowait()
        self.put(line)


_backlog = _Backlog()


def is_text(settings: Settings) -> bool:
    return settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())


def configure(settings: Settings) -> None:
    handler = _Handler(_as_text if is_text(settings) else _as_json)
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for chatty in ("uvicorn.error", "filelock", "httpx", "httpcore"):
        logging.getLogger(chatty).setLevel(logging.WARNING)


def event(level: int, message: str, **fields: Any) -> None:
    """Log a line with its own keys. A `LogRecord` would be much of a small request's time."""
    if logging.root.isEnabledFor(level):
        _backlog.put_nowait(_Line(time.time(), level, message, fields))


def _as_json(line: _Line) -> bytes:
    moment = datetime.fromtimestamp(line.time, UTC)
    level = logging.getLevelName(line.level).lower()
    return to_json({"time": moment, "level": level, "message": line.message, **line.fields})


def _as_text(line: _Line) -> bytes:
    clock = time.strftime("%H:%M:%S", time.localtime(line.time))
    pairs = (f"{name}={value}" for name, value in line.fields.items())
    level = logging.getLevelName(line.level).lower()
    return " ".join([clock, level, line.message, *pairs]).encode()


class _Handler(QueueHandler):
    """Queues what other modules log, among the events."""

    def __init__(self, render: Callable[[_Line], bytes]) -> None:
        super().__init__(_backlog)
        self._writer = _Writer(render)
        self._writer.start()

    def prepare(self, record: logging.LogRecord) -> _Line:
        fields = {}
        if record.exc_info:
            fields["traceback"] = "".join(traceback.format_exception(record.exc_info[1]))
        return _Line(record.created, record.levelno, record.getMessage(), fields)

    def close(self) -> None:
        # The listener's own `stop` would wait for a stalled reader for ever.
        if not self._writer.finished.is_set():
            self._writer.enqueue_sentinel()
            # Many short waits, so that a pause of the whole process uses up only one.
            any(self._writer.finished.wait(timeout=0.05) for _ in range(20))
        super().close()


class _Writer(QueueListener):
    def __init__(self, render: Callable[[_Line], bytes]) -> None:
        super().__init__(_backlog)
        self._render = render
        # A stream of its own: blocked on `sys.stderr`, this thread would hold that one's lock.
        self._stream = open(sys.stderr.fileno(), "wb", closefd=False)  # noqa: SIM115
        self.finished = threading.Event()

    def dequeue(self, block: bool) -> Any:
        if _backlog.empty():
            self._flush()
            time.sleep(_FLUSH_INTERVAL_S)  # waking for each line would take the GIL from requests
        if (line := _backlog.get()) is None:
            self._flush()
            self.finished.set()
        return line

    def handle(self, line: Any) -> None:
        with suppress(OSError, ValueError):  # a full disk, or text that is not Unicode
            self._stream.write(self._render(line) + b"\n")

    def _flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()
