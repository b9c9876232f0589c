"""Batches: operations gathered here and run in one round trip."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from kernelserve._client import calls
from kernelserve._client.expression import Expression
from kernelserve._client.operations import Operations
from kernelserve._client.outlines import Input, Local, Output, Step, known, stated
from kernelserve._client.prepared import AsyncPreparedBatch, PreparedBatch
from kernelserve._client.remote import AsyncRemoteTensor, RemoteTensor, SenderT
from kernelserve._client.senders import AsyncSender, Sender
from kernelserve._client.viewable import Viewable
from kernelserve_api.errors import InvalidRequest, KernelServeError, brief
from kernelserve_api.fields import replaced
from kernelserve_api.operands import Handle, Operand, Ref, memory_key
from kernelserve_api.pytorch import is_torch
from kernelserve_api.replies import Run
from kernelserve_api.requests import BatchRequest, BatchStep, OperationRequest
from kernelserve_api.requests.prepared import PrepareRequest, TensorOutline
from kernelserve_api.results import TensorT
from kernelserve_api.tensors import to_operand

Wanted: TypeAlias = "Placeholder[Any] | Sequence[Placeholder[Any]]"
KeepWanted: TypeAlias = "bool | Wanted | None"


class Placeholder(Viewable[TensorT]):
    """A batch's input, or a step's output. Steps accept it, and views and expressions of it."""

    def __init__(self, ref: Local) -> None:
        self._ref = ref
        self._operand = Operand(ref)

    @property
    def dtype(self) -> np.dtype[Any]:
        return known(self._ref.outline().dtype, "dtype", self).numpy

    if TYPE_CHECKING:

        def _promised(self) -> TensorT:
            """To a type checker, what `run` gives for it."""

    def _source_shape(self) -> tuple[int, ...]:
        return known(self._ref.outline().shape, "shape", self)

    def __repr__(self) -> str:
        ref = self._ref
        origin = f", from {ref.step.request.operation}" if isinstance(ref, Output) else ""
        return f"Placeholder({ref.name!r}{origin})"


class _BaseBatch(Operations[Any], Generic[SenderT]):
    """Gathers the steps. Each is named by its position, from 0."""

    def __init__(self, sender: SenderT) -> None:
        self._sender: SenderT = sender
        self.runs: dict[str, Run] = {}
        """How each step ran, once the batch has."""
        self._steps: list[BatchStep] = []
        self._placeholders: dict[str, Placeholder] = {}
        self._inputs: dict[str, TensorOutline] = {}
        self._kept: set[str] = set()
        self._arrays: dict[object, Operand] = {}

    def input(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Placeholder:
        """A tensor that each call of the prepared batch fills in."""
        ref = Input(str(len(self._inputs)), stated(shape, dtype))
        self._inputs[ref.name] = ref.wanted
        self._placeholders[ref.name] = placeholder = Placeholder(ref)
        return placeholder

    def _submit(self, model: type[OperationRequest], /, **fields: Any) -> Any:
        name = str(len(self._steps))
        try:
            for field in model.tensor_fields:
                if (value := fields.get(field)) is not None and not isinstance(value, Handle):
                    fields[field] = self._shared(value)
            request = model(**fields)
            for field, operand in request.operands().items():
                for tensor in operand.tensors:
                    if isinstance(tensor.source, Ref) and not self._owns(tensor.source):
                        place = field + operand.place_of(tensor)
                        raise InvalidRequest(f"{place} is not an output of this batch", field=field)
        except KernelServeError as error:
            raise error.in_step(name) from None
        if request.keep:
            self._kept.update(f"{name}.{output}" for output in request.kept)
            request = replaced(request, {"keep": False})
        self._steps.append(BatchStep(name, request))
        step, outputs = Step(request), []
        for output in request.output_names:
            ref = Output(f"{name}.{output}", step)
            self._placeholders[ref.name] = placeholder = Placeholder(ref)
            outputs.append(placeholder)
        return calls.returned(request, outputs)

    def _shared(self, value: object) -> object:
        """One operand for all that view the same memory alike, so it is copied and sent once."""
        try:
            if (array := calls.memory_of(value)) is None:
                return value
            key = memory_key(array), is_torch(value)
            if (operand := self._arrays.get(key)) is None:
                # Its origin holds the memory, so nothing else can have that address.
                operand = self._arrays[key] = to_operand(value)
            return operand
        except ValueError:  # The model refuses it too, and names the field.
            return value

    def _owns(self, ref: Ref) -> bool:
        placeholder = self._placeholders.get(ref.name)
        return placeholder is not None and placeholder._ref is ref

    def _names(self, wanted: Iterable[Wanted], field: str) -> Iterator[str]:
        for item in wanted:
            if isinstance(item, list | tuple):
                yield from self._names(item, field)
            elif not isinstance(item, Placeholder) or not self._owns(item._ref):
                message = f"{field}: {brief(item)} is not an output of this batch"
                cure = ": make it one with batch.map" * isinstance(item, Expression)
                raise InvalidRequest(message + cure, field=field)
            elif item._ref.name in self._inputs:
                raise InvalidRequest(f"{field}: {item!r} is an input, not an output", field=field)
            elif item._operand.view:
                message = f"{field}: a view can only be read by a step; keep {item!r} and view that"
                raise InvalidRequest(message, field=field)
            else:
                yield item._ref.name

    def _request(self, wanted: Sequence[Wanted], keep: KeepWanted) -> BatchRequest:
        if self._inputs:
            raise InvalidRequest(
                "the batch has inputs, so prepare it and call the result with them"
            )
        return BatchRequest.model_construct(**self._fields(wanted, keep))

    def _request_to_prepare(self, wanted: Sequence[Wanted], keep: KeepWanted) -> PrepareRequest:
        fields = self._fields(wanted, keep)
        return PrepareRequest.model_construct(placeholders=dict(self._inputs), **fields)

    def _fields(self, wanted: Sequence[Wanted], keep: KeepWanted) -> dict[str, Any]:
        """They need no validating, since each step was checked as it was added."""
        names = list(self._names(wanted, "outputs"))
        if isinstance(keep, bool | np.bool_ | None):
            kept = names if keep else []
        else:
            kept = list(self._names([keep], "keep"))
            if unreturned := [name for name in kept if name not in names]:
                message = f"keep: {unreturned} must be among the outputs, or nothing could use them"
                raise InvalidRequest(message, field="keep")
        kept = kept + [name for name in names if name in self._kept]
        if not self._steps:
            raise InvalidRequest("a batch needs at least one step", field="steps")
        return {
            "steps": tuple(self._steps),
            "outputs": tuple(names),
            "keep": tuple(dict.fromkeys(kept)),
        }

    def _or_last(self, wanted: Sequence[Wanted]) -> Sequence[Wanted]:
        if wanted or not self._steps:
            return wanted
        last = self._steps[-1]
        outputs = [self._placeholders[name] for name in last.output_names]
        return last.request.result_type(*outputs) if last.request.result_type else outputs


def _arranged(wanted: Sequence[Wanted], outputs: Mapping[str, Any]) -> tuple[Any, ...]:
    # A named tuple of placeholders becomes the same one of their values.
    make: Callable[[Iterable[Any]], tuple[Any, ...]] = getattr(wanted, "_make", tuple)
    return make(
        outputs[item._ref.name] if isinstance(item, Placeholder) else _arranged(item, outputs)
        for item in wanted
    )


class Batch(_BaseBatch[Sender]):
    """The client's operations, returning placeholders. Arrays must not change until `run`."""

    def run(self, *outputs: Wanted, keep: KeepWanted = False) -> tuple[Any, ...]:
        """Run every step, and return these outputs, or the last step's.

        `keep` leaves all of them, or some, on the device.
        """
        wanted, remote = self._or_last(outputs), partial(RemoteTensor, self._sender)
        call = calls.run(self._request(wanted, keep), remote)
        result = self._sender.send(call)
        self.runs = result.runs
        return _arranged(wanted, result.outputs)

    def prepare(self, *outputs: Wanted, keep: KeepWanted = False) -> PreparedBatch:
        """Have the service plan and keep the batch. Each call then returns what `run` would."""
        request = self._request_to_prepare(wanted := self._or_last(outputs), keep)
        prepared = PreparedBatch(self._sender, request, partial(_arranged, wanted))
        self._sender.send(prepared._preparing())
        return prepared


class AsyncBatch(_BaseBatch[AsyncSender]):
    """A `Batch` whose `run` and `prepare` are awaited."""

    async def run(self, *outputs: Wanted, keep: KeepWanted = False) -> tuple[Any, ...]:
        wanted, remote = self._or_last(outputs), partial(AsyncRemoteTensor, self._sender)
        call = calls.run(self._request(wanted, keep), remote)
        result = await self._sender.send(call)
        self.runs = result.runs
        return _arranged(wanted, result.outputs)

    async def prepare(self, *outputs: Wanted, keep: KeepWanted = False) -> AsyncPreparedBatch:
        request = self._request_to_prepare(wanted := self._or_last(outputs), keep)
        prepared = AsyncPreparedBatch(self._sender, request, partial(_arranged, wanted))
        await self._sender.send(prepared._preparing())
        return prepared
