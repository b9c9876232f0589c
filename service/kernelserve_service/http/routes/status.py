"""What the node runs on, what it has compiled, and how it is."""

from dataclasses import asdict

from kernelserve_api.errors import Unavailable
from kernelserve_service.http.exchange import Exchange
from kernelserve_service.http.replies import Reply, json_reply
from kernelserve_service.http.route import ANY_OBJECT, Route
from kernelserve_service.telemetry import metrics


async def _device(exchange: Exchange) -> Reply:
    node = exchange.node
    device = node.engine.device
    details = await exchange.offload(node.helpers, device.describe)
    return json_reply(
        {
            "device": device.facts.name,
            **asdict(device.facts),
            **details,
            "replica": node.replica,
            "resident_tensors": len(node.store),
            "resident_bytes": node.store.nbytes,
            "resident_quota_bytes": node.store.max_bytes,
        }
    )


async def _cache(exchange: Exchange) -> Reply:
    node = exchange.node
    return json_reply(await exchange.offload(node.helpers, node.engine.cache.describe))


async def _metrics(exchange: Exchange) -> Reply:
    node = exchange.node
    return Reply([await exchange.offload(node.scraper, node.metrics.render)], metrics.CONTENT_TYPE)


async def _live(exchange: Exchange) -> Reply:
    exchange.node.check_ready()
    return json_reply({"live": True})


async def _ready(exchange: Exchange) -> Reply:
    exchange.node.check_ready()
    if exchange.node.is_draining:
        raise Unavailable("the service is stopping", code="not_ready")
    return json_reply({"ready": True})


ROUTES = (
    Route("GET", "/v1/device", _device, "The device. Its keys may change.", ANY_OBJECT),
    Route("GET", "/v1/cache", _cache, "The kernel cache. Its keys may change.", ANY_OBJECT),
    Route("GET", "/metrics", _metrics, "Prometheus metrics.", {"text/plain": {"type": "string"}}),
    *(
        Route("GET", path, _live, "Succeeds until the device fails.", ANY_OBJECT)
        for path in ("/healthz", "/v2/health/live")
    ),
    *(
        Route("GET", path, _ready, "Succeeds while the service takes work.", ANY_OBJECT)
        for path in ("/readyz", "/v2/health/ready")
    ),
)
