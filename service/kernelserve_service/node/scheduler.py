"""A job's way through the node: limits, quota, compiler, device, and back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import TypeVar

from kernelserve_api.replies import Run
from kernelserve_api.requests import OperationRequest
from kernelserve_api.tensors import Array, Encoding, Resident
from kernelserve_kernels.engine.run import DeviceTensor, Job
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_service.http.exchange import Exchange, Phase

T = TypeVar("T")

_TEXT_BYTES_PER_NUMBER = 26  # the longest float64, and a separator

QUICK_STEPS = 16
"""A batch of more steps would hold up the event loop, however small its tensors are."""


@dataclass(frozen=True, slots=True)
class Finished:
    outputs: dict[str, Array | Resident]
    runs: dict[str, Run]

    @property
    def run(self) -> Run:
        """The last step's."""
        return next(reversed(self.runs.values()))


async def run_job(
    exchange: Exchange,
    job: Job,
    *,
    in_json: Mapping[str, Encoding],
    passes: int = 1,
    kept: Collection[str] | None = None,
) -> Finished:
    """Run a job, keep the outputs in `kept` (by default, those it names), and fetch the others.

    `in_json` has the outputs that the reply will spell out in JSON, which takes memory too.
    """
    node = exchange.node
    kept = job.kept if kept is None else kept
    work_bytes = job.work_bytes * passes
    kept_sizes = [job.outputs[name].nbytes for name in kept]
    returned_bytes = sum(output.nbytes for name, output in job.outputs.items() if name not in kept)
    text_bytes = sum(
        _text_bytes(job.outputs[name], how) for name, how in in_json.items() if name not in kept
    )
    exchange.settings.check("max_output_bytes", returned_bytes, "the outputs have {} bytes")
    exchange.settings.check("max_output_bytes", text_bytes, "as JSON the outputs may take {} bytes")

    def execute() -> tuple[dict[str, DeviceTensor | Array], dict[str, Run]]:
        outcome = node.engine.execute(job)
        outputs = {
            name: tensor if name in kept else node.engine.download(tensor)
            for name, tensor in outcome.outputs.items()
        }
        return outputs, outcome.runs

    with node.store.reserve(kept_sizes):
        # The body and the kept outputs are counted already.
        peak_bytes = job.peak_bytes
        working_bytes = peak_bytes - exchange.body_bytes - sum(kept_sizes)
        check_work(exchange, work_bytes)
        await admit_job(exchange, job, max(working_bytes, returned_bytes) + text_bytes)
        moved_bytes = max(work_bytes, peak_bytes, returned_bytes)  # a plain copy has no kernel
        is_long = len(job.steps) > QUICK_STEPS
        produced, runs = await on_device(
            exchange, execute, moved_bytes, "transfer", is_slow=is_long
        )
        outputs = {name: _keep(exchange, output) for name, output in produced.items()}

    kernel_seconds = sum(run.kernel_ms for run in runs.values()) / 1e3
    exchange.spend("kernel", kernel_seconds)
    exchange.spend("transfer", -min(kernel_seconds, exchange.seconds["transfer"]))
    for run in runs.values():
        node.metrics.count_run(run.cache)
    return Finished(outputs, runs)


def passes_of(*requests: OperationRequest) -> int:
    """How many times the bytes count as work. A device function can cost as much as a pass."""
    return 1 + max(sum(len(getattr(r, field)) for field in r.chain_fields) for r in requests)


def check_work(exchange: Exchange, work_bytes: int) -> None:
    exchange.settings.check("max_work_bytes", work_bytes, "the kernels would work through {} bytes")


async def admit_job(exchange: Exchange, job: Job, nbytes: int) -> None:
    """Claim the job's memory, and have its kernels ready."""
    exchange.reserve(nbytes)
    if job.is_cold:
        await compile_off_device(exchange, lambda: exchange.node.engine.compile(job))


async def compile_off_device(exchange: Exchange, work: Callable[[], object]) -> None:
    started = perf_counter()
    await exchange.offload(exchange.node.compilers, work)
    exchange.spend("compile", perf_counter() - started)


async def on_device(
    exchange: Exchange,
    work: Callable[[], T],
    work_bytes: int,
    phase: Phase,
    *,
    is_slow: bool = False,
) -> T:
    node = exchange.node
    exchange.check_caller()
    submitted = perf_counter()

    def timed() -> T:
        started = perf_counter()
        exchange.spend("queue", started - submitted)
        node.check_ready()
        try:
            return work()
        finally:
            exchange.spend(phase, perf_counter() - started)

    if not is_slow and node.worker.should_run_in_place(work_bytes):
        return node.worker.run(timed, work_bytes)
    return await exchange.result(node.worker.submit(timed, work_bytes))


def _text_bytes(output: Descriptor, encoding: Encoding) -> int:
    return output.size * _TEXT_BYTES_PER_NUMBER if encoding == "data" else output.nbytes * 4 // 3


def _keep(exchange: Exchange, output: DeviceTensor | Array) -> Array | Resident:
    if isinstance(output, DeviceTensor):
        exchange.kept_ids.append(tensor_id := exchange.node.store.add(output))
        return Resident(tensor_id, output.dtype, output.shape)
    return output
