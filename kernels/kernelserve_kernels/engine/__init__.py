"""Everything between a request model and a device. It knows no ids, limits or HTTP."""

from pathlib import Path
from typing import Self

from kernelserve_api.errors import KernelServeError
from kernelserve_api.replies import Instance, Summary
from kernelserve_api.requests import BatchRequest, OperationRequest, operation_named
from kernelserve_api.tensors import Array, Operand, to_operand
from kernelserve_kernels.devices import open_device
from kernelserve_kernels.devices.base import Device
from kernelserve_kernels.engine.builder import JobBuilder, PlanCache
from kernelserve_kernels.engine.run import DeviceTensor, Job, Outcome, Resolve
from kernelserve_kernels.engine.tuning import Tuning
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.jit.cache import KernelCache
from kernelserve_kernels.operations import OPERATIONS
from kernelserve_kernels.operations import summary as summaries
from kernelserve_kernels.operations.workspace import Workspace
from kernelserve_kernels.planners.gathers import gather
from kernelserve_kernels.planners.registry import planner_for


class Engine:
    """Safe to share between threads.

    A request goes through three stages, so that a caller can check its cost and choose a thread
    for each: `prepare` validates and plans, `compile` may wait for a compiler, and only `execute`
    uses the device.
    """

    def __init__(self, device: Device, cache_dir: Path | None) -> None:
        self.device = device
        self.cache = KernelCache(cache_dir, device.compiler, device.load)
        self.tuning = Tuning(cache_dir, device.facts)
        self.plans = PlanCache(device.facts, self.tuning)

    @classmethod
    def open(cls, device: str, cache_dir: Path | None) -> Self:
        return cls(open_device(device, cache_dir), cache_dir)

    def close(self) -> None:
        self.device.close()

    def prepare(self, request: OperationRequest, resolve: Resolve | None = None) -> Job:
        builder = JobBuilder(resolve)
        builder.add_request(self.plans, request.operation, request)
        return builder.build(self.cache, request.output_names, request.kept)

    def prepare_batch(self, batch: BatchRequest, resolve: Resolve | None = None) -> Job:
        builder = JobBuilder(resolve)
        for name, operand in batch.inputs.items():
            builder.add_input(name, operand, f"inputs.{name}")
        for name, request in batch.steps:
            try:
                builder.add_request(self.plans, name, request, f"{name}.")
            except KernelServeError as error:
                raise error.in_step(name) from None
        return builder.build(self.cache, batch.output_names, batch.kept)

    def prepare_copy(self, operand: Operand, resolve: Resolve | None = None) -> Job:
        """A job whose output, `x`, is the operand as a contiguous tensor on the device."""
        builder = JobBuilder(resolve)
        if operand.view:
            inputs = {"x": builder.find(operand, "x")}
            builder.add_step("copy", self.plans.get("copy", inputs, _plan_copy), inputs)
        else:
            builder.add_input("x", operand, "x")
        return builder.build(self.cache, ["x"])

    def prepare_summary(self, operand: Operand, resolve: Resolve | None = None) -> Job:
        """A job for `summarize`."""
        builder = JobBuilder(resolve)
        inputs = {"x": builder.find(operand, "x")}
        routine = self.plans.get("summary", inputs, summaries.plan)
        builder.add_step("summary", routine, inputs)
        return builder.build(self.cache, routine.outputs)

    def compile(self, job: Job) -> None:
        job.compile()

    def execute(self, job: Job) -> Outcome:
        return job.execute(self.device)

    def summarize(self, job: Job) -> Summary:
        outputs = self.execute(job).outputs
        parts = {name: self.download(part) for name, part in outputs.items()}
        return summaries.assemble(job.steps[0].routine.inputs["x"], parts)

    def download(self, tensor: DeviceTensor) -> Array:
        """An array to read only: it may be the device's own memory."""
        data = self.device.download(tensor.memory, 0, tensor.nbytes)
        return data.view(tensor.dtype.numpy).reshape(tensor.shape)

    def put(self, array: Array) -> DeviceTensor:
        return self.execute(self.prepare_copy(to_operand(array))).outputs["x"]

    def run(self, request: OperationRequest, resolve: Resolve | None = None) -> Outcome:
        return self.execute(self.prepare(request, resolve))

    def instances(self, operation: str | None = None) -> list[Instance]:
        """The listed instances of one operation, or of all."""
        names = OPERATIONS if operation is None else [operation_named(operation).operation]
        return [
            Instance(name=instance, operation=name, parameters=dict(parameters))
            for name in names
            for instance, parameters in planner_for(OPERATIONS[name].kind, self.device.facts)
            .instances()
            .items()
        ]


def _plan_copy(work: Workspace) -> Plan:
    work.plan.outputs["x"] = gather(work.plan, work.inputs["x"])
    return work.plan
