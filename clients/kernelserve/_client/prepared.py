"""Batches that the service keeps, so that a call sends only its inputs."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Generic, TypeAlias

from kernelserve._client import calls
from kernelserve._client.calls import Answer, ApiCall
from kernelserve._client.remote import AsyncRemoteTensor, RemoteTensor, SenderT
from kernelserve._client.senders import AsyncSender, Sender
from kernelserve_api.errors import InvalidRequest, NotFound
from kernelserve_api.formats.media import Body, Format
from kernelserve_api.formats.requests import write_request
from kernelserve_api.requests.prepared import CallRequest, PrepareRequest

Arrange: TypeAlias = Callable[[Mapping[str, Any]], tuple[Any, ...]]
"""From the outputs by name to what the caller asked for."""

_MOST_MISSES = 8  # A replica can end, or a full one forget the batch, between two requests.


class _BasePrepared(Generic[SenderT]):
    _remote_type: Callable[..., object]

    def __init__(self, sender: SenderT, request: PrepareRequest, arrange: Arrange) -> None:
        self._sender: SenderT = sender
        self._arrange, self._names = arrange, list(request.placeholders)
        self._output_names, self._keeps = request.output_names, bool(request.kept)
        self._path = request.path.format(id=secrets.token_hex(16))
        self._replica = calls.replica_of(request.operands().values())
        # It may be sent again long afterwards, so the arrays are copied.
        self._body = Body(Format.SAFETENSORS, [b"".join(write_request(request).parts)])
        self._as_torch = lru_cache(16)(partial(calls.torch_outputs, request))

    def __repr__(self) -> str:
        inputs, outputs = len(self._names), len(self._output_names)
        return f"<{type(self).__name__} with {inputs} inputs and {outputs} outputs>"

    def _preparing(self, replica: str | None = None) -> ApiCall[None]:
        return ApiCall(
            "PUT", self._path, lambda _: None, self._body, replica=replica or self._replica
        )

    def _calling(self, inputs: Sequence[object]) -> ApiCall[tuple[Any, ...]]:
        if len(inputs) != len(self._names):
            message = f"the batch has {len(self._names)} inputs, but was given {len(inputs)}"
            raise InvalidRequest(message, field="inputs")
        request = CallRequest(inputs=dict(zip(self._names, inputs, strict=True)))
        as_torch = self._as_torch(frozenset(n for n, x in request.inputs.items() if x.from_torch))

        def parse(answer: Answer) -> tuple[Any, ...]:
            remote = partial(self._remote_type, self._sender)
            return self._arrange(calls.outputs_of(answer, self._output_names, remote, as_torch)[0])

        return ApiCall(
            "POST",
            self._path,
            parse,
            write_request(request),
            accept=Format.SAFETENSORS.value,
            replica=calls.replica_of(request.inputs.values(), self._replica),
            creates_tensor=self._keeps,
        )

    def _after(
        self, error: NotFound, call: ApiCall[Any], own: ApiCall[Any], misses: int
    ) -> list[ApiCall[Any]]:
        """What to send when `call` has failed, on the way to the caller's `own`."""
        if misses < _MOST_MISSES:
            if error.code == "not_prepared":
                return [self._preparing(call.refused_by), replace(own, replica=call.refused_by)]
            if error.code == "wrong_replica" and own.replica is None:
                return [own]
        raise error


class PreparedBatch(_BasePrepared[Sender]):
    """Call it with a tensor for each input. Safe to share between threads."""

    _remote_type = RemoteTensor

    def __call__(self, *inputs: object) -> tuple[Any, ...]:
        pending, misses = [own := self._calling(inputs)], 0
        while True:
            try:
                for call in pending:
                    outputs = self._sender.send(call)
                return outputs
            except NotFound as error:
                pending = self._after(error, call, own, misses := misses + 1)


class AsyncPreparedBatch(_BasePrepared[AsyncSender]):
    """A `PreparedBatch` whose calls are awaited."""

    _remote_type = AsyncRemoteTensor

    async def __call__(self, *inputs: object) -> tuple[Any, ...]:
        pending, misses = [own := self._calling(inputs)], 0
        while True:
            try:
                for call in pending:
                    outputs = await self._sender.send(call)
                return outputs
            except NotFound as error:
                pending = self._after(error, call, own, misses := misses + 1)
