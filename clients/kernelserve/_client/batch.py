"""Batches: operations gathered here and run in one round trip."""

from array import ArrayType
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeAlias

import numpy as np

from kernelserve._client.calls import returned
from kernelserve._client.expression import Expression
from kernelserve._client.operations import Operations, R
from kernelserve._client.outlines import Output, Step, known
from kernelserve._client.viewable import Viewable
from kernelserve_api.errors import InvalidRequest, KernelServeError, brief
from kernelserve_api.fields import replaced
from kernelserve_api.operands import Array, Handle, Operand, Ref, memory_key
from kernelserve_api.pytorch import from_torch, is_torch
from kernelserve_api.replies import BatchResult, Run
from kernelserve_api.requests import BatchRequest, BatchStep, OperationRequest
from kernelserve_api.tensors import to_operand

Wanted: TypeAlias = "Placeholder | Sequence[Placeholder]"
KeepWanted: TypeAlias = "bool | Wanted | None"


class Placeholder(Viewable):
    """An output of a batch's step. Later steps accept it, and views and expressions of it."""

    def __init__(self, ref: Output) -> None:
        self._ref = ref
        self._operand = Operand(ref)

    @property
    def dtype(self) -> np.dtype[Any]:
        return known(self._ref.outline().dtype, "dtype", self).numpy

    def _source_shape(self) -> tuple[int, ...]:
        return known(self._ref.outline().shape, "shape", self)

    def __repr__(self) -> str:
        return f"Placeholder({self._ref.name!r}, from {self._ref.step.request.operation})"


class _BaseBatch(Operations[Any], Generic[R]):
    """Gathers the steps. Each is named by its position, from 0."""

    def __init__(self, run: Callable[[BatchRequest], R]) -> None:
        self._run = run
        self.runs: dict[str, Run] = {}
        """How each step ran, once the batch has."""
        self._steps: list[BatchStep] = []
        self._placeholders: dict[str, Placeholder] = {}
        self._kept: set[str] = set()
        self._arrays: dict[object, Operand] = {}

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
        return returned(request, outputs)

    def _shared(self, value: object) -> object:
        """One operand for all that view the same memory alike, so it is copied and sent once."""
        try:
            if (array := _memory_of(value)) is None:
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
            elif item._operand.view:
                message = f"{field}: a view can only be read by a step; keep {item!r} and view that"
                raise InvalidRequest(message, field=field)
            else:
                yield item._ref.name

    def _request(self, wanted: Sequence[Wanted], keep: KeepWanted) -> BatchRequest:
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
        # Each step was checked as it was added.
        return BatchRequest.model_construct(
            steps=tuple(self._steps), outputs=tuple(names), keep=tuple(dict.fromkeys(kept))
        )

    def _or_last(self, wanted: Sequence[Wanted]) -> Sequence[Wanted]:
        if wanted or not self._steps:
            return wanted
        last = self._steps[-1]
        outputs = [self._placeholders[name] for name in last.output_names]
        return last.request.result_type(*outputs) if last.request.result_type else outputs

    def _results(self, wanted: Sequence[Wanted], result: BatchResult) -> tuple[Any, ...]:
        self.runs = result.runs
        # A named tuple of placeholders becomes the same one of their values.
        make: Callable[[Iterable[Any]], tuple[Any, ...]] = getattr(wanted, "_make", tuple)
        return make(
            result.outputs[item._ref.name]
            if isinstance(item, Placeholder)
            else self._results(item, result)
            for item in wanted
        )


def _memory_of(value: Any) -> Array | None:
    """A view of a value's own memory, if that is all there is to it."""
    if type(value) is np.ndarray:
        return value
    if is_torch(value):
        return from_torch(value)
    is_buffer = isinstance(value, np.ndarray | ArrayType | memoryview)
    return np.asarray(value) if is_buffer and not np.ma.is_masked(value) else None


class Batch(_BaseBatch[BatchResult]):
    """The client's operations, returning placeholders. Arrays must not change until `run`."""

    def run(self, *outputs: Wanted, keep: KeepWanted = False) -> tuple[Any, ...]:
        """Run every step, and return these outputs, or the last step's.

        `keep` leaves all of them, or some, on the device.
        """
        wanted = self._or_last(outputs)
        return self._results(wanted, self._run(self._request(wanted, keep)))


class AsyncBatch(_BaseBatch[Awaitable[BatchResult]]):
    """A `Batch` whose `run` is awaited."""

    async def run(self, *outputs: Wanted, keep: KeepWanted = False) -> tuple[Any, ...]:
        wanted = self._or_last(outputs)
        return self._results(wanted, await self._run(self._request(wanted, keep)))
