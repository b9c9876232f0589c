"""The children's output, as lines of the parent's log."""

import json
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kernelserve_service.settings import Settings
from kernelserve_service.telemetry import logs

_LAST_LINES_S = 1
_LEVELS = logging.getLevelNamesMapping()


@contextmanager
def relayed(settings: Settings, **labels: str) -> Iterator[int]:
    """Gives a descriptor for a child to write to. Its lines get `labels`, and never interleave."""
    keeps_time = not logs.is_text(settings)
    reading, writing = os.pipe()
    thread = threading.Thread(target=_relay, args=(reading, labels, keeps_time), daemon=True)
    thread.start()
    try:
        yield writing
    finally:
        os.close(writing)
        thread.join(_LAST_LINES_S)


def _relay(descriptor: int, labels: dict[str, str], keeps_time: bool) -> None:
    with open(descriptor, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            try:
                fields = json.loads(line)
                level = _LEVELS[fields.pop("level").upper()]
                if not keeps_time:
                    del fields["time"]
                logs.event(level, **labels | fields)
            except (ValueError, TypeError, LookupError, AttributeError):
                logs.event(_level_of(line), line.rstrip(), **labels)


def _level_of(text: str) -> int:
    """For what HAProxy, a driver or a crash wrote."""
    if "stopped (cumulated conns" in text:  # HAProxy warns of every clean stop.
        return logging.DEBUG
    return logging.WARNING if text.startswith(("[WARNING]", "[NOTICE]")) else logging.ERROR
