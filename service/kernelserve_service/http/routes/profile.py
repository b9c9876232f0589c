"""List the kernel instances, and time them on a problem."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Response

from kernelserve_api.replies import InstanceList, Profile, Reply
from kernelserve_api.requests import OPERATIONS, ProfileRequest
from kernelserve_service.http.exchange import Current, Exchange
from kernelserve_service.http.gate import explain
from kernelserve_service.http.messages import read_query, read_request
from kernelserve_service.http.openapi import described, parameter
from kernelserve_service.http.replies import JSON, NDJSON, LinesResponse, json_reply, to_json
from kernelserve_service.node.job import CallerGone

router = APIRouter(prefix="/v1")

_OPERATION = parameter("query", "operation", "By default, all.", enum=list(OPERATIONS))


@router.get(
    "/instances",
    **described("List the named kernel instances.", {JSON: InstanceList}, parameters=[_OPERATION]),
)
async def instances(exchange: Current) -> Response:
    operation = read_query(exchange, ["operation"]).get("operation")
    return json_reply(InstanceList(instances=exchange.node.engine.instances(operation)))


@router.post(
    "/profile",
    **described(
        "Check and time instances on a problem.",
        reply={JSON: Profile, NDJSON: {"type": "string"}},
        body={JSON: ProfileRequest},
    ),
)
async def profile(exchange: Current) -> Response:
    request, _ = await read_request(exchange, ProfileRequest)
    # This is awaited before a stream starts, so that a failure to set up has its own status.
    results = await exchange.scheduler.profile(exchange.job, request)
    if NDJSON in exchange.header(b"accept").lower():
        return LinesResponse(_lines(exchange, results))
    return json_reply([result async for result in results][-1])


async def _lines(exchange: Exchange, results: AsyncIterator[Reply]) -> AsyncIterator[bytes]:
    try:
        async for result in results:
            yield to_json(result)
    except CallerGone:
        raise
    except Exception as error:  # the status has been sent, so the last line must tell
        yield to_json(explain(exchange, error).to_json())
