"""Structured logs on stderr. A record's `fields` extra becomes its keys."""

import json
import logging
import sys
import threading
from collections import deque
from datetime import UTC, datetime
from typing import Any

from kernelserve_service.settings import Settings

_FLUSH_INTERVAL_S = 0.1
_BACKLOG = 20_000


def configure(settings: Settings) -> None:
    as_text = settings.log_format == "text" or (
        settings.log_format == "auto" and sys.stderr.isatty()
    )
    handler = _BackgroundHandler()
    handler.setFormatter(_TextFormatter() if as_text else _JsonFormatter())
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for chatty in ("uvicorn.error", "filelock"):
        logging.getLogger(chatty).setLevel(logging.WARNING)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f"{name}={json.dumps(value)}" for name, value in _fields(record).items())
        time = self.formatTime(record, "%H:%M:%S")
        return " ".join([time, record.levelname.lower(), record.message, *pairs])


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "fields", {})


class _BackgroundHandler(logging.Handler):
    """Writes in batches from a thread, so that a stalled reader of the log stalls no request.

    While nobody reads, the oldest records are dropped.
    """

    def __init__(self) -> None:
        super().__init__()
        self._records: deque[logging.LogRecord] = deque(maxlen=_BACKLOG)
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_batches, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._records.append(record)

    def close(self) -> None:
        self._closing.set()
        self._writer.join(timeout=1)
        super().close()

    def _write_batches(self) -> None:
        # A stream of its own: blocked on `sys.stderr`, this thread would hold that one's lock.
        with open(sys.stderr.fileno(), "w", errors="backslashreplace", closefd=False) as stream:
            closing = False
            while not closing:
                closing = self._closing.wait(_FLUSH_INTERVAL_S)
                while self._records:
                    record = self._records.popleft()
                    try:
                        stream.write(self.format(record) + "\n")
                    except Exception:
                        self.handleError(record)
                stream.flush()
