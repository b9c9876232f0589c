"""Text from a file or a server is shown, and never obeyed."""

from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.segment import Segment

from kernelserve_api.printing import escaped_lines


def error_line(error: Exception) -> str:
    return escaped_lines(f"error: {error}")


class Terminal(Console):
    """A console that reads no markup, and sends no escape sequences but its own."""

    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)

    def render(self, *arguments: Any, **options: Any) -> Iterable[Segment]:
        for text, style, control in super().render(*arguments, **options):
            yield Segment(text if control else escaped_lines(text), style, control)
