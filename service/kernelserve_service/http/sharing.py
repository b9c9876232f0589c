"""The tensors of a request, and of its reply, that lie in shared memory."""

from heapq import nlargest

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.formats.safetensors import ALIGNMENT
from kernelserve_api.formats.shared import (
    HEADER,
    LEAST_BYTES,
    MOST_TENSORS,
    NO_LANDING,
    NotShared,
    Place,
    Sharing,
)
from kernelserve_api.operands import Array
from kernelserve_kernels.engine.run import GraphRun
from kernelserve_service.http.exchange import Exchange

_HEADER = HEADER.encode()
_NOTHING = Sharing()


def shared_tensors(exchange: Exchange) -> dict[str, Array]:
    """They count as a part of the body."""
    if not (places := _read(exchange).tensors):
        return {}
    find = exchange.node.segments.get
    tensors = {name: place.array(find(place.segment)) for name, place in places.items()}
    exchange.job.body_bytes += sum(tensor.nbytes for tensor in tensors.values())
    exchange.settings.check("max_body_bytes", exchange.job.body_bytes, "the body has {} bytes")
    return tensors


def land(exchange: Exchange, run: GraphRun) -> dict[str, str]:
    """Send a run's large outputs to the caller's landing. Gives the reply's headers."""
    sizes = {name: size for name, y in run.fetched.items() if (size := y.nbytes) >= LEAST_BYTES}
    if not (sizes and exchange.header(_HEADER)):
        return {}
    if (segment_id := _read(exchange).landing) == NO_LANDING:
        return {}
    offsets, end = {}, 0
    for name in nlargest(MOST_TENSORS, sizes, sizes.__getitem__):
        offsets[name] = end + -end % ALIGNMENT
        end = offsets[name] + sizes[name]

    if not segment_id or len(landing := exchange.node.segments.get(segment_id)) < end:
        error = NotShared(f"the outputs need a landing of {end:,} bytes")
        error.landing_bytes = end
        raise error
    run.landings = {name: landing[at : at + sizes[name]] for name, at in offsets.items()}
    places = {name: Place(segment_id, at, *run.fetched[name][1:]) for name, at in offsets.items()}
    return {HEADER: Sharing(tensors=places).text()}


def _read(exchange: Exchange) -> Sharing:
    if (text := exchange.header(_HEADER)) in ("", "{}"):
        return _NOTHING
    try:
        return Sharing.model_validate_json(text)
    except InvalidRequest as error:
        raise InvalidRequest(f"the header {HEADER}: {error}") from None
