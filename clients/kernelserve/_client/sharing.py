"""Over a Unix socket, a call's large tensors go through shared memory, where they can."""

import os
import weakref
from collections.abc import Hashable
from contextlib import suppress
from heapq import nlargest
from typing import Any, Self

import numpy as np

from kernelserve._client.calls import Answer, ApiCall
from kernelserve._client.memory import ReplyMemory
from kernelserve._client.segments import Segments
from kernelserve_api.dtypes import DType
from kernelserve_api.errors import STATUS_OF_CODE
from kernelserve_api.formats.requests import safetensors_body
from kernelserve_api.formats.shared import (
    HEADER,
    LEAST_BYTES,
    MOST_TENSORS,
    NO_LANDING,
    Place,
    read_header,
    write_header,
)
from kernelserve_api.operands import Array, Operand

_REMEMBERED_CALLS = 1024
_TRIES = 3  # after a restart: to learn that, to learn the landing's size, and to succeed

_all: "weakref.WeakSet[SharedMemory]" = weakref.WeakSet()


class SharedMemory:
    """One client's. Safe to share between threads."""

    def __init__(self, path: str, timeout_s: float | None) -> None:
        self.segments = Segments(path, timeout_s)
        self.landing_bytes: dict[int, int] = {}
        """What the service said that recent calls need, by their hash."""
        self.retire()
        _all.add(self)

    def retire(self) -> None:
        """No block that exists now is used again."""
        self._pool = ReplyMemory(self.segments.allocate)

    def take(self, nbytes: int) -> Array:
        try:
            return np.frombuffer(self._pool.take(nbytes), np.uint8)
        except OSError:  # Idle blocks may be what fills the limit.
            self._pool.clear()
            return np.frombuffer(self._pool.take(nbytes), np.uint8)

    def share(self, array: Array) -> tuple[str, int]:
        """The id of the segment that an array lies in, and its offset there."""
        found = self.segments.find(array)
        assert found
        try:
            return self.segments.share(found[0]), found[1]
        except OSError:  # The service may have restarted, or may have no room.
            self._pool.clear()
            return self.segments.share(found[0]), found[1]

    def close(self) -> None:
        self.retire()
        self.segments.disconnect()


class Passage:
    """One attempt at a call. Send what `load` gives, until `unload` gives the answer."""

    def __init__(self, memory: SharedMemory, call: ApiCall[Any]) -> None:
        self._memory, self._call, self._tries = memory, call, 0
        self._body = call.body
        arrays = call.body.tensors if call.body else {}
        self._large = {name: x for name, x in arrays.items() if x.nbytes >= LEAST_BYTES}
        # Calls that are alike in these mostly need the same landing. The service corrects a guess.
        tensors = (tensor for operand in call.operands for tensor in operand.tensors)
        self._key = hash((call.path if call.body else None, *map(_outline, tensors)))
        self._landing: Array | None = None
        self._copies: list[Array] = []
        self._link: object = None

    @property
    def may_block(self) -> bool:
        """Whether `load` may copy, or wait for the service."""
        return bool(self._large) or self._key in self._memory.landing_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._call.body, self._call.shared = self._body, None
        if kind is not None and self._landing is not None:  # The service may yet write to it.
            self._memory.retire()

    def load(self) -> ApiCall[Any]:
        """The call itself is changed until the block ends, since a copy is slow to make."""
        call, self._landing, self._copies = self._call, None, []
        call.body, call.shared = self._body, None
        self._tries += 1
        if self._tries > _TRIES:
            return call
        if not self.may_block:
            call.shared = "{}"
            return call
        places, large, body = {}, self._large, call.body
        for name in nlargest(MOST_TENSORS, large, lambda name: large[name].nbytes):
            with suppress(OSError):
                places[name] = self._place(large[name])
        if body and places:
            rest = {name: x for name, x in body.tensors.items() if name not in places}
            call.body = safetensors_body(rest, body.metadata)
        call.shared = write_header(places, self._offer_landing())
        self._link = self._memory.segments.link
        return call

    def unload(self, answer: Answer) -> Answer | None:
        memory = self._memory
        if answer.status == STATUS_OF_CODE["not_shared"] and self._tries <= _TRIES:
            if len(memory.landing_bytes) >= _REMEMBERED_CALLS:
                memory.landing_bytes.clear()
            if nbytes := int(answer.json()["landing_bytes"]):
                memory.landing_bytes[self._key] = nbytes
            elif memory.segments.link is self._link:  # or another thread has seen to it
                memory.segments.disconnect()
            return None
        if answer.status >= 500:  # It may lack that very room, or have left a kernel running.
            memory.retire()
        if self._landing is None or not (text := answer.headers.get(HEADER.encode())):
            return answer
        places = read_header(text).tensors.items()
        return answer._replace(shared={name: at.array(self._landing) for name, at in places})

    def _offer_landing(self) -> str | None:
        if not (nbytes := self._memory.landing_bytes.get(self._key)):
            return None
        with suppress(OSError, OverflowError):
            segment_id, _ = self._memory.share(landing := self._memory.take(nbytes))
            self._landing = landing
            return segment_id
        return NO_LANDING

    def _place(self, x: Array) -> Place:
        if self._memory.segments.find(x):
            place = self._memory.share(x)
        else:
            place = self._memory.share(copy := self._memory.take(x.nbytes))
            self._copies.append(copy)
            copy[:] = x.reshape(-1).view(np.uint8)
        return Place(*place, DType.of(x.dtype), x.shape)


def _outline(tensor: Operand) -> Hashable:
    return getattr(tensor.source, "dtype", None), getattr(tensor.source, "shape", None), tensor.view


def _before_fork() -> None:
    """Both processes will have the same pages, so neither may write another result there."""
    for memory in list(_all):
        memory.retire()


def _in_child() -> None:
    for memory in list(_all):
        memory.segments.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
