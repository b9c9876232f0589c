"""Tensors that stay on the device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Generic, NoReturn, Self, TypeVar

import numpy as np

from kernelserve._client import calls
from kernelserve._client.senders import AsyncSender, Sender
from kernelserve._client.viewable import Viewable
from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, KernelServeError, NotFound
from kernelserve_api.operands import Array, Operand, Resident
from kernelserve_api.replies import Summary
from kernelserve_api.views import Pad, Transform

SenderT = TypeVar("SenderT", Sender, AsyncSender)


class _Remote(Viewable, Generic[SenderT]):
    def __init__(self, sender: SenderT, resident: Resident) -> None:
        self._sender: SenderT = sender
        self._resident = resident
        self._operand = Operand(resident)

    @property
    def id(self) -> str:
        """The stored tensor's id, which its views share."""
        return self._resident.id

    @property
    def replica(self) -> str | None:
        return self._resident.replica

    @property
    def dtype(self) -> np.dtype[Any]:
        assert self._resident.dtype is not None
        return self._resident.dtype.numpy

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def _source_shape(self) -> tuple[int, ...]:
        assert self._resident.shape is not None
        return self._resident.shape

    def _with(self, transform: Transform) -> Self:
        if isinstance(transform, Pad):
            transform.fill(DType.of(self.dtype))
        return super()._with(transform)

    def __repr__(self) -> str:
        origin = f"view of {self.id!r}" if self._operand.view else f"id={self.id!r}"
        return f"{type(self).__name__}({self.dtype.name}, shape={self.shape}, {origin})"


@contextmanager
def _gone_is_freed() -> Iterator[None]:
    try:
        yield
    except NotFound as error:
        if error.code != "not_found":
            raise


def _unless_failing(kind: object) -> AbstractContextManager[None]:
    """A failure to free must not hide the error that is ending a `with` block."""
    return nullcontext() if kind is None else suppress(KernelServeError)


class RemoteTensor(_Remote[Sender]):
    """A tensor on the device, or a view of one. It is accepted wherever an array is.

    It lives until it is freed, or goes unused for the service's time to live.
    """

    def numpy(self) -> Array:
        return self._sender.send(calls.fetch(self._resident, self._operand.view))

    def summary(self) -> Summary:
        """Edge values and statistics, computed on the device."""
        return self._sender.send(calls.summary(self._resident, self._operand.view))

    def free(self) -> None:
        """Free the stored tensor, and so all its views. It is no error if it has gone already."""
        with _gone_is_freed():
            self._sender.send(calls.free(self._resident))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with _unless_failing(kind):
            self.free()


class AsyncRemoteTensor(_Remote[AsyncSender]):
    """A `RemoteTensor` whose requests are awaited."""

    async def numpy(self) -> Array:
        return await self._sender.send(calls.fetch(self._resident, self._operand.view))

    async def summary(self) -> Summary:
        return await self._sender.send(calls.summary(self._resident, self._operand.view))

    async def free(self) -> None:
        with _gone_is_freed():
            await self._sender.send(calls.free(self._resident))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise InvalidRequest(
            f"{self!r} holds no values here: fetch them first, with await tensor.numpy(), "
            "or use lazy() for an expression"
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        with _unless_failing(kind):
            await self.free()
