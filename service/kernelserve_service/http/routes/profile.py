"""List the kernel instances, and time them on a problem."""

from collections.abc import AsyncIterator
from functools import partial

from kernelserve_api import replies
from kernelserve_api.requests import OPERATIONS, ProfileRequest
from kernelserve_kernels.profiler import Profile
from kernelserve_service.http.exchange import CallerGone, Exchange
from kernelserve_service.http.gate import explain
from kernelserve_service.http.messages import read_query, read_request
from kernelserve_service.http.replies import JSON, NDJSON, LinesReply, Reply, json_reply, to_json
from kernelserve_service.http.route import Route, parameter
from kernelserve_service.node.scheduler import check_work, compile_off_device, on_device, passes_of

_RUNS_OF_A_SLOW_CANDIDATE = 10


async def _instances(exchange: Exchange) -> Reply:
    operation = read_query(exchange, ["operation"]).get("operation")
    return json_reply(replies.InstanceList(instances=exchange.node.engine.instances(operation)))


async def _profile(exchange: Exchange) -> Reply | LinesReply:
    node = exchange.node
    request, _ = await read_request(exchange, ProfileRequest)
    if "time_limit_s" in request.model_fields_set:
        exchange.settings.check("max_profile_s", request.time_limit_s, "time_limit_s is {}")
    elif request.time_limit_s > exchange.settings.max_profile_s:
        request = request.model_copy(update={"time_limit_s": exchange.settings.max_profile_s})
    profile = await exchange.offload(node.helpers, Profile, node.engine, request)
    work_bytes = profile.work_bytes * passes_of(request.request())
    check_work(exchange, work_bytes)
    exchange.reserve(profile.peak_bytes)
    turn_bytes = work_bytes * _RUNS_OF_A_SLOW_CANDIDATE
    # Before a stream starts, so that a failure to set up has its own status.
    await compile_off_device(exchange, profile.compile_set_up)
    await on_device(exchange, profile.make_data, turn_bytes, "kernel", is_slow=True)
    await compile_off_device(exchange, profile.compile_next)

    steps = _measure(exchange, profile, turn_bytes)
    if NDJSON in exchange.header(b"accept").lower():
        return LinesReply(_lines(exchange, steps))
    return json_reply([step async for step in steps][-1])


async def _measure(
    exchange: Exchange, profile: Profile, work_bytes: int
) -> AsyncIterator[replies.Reply]:
    """Each candidate's result, then the report. Each takes its own turn on the device."""
    done = 0
    measure = partial(next, profile, None)
    while result := await on_device(exchange, measure, work_bytes, "kernel", is_slow=True):
        done += 1
        yield replies.ProfileProgress(**dict(result), done=done, total=profile.total)
        await compile_off_device(exchange, profile.compile_next)
    yield await exchange.offload(exchange.node.helpers, profile.report)


async def _lines(exchange: Exchange, steps: AsyncIterator[replies.Reply]) -> AsyncIterator[bytes]:
    try:
        async for step in steps:
            yield to_json(step)
    except CallerGone:
        raise
    except Exception as error:  # the status has been sent, so the last line must tell
        yield to_json(explain(exchange, error).to_json())


ROUTES = (
    Route(
        "GET",
        "/v1/instances",
        _instances,
        "List the named kernel instances.",
        reply={JSON: replies.InstanceList},
        parameters=[parameter("query", "operation", "By default, all.", enum=list(OPERATIONS))],
    ),
    Route(
        "POST",
        ProfileRequest.path,
        _profile,
        "Check and time instances on a problem.",
        reply={JSON: replies.Profile, NDJSON: {"type": "string"}},
        body={JSON: ProfileRequest},
    ),
)
