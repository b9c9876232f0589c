"""All that one process holds: its device, its resident tensors and its scheduler. No HTTP."""

import time
from collections.abc import Callable

from kernelserve_kernels.devices.base import Device
from kernelserve_kernels.engine import Engine
from kernelserve_service.node.custom import CustomKernels
from kernelserve_service.node.prepared import PreparedBatches
from kernelserve_service.node.residents import TensorStore
from kernelserve_service.node.scheduler import Scheduler
from kernelserve_service.node.segments import Segments
from kernelserve_service.settings import Settings
from kernelserve_service.telemetry.metrics import Metrics

_BUDGET_PER_COMPILER, _MOST_COMPILERS = 512 << 20, 8


class Node:
    def __init__(
        self, settings: Settings, device: Device, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`clock` ages the resident tensors, and tells when a job has hung."""
        self.settings = settings
        self.is_draining = False
        # What the node holds besides its requests' memory shrinks with their budget.
        budget = settings.max_inflight_bytes
        device.limit_idle_host_memory(budget // 4)
        compilers = min(max(budget // _BUDGET_PER_COMPILER, 1), _MOST_COMPILERS)
        self.engine = Engine(device, settings.cache_dir, compilers)
        self.store = store = TensorStore(
            max_bytes=settings.max_resident_bytes or device.facts.memory_bytes // 2,
            max_tensors=settings.max_resident_tensors,
            ttl_s=settings.tensor_ttl_s,
            clock=clock,
        )
        self.metrics = Metrics()
        self.scheduler = jobs = Scheduler(settings, self.engine, store, self.metrics, clock)
        self.custom = CustomKernels(settings, self.engine, store, jobs)
        self.prepared = PreparedBatches(settings, self.engine, store, jobs)
        self.segments = Segments(device, jobs.admission)

        gauge, usage, load = self.metrics.gauge, device.describe, jobs.admission
        gauge("requests_in_progress", "Requests running or waiting.", lambda: load.admitted_jobs)
        gauge("inflight_bytes", "Memory claimed by requests.", lambda: load.claimed_bytes)
        gauge("shared_bytes", "The part of that which callers share.", lambda: load.lent_bytes)
        gauge("resident_tensors", "Tensors kept on the device.", lambda: len(store))
        gauge("resident_bytes", "The size of the resident tensors.", lambda: store.nbytes)
        gauge("resident_quota_bytes", "The quota of resident tensors.", lambda: store.max_bytes)
        gauge("prepared_batches", "Prepared batches that are kept.", lambda: len(self.prepared))
        gauge("device_busy", "1 while a job is on the device.", lambda: not jobs.worker.is_idle)
        gauge("device_memory_bytes", "The device's memory.", lambda: device.facts.memory_bytes)
        gauge("device_memory_used_bytes", "Memory in use.", lambda: usage()["memory_used_bytes"])
        gauge("device_memory_pooled_bytes", "Idle memory.", lambda: usage()["memory_pooled_bytes"])

    def close(self) -> None:
        self.scheduler.close()
        self.custom.close()
        self.engine.close()
