"""How `put` stores a tensor: in one request, or else in parts.

It is a generator of calls, which either client can follow.
"""

import asyncio
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from kernelserve._client import calls
from kernelserve._client.calls import ApiCall
from kernelserve._client.senders import AsyncSender, Sender
from kernelserve._client.transfers import Progress, Transfer
from kernelserve_api.errors import KernelServeError, LimitExceeded, NotFound
from kernelserve_api.operands import Array, Resident
from kernelserve_api.pytorch import is_torch, warn_of_lost_gradient
from kernelserve_api.requests import PutRequest

PART_BYTES = 64 << 20
"""It bounds what a retry sends again, and what is copied of an array that is not row-major."""

Steps: TypeAlias = Generator[ApiCall[Any], Any, Resident]


@dataclass
class Uploader:
    abandon: Callable[[str, str | None], None]
    progress: Progress | None
    retries: int

    def put(self, x: object, near: object) -> Steps:
        x, array = _read(x)
        if array is None:
            return (yield from _whole(x, near))
        if array.nbytes <= PART_BYTES:
            with suppress(LimitExceeded):
                return (yield from _whole(x, near))
        else:
            PutRequest(x=array[:0])  # It refuses a type or a rank in the same words at any size.
            if is_torch(x):
                warn_of_lost_gradient(x)
        if self.retries:
            with suppress(NotFound):  # Its replica has ended, and so has lost the earlier parts.
                return (yield from self._in_parts(array, near))
        return (yield from self._in_parts(array, near))

    def _in_parts(self, array: Array, near: object) -> Steps:
        try:
            tensor, part_size = yield (begin := calls.begin_upload(array, near))
        except NotFound as error:
            if error.code != "not_found":
                raise
            return (yield from _whole(array, near))  # A service of 0.1 lacks the route.
        try:
            offset, most = 0, min(part_size, PART_BYTES // array.itemsize)
            while offset < array.size:
                part = _part(array, offset, most)
                progress = partial(self._report, offset * array.itemsize, part.nbytes, array.nbytes)
                try:
                    yield calls.upload_part(tensor, offset, part, self.progress and progress)
                    offset += part.size
                except LimitExceeded:  # A proxy may have a lower limit than the service.
                    if not (most := part.size // 2):
                        raise
        except BaseException:
            assert begin.id is not None
            self.abandon(begin.id, tensor.replica)
            raise
        return cast(Resident, tensor)

    def _report(self, before: int, nbytes: int, total: int, body: Transfer) -> None:
        """In bytes of the whole tensor. A part's body starts with a header, which is left out."""
        if self.progress and (done := nbytes - (body.total - body.done)) > 0:
            self.progress(Transfer("upload", before + done, total))


def _read(x: object) -> tuple[object, Array | None]:
    """The tensor, and its values if they are here. An array of any layout is not copied."""
    with suppress(ValueError):  # The model refuses it too, and names the field.
        if (array := calls.memory_of(x)) is not None:
            return x, array
    operand = PutRequest(x=x).x
    is_here = isinstance(operand.source, np.ndarray) and not operand.view
    return operand, np.asarray(operand) if is_here else None


def _whole(x: object, near: object) -> Steps:
    tensor: Resident = yield calls.put(x, near)
    return tensor


def _part(array: Array, offset: int, most: int) -> Array:
    """A view of up to `most` elements, from `offset` on in row-major order."""
    if array.flags.c_contiguous:
        return array.reshape(-1)[offset : offset + most]
    row_size = array.size // len(array)
    row, within = divmod(offset, row_size)
    if within or row_size > most:
        return _part(array[row], within, most)
    return array[row : row + most // row_size]


def _advance(steps: Steps, outcome: object = None) -> ApiCall[Any] | Resident:
    """Hand over what the last call gave or raised. Gives the next call, or the tensor."""
    try:
        return steps.throw(outcome) if isinstance(outcome, Exception) else steps.send(outcome)
    except StopIteration as end:
        return cast(Resident, end.value)


def follow(sender: Sender, steps: Steps) -> Resident:
    with closing(steps):
        step = _advance(steps)
        while isinstance(step, ApiCall):
            try:
                outcome = sender.send(step)
            except KernelServeError as error:
                step = _advance(steps, error)
            else:
                del step  # It may hold a copy of its part.
                step = _advance(steps, outcome)
        return step


async def follow_async(sender: AsyncSender, steps: Steps) -> Resident:
    with closing(steps):
        step = _advance(steps)
        while isinstance(step, ApiCall):
            try:
                outcome = await sender.send(step)
            except KernelServeError as error:
                step = _advance(steps, error)
            else:
                if not step.creates_tensor:
                    await asyncio.sleep(0)  # A task that was cancelled would drop its result.
                del step
                step = _advance(steps, outcome)
        return step
