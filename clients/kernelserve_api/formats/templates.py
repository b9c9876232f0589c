"""Validated requests, remembered without their arrays.

A caller in a loop sends the same safetensors header each time, and only the data differs.
"""

import threading
from collections.abc import Hashable, Mapping
from typing import NamedTuple, Self

from kernelserve_api.fields import replaced
from kernelserve_api.formats.buffers import Buffer
from kernelserve_api.formats.safetensors import Entry
from kernelserve_api.requests import BatchRequest, Request
from kernelserve_api.tensors import Operand
from kernelserve_api.views import Transform

MAX_HEADER_BYTES = 32 << 10
MAX_TEMPLATES = 64


class Template(NamedTuple):
    request: Request
    holes: list[tuple[Entry, tuple[Transform, ...]]]

    @classmethod
    def of(cls, request: Request, entries: dict[str, Entry]) -> Self:
        operands = _operands(request)
        holes = [(entry, operands[name].view) for name, entry in entries.items()]
        return cls(_with(request, dict.fromkeys(entries)), holes)

    def filled(self, body: Buffer) -> Request:
        operands = {entry.name: Operand(entry.array(body), view) for entry, view in self.holes}
        return _with(self.request, operands)


def _operands(request: Request) -> dict[str, Operand]:
    return request.inputs if isinstance(request, BatchRequest) else request.operands()


def _with(request: Request, operands: Mapping[str, Operand | None]) -> Request:
    if isinstance(request, BatchRequest):
        return replaced(request, {"inputs": {**request.inputs, **operands}})
    return replaced(request, operands)


class Templates:
    """The latest few."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._templates: dict[Hashable, Template] = {}
        self.get = self._templates.get

    def add(self, key: Hashable, template: Template) -> None:
        with self._lock:
            self._templates[key] = template
            if len(self._templates) > MAX_TEMPLATES:
                del self._templates[next(iter(self._templates))]
