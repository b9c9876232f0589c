"""Prometheus metrics. Every label takes its values from a fixed set, never from a caller."""

import collections
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial

import prometheus_client as prometheus

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BOUNDS = (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
_UP = b"""# HELP kernelserve_replica_up 1 if the replica gave its metrics.
# TYPE kernelserve_replica_up gauge
kernelserve_replica_up %d
"""


class Metrics:
    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        counter = partial(prometheus.Counter, namespace="kernelserve", registry=registry)
        histogram = partial(
            prometheus.Histogram, namespace="kernelserve", registry=registry, buckets=_BOUNDS
        )
        # Each of these gives the series that has some labels.
        self._requests = cache(
            counter("requests", "Requests that ended.", ["route", "status"]).labels
        )
        self._runs = cache(
            counter("runs", "Operations, by their kernels' source.", ["cache"]).labels
        )
        self._request_s = cache(histogram("request_seconds", "Whole requests.", ["route"]).labels)
        self._phase_s = cache(histogram("phase_seconds", "Phases of requests.", ["phase"]).labels)
        for tier in ("memory", "disk", "compiled"):
            self._runs(tier)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        prometheus.Gauge(f"kernelserve_{name}", meaning, registry=self._registry).set_function(read)

    def observe(
        self, route: str, status: int, seconds: float, phases: Iterable[tuple[str, float]]
    ) -> None:
        self._requests(route, status).inc()
        self._request_s(route).observe(seconds)
        for phase, spent in phases:
            self._phase_s(phase).observe(spent)

    def count_runs(self, tiers: Iterable[str]) -> None:
        for tier, count in collections.Counter(tiers).items():
            self._runs(tier).inc(count)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)


def merged(pages: Mapping[str, bytes | None]) -> bytes:
    """Replicas' pages as one, with a `replica` label. A replica that did not answer has None.

    The format wants each metric's series together, below one HELP and one TYPE.
    """
    series: dict[tuple[bytes, bytes], list[bytes]] = {}
    for replica, page in pages.items():
        label = b'replica="%s"' % replica.encode()
        for metric in (_UP % (page is not None) + (page or b"")).split(b"# HELP ")[1:]:
            meaning, kind, lines = metric.split(b"\n", 2)
            labelled = re.sub(rb"(?m)^\w+{", rb"\g<0>%s," % label, lines)
            labelled = re.sub(rb"(?m)^\w+(?= )", rb"\g<0>{%s}" % label, labelled)
            series.setdefault((meaning, kind), []).append(labelled)
    return b"".join(b"# HELP %s\n%s\n%s" % (*head, b"".join(of)) for head, of in series.items())
