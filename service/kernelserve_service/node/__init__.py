"""All that one process holds: its device, its tensors, its threads and its state of health."""

import os
from concurrent.futures import ThreadPoolExecutor

from kernelserve_api.errors import Unavailable
from kernelserve_api.formats import Limits
from kernelserve_api.tensors import Operand, Resident
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.run import DeviceTensor
from kernelserve_service.node.admission import Admission
from kernelserve_service.node.parsers import ParserProcesses
from kernelserve_service.node.residents import TensorStore
from kernelserve_service.node.worker import DeviceWorker
from kernelserve_service.settings import Settings
from kernelserve_service.telemetry.metrics import Metrics


class Node:
    def __init__(self, settings: Settings, token: bytes | None, replica: str) -> None:
        self.settings = settings
        self.limits = Limits(
            json_bytes=settings.max_json_bytes,
            json_depth=settings.max_json_depth,
            batch_steps=settings.max_batch_steps,
            chain_steps=settings.max_chain_steps,
        )
        self.token = token
        self.replica = replica
        self.engine = Engine.open(settings.device, settings.cache_dir)
        self.admission = Admission(settings)
        self.store = TensorStore(
            max_bytes=settings.max_resident_bytes or self.engine.device.facts.memory_bytes // 2,
            max_tensors=settings.max_resident_tensors,
            ttl_s=settings.tensor_ttl_s,
        )
        self.is_draining = False
        self._fault: str | None = None

        # Each kind of slow work has its own line, so that none waits behind another kind.
        self.worker = DeviceWorker(settings.kernel_timeout_s)
        self.compilers = ThreadPoolExecutor(min(8, os.cpu_count() or 1), "compiler")
        self.helpers = ThreadPoolExecutor(8, "helper")
        self.scraper = ThreadPoolExecutor(1, "metrics")
        self.parsers = ParserProcesses()

        self.metrics = Metrics(self.engine, self.worker, self.admission, self.store)

    @property
    def fault(self) -> str | None:
        """Why this process can serve no more. Once there is a reason, it stays."""
        if self._fault is None:
            if self.worker.is_hung:
                self._fault = "a job has hung on the device (--kernel-timeout-s)"
            elif reason := self.engine.device.fault:
                self._fault = f"the device has failed: {reason}"
        return self._fault

    def resolve(self, operand: Operand) -> DeviceTensor:
        assert isinstance(operand.source, Resident)
        return self.store.get(operand.source.id)

    def check_ready(self) -> None:
        if fault := self.fault:
            raise Unavailable(f"{fault}; the service is about to restart", code="not_ready")

    def close(self) -> None:
        for executor in (self.compilers, self.helpers, self.scraper, self.parsers):
            executor.shutdown(wait=False, cancel_futures=True)
        self.worker.close()
        self.engine.close()
