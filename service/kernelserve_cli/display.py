"""Arrays, tables and transfers, on a terminal."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from rich import progress as bars
from rich.console import Console
from rich.table import Column

from kernelserve import Transfer
from kernelserve_api.dtypes import DType
from kernelserve_api.operands import Array
from kernelserve_api.printing import escaped
from kernelserve_cli.terminal import Terminal

MAX_PRINTED_ELEMENTS = 1000
QUIET_SECONDS = 0.3
"""A transfer that is over sooner shows no bar."""
_BAR_WIDTH = 16


def heading(dtype: object, shape: tuple[int, ...]) -> str:
    return f"{dtype} {list(shape)}"


def print_arrays(arrays: Mapping[str, Array]) -> None:
    """Each float has the digits that tell it from its neighbours."""
    for name, array in arrays.items():
        values = array if DType.of(array.dtype).is_in_numpy else array.astype(np.float32)
        print(f"{escaped(name)}: {heading(array.dtype, array.shape)}")
        print(
            np.array2string(
                values, 100, separator=", ", floatmode="unique", threshold=MAX_PRINTED_ELEMENTS
            )
        )
    if any(array.size > MAX_PRINTED_ELEMENTS for array in arrays.values()):
        print("Only the edges are shown; -o FILE writes everything.", file=sys.stderr)


def figure(value: float, digits: int = 6) -> str:
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def print_table(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Columns that align left, and then those that align right. No row is cut or folded."""
    lines = [[escaped(cell) for cell in row] for row in ((*left, *right), *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.ljust] * len(left) + [str.rjust] * len(right)
    for line in lines:
        cells = (pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True))
        print("  ".join(cells).rstrip())


def counting_bar(console: Console, *, transient: bool = False) -> bars.Progress:
    """A bar that counts finished items. It draws only on a terminal."""
    counts = (bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
    rest = Column(ratio=1, no_wrap=True)  # A long text is cut, and leaves the counts whole.
    text = bars.TextColumn("{task.description}", markup=False, table_column=rest)
    return bars.Progress(
        *(bars.BarColumn(_BAR_WIDTH), *counts, text),
        console=console,
        transient=transient,
        disable=not console.is_terminal,
        expand=True,
    )


@contextmanager
def transfer_bars() -> Iterator[Callable[[Transfer], None]]:
    """A progress callback for a client. It draws on stderr, and only if that is a terminal."""
    console = Terminal(stderr=True)
    columns = (bars.BarColumn(), bars.DownloadColumn(binary_units=True), bars.TransferSpeedColumn())
    progress = bars.Progress("{task.description}", *columns, console=console, transient=True)
    tasks: dict[str, tuple[bars.TaskID, float]] = {}

    def report(transfer: Transfer) -> None:
        if transfer.direction not in tasks:
            tasks[transfer.direction] = progress.add_task(transfer.direction), time.monotonic()
        task, started = tasks[transfer.direction]
        progress.update(task, completed=transfer.done, total=transfer.total)
        if console.is_terminal and time.monotonic() - started > QUIET_SECONDS:
            progress.start()

    try:
        yield report
    finally:
        if progress.live.is_started:
            progress.stop()
