"""What the node runs on, what it has compiled, and how it is."""

import json
from dataclasses import asdict
from io import StringIO
from types import MethodType

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from kernelserve_api.errors import InvalidRequest, Unavailable, brief
from kernelserve_api.replies import Replica
from kernelserve_kernels.jit.cache import KernelCache
from kernelserve_service.http.exchange import Current
from kernelserve_service.http.openapi import ANY_OBJECT, described, parameter
from kernelserve_service.http.replies import JSON, BufferResponse, json_reply
from kernelserve_service.http.siblings import all_metrics, probe_headers, roster
from kernelserve_service.telemetry.metrics import CONTENT_TYPE

router = APIRouter()


class Replicas(BaseModel):
    replicas: list[Replica]


_FLAG = ["true", "false"]
_KERNELS = parameter("query", "kernels", "Also list each kernel on the disk.", enum=_FLAG)


@router.get("/v1/device", **described("The device. Its keys may change.", ANY_OBJECT))
async def device(exchange: Current) -> Response:
    device, store = exchange.node.engine.device, exchange.node.store
    return json_reply(
        {
            "device": device.facts.name,
            **asdict(device.facts),
            **device.describe(),
            "replica": exchange.replica,
            "resident_tensors": len(store),
            "resident_bytes": store.nbytes,
            "resident_quota_bytes": store.max_bytes,
        }
    )


@router.get("/v1/replicas", **described("The replicas that share this address.", {JSON: Replicas}))
async def replicas(exchange: Current) -> Response:
    return json_reply({"replicas": roster(exchange)})


@router.get(
    "/v1/cache",
    **described("The kernel cache. Its keys may change.", ANY_OBJECT, parameters=[_KERNELS]),
)
async def cache(exchange: Current, request: Request) -> Response:
    if (kernels := request.query_params.get("kernels", "false")) not in _FLAG:
        message = f"kernels: expected true or false, got {brief(kernels)}"
        raise InvalidRequest(message, field="kernels")
    cache, report = exchange.node.engine.cache, exchange.scheduler.text.report
    if kernels == "true":
        # Bound methods are equal where partials are not, so callers share one listing.
        return BufferResponse([await report(MethodType(_listing, cache))], JSON)
    return json_reply(await report(cache.describe))


def _listing(cache: KernelCache) -> bytes:
    # `dumps` would hold the GIL, and so the event loop, until the whole list was written.
    json.dump(cache.describe(kernels=True), text := StringIO(), default=str)
    return text.getvalue().encode()


@router.get(
    "/metrics",
    response_class=Response,
    **described("Prometheus metrics.", {"text/plain": {"type": "string"}}),
)
async def metrics(exchange: Current, request: Request) -> Response:
    siblings = getattr(request.app.state, "siblings", ())
    if siblings and not exchange.header(b"kernelserve-replica"):
        text = await all_metrics(exchange, siblings)
    else:
        text = await exchange.scheduler.text.report(exchange.node.metrics.render)
    return Response(text, media_type=CONTENT_TYPE)


@router.get("/v2/health/live", **described("The same as /healthz.", ANY_OBJECT))
@router.get("/healthz", **described("Succeeds until the device fails.", ANY_OBJECT))
async def live(exchange: Current) -> Response:
    exchange.scheduler.check_ready()
    return json_reply({"live": True})


@router.get("/v2/health/ready", **described("The same as /readyz.", ANY_OBJECT))
@router.get("/readyz", **described("Succeeds while the service takes work.", ANY_OBJECT))
async def ready(exchange: Current) -> Response:
    exchange.scheduler.check_ready()
    if exchange.node.is_draining:
        raise Unavailable("the service is stopping", code="not_ready")
    return json_reply({"ready": True}, headers=probe_headers(exchange))
