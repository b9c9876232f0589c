"""The prepared batches that a node keeps. The least recently used give way to new ones."""

from functools import partial

from cachetools import LRUCache

from kernelserve_api.errors import NotFound, brief
from kernelserve_api.operands import Operand
from kernelserve_api.requests.prepared import CallRequest, PrepareRequest
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.prepared import PreparedBatch
from kernelserve_kernels.engine.run import DeviceTensor, GraphRun
from kernelserve_service.node.job import Job
from kernelserve_service.node.residents import TensorStore
from kernelserve_service.node.scheduler import Scheduler
from kernelserve_service.settings import Settings


class PreparedBatches:
    """Only the event loop calls it. Callers choose the ids, so that every replica can have them."""

    def __init__(
        self, settings: Settings, engine: Engine, store: TensorStore, scheduler: Scheduler
    ) -> None:
        self._settings, self._engine, self._scheduler = settings, engine, scheduler
        self._resolve = store.get
        self._batches: LRUCache[str, PreparedBatch] = LRUCache(
            settings.max_prepared_bytes, lambda batch: batch.nbytes
        )

    def __len__(self) -> int:
        return len(self._batches)

    async def add(self, job: Job, batch_id: str, request: PrepareRequest) -> None:
        scheduler, prepare = self._scheduler, self._engine.prepare_for_reuse
        batch = await scheduler.plan(job, partial(prepare, request, self._resolve), is_large=True)
        what = "with its arrays, which could be resident tensors instead, the batch takes {} bytes"
        self._settings.check("max_prepared_bytes", batch.nbytes, what)
        scheduler.admit(job, batch.graph.work_bytes, 0)
        if arrays := {str(slot): Operand(array) for slot, array in batch.arrays.items()}:
            copies = await self._copies(job, arrays)
            batch.keep({int(slot): tensor for slot, tensor in copies.items()})
        self._batches[batch_id] = batch
        while len(self) > self._settings.max_prepared_batches:
            self._batches.popitem()

    def find(self, batch_id: str) -> PreparedBatch:
        if (batch := self._batches.get(batch_id)) is None:
            message = f"no batch is prepared here as {brief(batch_id)}: prepare it again"
            raise NotFound(message, code="not_prepared")
        return batch

    async def bind(self, job: Job, batch: PreparedBatch, request: CallRequest) -> GraphRun:
        inputs = request.inputs
        if derived := {name: each for name, each in inputs.items() if not each.is_plain}:
            copies = await self._copies(job, derived)
            inputs = inputs | {name: tensor.operand() for name, tensor in copies.items()}
        return batch.bind(inputs, self._resolve)

    async def _copies(self, job: Job, operands: dict[str, Operand]) -> dict[str, DeviceTensor]:
        prepare = partial(self._engine.prepare_copies, operands, operands, self._resolve)
        run = await self._scheduler.plan(job, prepare)
        return (await self._scheduler.complete(job, run)).kept
