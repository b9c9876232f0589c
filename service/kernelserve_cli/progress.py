"""Work on several devices at once, with a line of progress for each."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

from kernelserve_api.printing import escaped
from kernelserve_cli.display import counting_bar

T = TypeVar("T")
R = TypeVar("R")


class Stopped(BaseException):
    """The command is ending, as after Ctrl-C. No `except Exception` takes this for a failure."""


class Row:
    """One device's progress: a bar on a terminal, and lines in a log."""

    def __init__(self, bars: Progress, prefix: str, is_stopped: threading.Event) -> None:
        self.console, self.prefix = bars.console, prefix
        self._bars, self._is_stopped = bars, is_stopped
        self._task = bars.add_task(prefix, total=None)

    def show(self, done: int, total: int | None, doing: str, *, log: str | None = None) -> None:
        """This is also where work learns that it must stop."""
        if self._is_stopped.is_set():
            raise Stopped
        text = self.prefix + escaped(doing)
        self._bars.update(self._task, completed=done, total=total, description=text)
        if log and not self.console.is_terminal:
            self.console.out(self.prefix + escaped(log))


def at_once(
    console: Console,
    work: Callable[[T, Row], R],
    items: Sequence[T],
    labels: Mapping[T, str],
    *,
    transient: bool = False,
) -> list[R]:
    """`work` for each item, on a thread of its own. A lone label is not shown."""
    width = max(map(len, labels.values())) + 2
    prefixes = [escaped(labels[item]).ljust(width) if len(labels) > 1 else "" for item in items]
    is_stopped = threading.Event()
    with (
        counting_bar(console, transient=transient) as bars,
        ThreadPoolExecutor(len(labels)) as pool,
    ):
        try:
            return list(pool.map(work, items, [Row(bars, each, is_stopped) for each in prefixes]))
        finally:
            is_stopped.set()
