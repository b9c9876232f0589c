"""All that the status page asks of a replica each time, in one request."""

from importlib.metadata import version
from types import MethodType

from fastapi import APIRouter, Response

from kernelserve_service.http.exchange import Current
from kernelserve_service.http.openapi import ANY_OBJECT, described
from kernelserve_service.http.replies import json_reply
from kernelserve_service.node import Node

router = APIRouter()

_VERSION = version("kernelserve")
_MOST_GROUPS = 32


@router.get("/v1/status", **described("For the status page. Its keys may change.", ANY_OBJECT))
async def overview(exchange: Current) -> Response:
    # Bound methods are equal where partials are not, so several pages share one report.
    return json_reply(await exchange.scheduler.text.report(MethodType(_report, exchange.node)))


def _report(node: Node) -> dict[str, object]:
    facts = node.engine.device.facts
    return {
        "version": _VERSION,
        "model": facts.model,
        "target": facts.target,
        "max_queue": node.settings.max_queue,
        "tensors": node.store.census()["tensors"][:_MOST_GROUPS],
        "metrics": node.metrics.render().decode(),
    }
