"""A case: a named function of a probe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelserve_cli.check.probe import Probe


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    body: Callable[[Probe], None]


class Group(list[Case]):
    """Collects a module's cases, under names such as `reduce/empty`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def case(self, body: Callable[[Probe], None]) -> Callable[[Probe], None]:
        """A decorator for a case with no parameters, which takes its function's name."""
        self.add(body.__name__.replace("_", "-"), body)
        return body

    def add(self, name: str, body: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """`body` takes a probe, and then these arguments."""
        self.append(Case(f"{self.name}/{name}", lambda probe: body(probe, *args, **kwargs)))
