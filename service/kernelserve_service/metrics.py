"""Prometheus metrics. Every label takes its values from a fixed set, never from a caller."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from kernelserve_kernels.engine import Engine
from kernelserve_service.admission import Admission
from kernelserve_service.store import TensorStore
from kernelserve_service.worker import DeviceWorker

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BUCKETS = (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


class Metrics:
    def __init__(
        self, engine: Engine, worker: DeviceWorker, admission: Admission, store: TensorStore
    ) -> None:
        self._engine = engine
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
            return cache(Counter(name, meaning, labels, "kernelserve", registry=registry).labels)

        def histogram(name: str, meaning: str, label: str) -> Callable[[str], Histogram]:
            return cache(
                Histogram(
                    name, meaning, [label], "kernelserve", registry=registry, buckets=_BUCKETS
                ).labels
            )

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(name, meaning, (), "kernelserve", registry=registry).set_function(read)

        self._requests = counter("requests", "Requests that have ended.", "route", "status")
        self._runs = counter("runs", "Operations, by where their kernels came from.", "cache")
        self._request_seconds = histogram("request_seconds", "Time for a whole request.", "route")
        self._phase_seconds = histogram("phase_seconds", "Time in a phase of a request.", "phase")
        self._device: Mapping[str, float] = {}

        gauge("requests_in_progress", "Requests running or waiting.", lambda: admission.requests)
        gauge("inflight_bytes", "Memory claimed by requests.", lambda: admission.nbytes)
        gauge("resident_tensors", "Tensors kept on the device.", lambda: len(store))
        gauge("resident_bytes", "Their size.", lambda: store.nbytes)
        gauge("resident_quota_bytes", "Their quota.", lambda: store.max_bytes)
        gauge("device_busy", "1 while a job is on the device.", lambda: not worker.is_idle)
        gauge("device_memory_bytes", "All of it.", lambda: engine.device.facts.memory_bytes)
        gauge("device_memory_used_bytes", "In use.", lambda: self._device["memory_used_bytes"])
        gauge(
            "device_memory_pooled_bytes",
            "Idle, and kept for reuse.",
            lambda: self._device["memory_pooled_bytes"],
        )

    def observe(
        self, route: str, status: int, seconds: float, phases: Iterable[tuple[str, float]]
    ) -> None:
        self._requests(route, status).inc()
        self._request_seconds(route).observe(seconds)
        for phase, spent in phases:
            self._phase_seconds(phase).observe(spent)

    def count_run(self, tier: str) -> None:
        self._runs(tier).inc()

    def render(self) -> bytes:
        """This asks the driver, so it belongs on a thread."""
        self._device = self._engine.device.describe()
        return generate_latest(self._registry)
