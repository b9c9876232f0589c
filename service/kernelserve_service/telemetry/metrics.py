"""Prometheus metrics. Every label takes its values from a fixed set, never from a caller.

Only the event loop counts, so plain numbers do. The library's own metrics take a lock for each
update, which a small request would feel.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from kernelserve_kernels.engine import Engine
from kernelserve_service.node.admission import Admission
from kernelserve_service.node.residents import TensorStore
from kernelserve_service.node.worker import DeviceWorker

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BOUNDS = (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.total += seconds


class Metrics(Collector):
    def __init__(
        self, engine: Engine, worker: DeviceWorker, admission: Admission, store: TensorStore
    ) -> None:
        self._engine, self._worker, self._admission, self._store = engine, worker, admission, store
        self._requests: Counter[tuple[str, str]] = Counter()
        self._runs = Counter({("memory",): 0, ("disk",): 0, ("compiled",): 0})
        self._request_seconds: dict[str, _Histogram] = defaultdict(_Histogram)
        self._phase_seconds: dict[str, _Histogram] = defaultdict(_Histogram)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def observe(
        self, route: str, status: int, seconds: float, phases: Iterable[tuple[str, float]]
    ) -> None:
        self._requests[route, str(status)] += 1
        self._request_seconds[route].observe(seconds)
        for phase, spent in phases:
            self._phase_seconds[phase].observe(spent)

    def count_run(self, tier: str) -> None:
        self._runs[tier,] += 1

    def render(self) -> bytes:
        """This asks the driver, so it belongs on a thread."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield _counter("requests", "Requests that ended.", ["route", "status"], self._requests)
        yield _counter("runs", "Operations, by their kernels' source.", ["cache"], self._runs)
        yield _histogram("request_seconds", "Whole requests.", "route", self._request_seconds)
        yield _histogram("phase_seconds", "Phases of requests.", "phase", self._phase_seconds)
        device, store = self._engine.device, self._store
        details = device.describe()
        for name, meaning, value in (
            ("requests_in_progress", "Requests running or waiting.", self._admission.requests),
            ("inflight_bytes", "Memory claimed by requests.", self._admission.nbytes),
            ("resident_tensors", "Tensors kept on the device.", len(store)),
            ("resident_bytes", "The size of the resident tensors.", store.nbytes),
            ("resident_quota_bytes", "The quota of resident tensors.", store.max_bytes),
            ("device_busy", "1 while a job is on the device.", not self._worker.is_idle),
            ("device_memory_bytes", "The device's memory.", device.facts.memory_bytes),
            ("device_memory_used_bytes", "Memory in use.", details["memory_used_bytes"]),
            (
                "device_memory_pooled_bytes",
                "Memory kept for reuse.",
                details["memory_pooled_bytes"],
            ),
        ):
            yield GaugeMetricFamily(f"kernelserve_{name}", meaning, value)


def _counter(name: str, meaning: str, labels: list[str], counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(f"kernelserve_{name}", meaning, labels=labels)
    for values, count in dict(counts).items():  # a copy: the event loop may be adding one
        family.add_metric(values, count)
    return family


def _histogram(name: str, meaning: str, label: str, histograms: dict[str, _Histogram]) -> Metric:
    family = HistogramMetricFamily(f"kernelserve_{name}", meaning, labels=[label])
    for value, histogram in dict(histograms).items():
        buckets = zip([*map(str, _BOUNDS), "+Inf"], accumulate(histogram.counts), strict=True)
        family.add_metric([value], list(buckets), histogram.total)
    return family
