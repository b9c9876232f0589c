"""The tensors of a request, and of its reply, that lie in shared memory."""

from heapq import nlargest

from kernelserve_api.formats.safetensors import ALIGNMENT
from kernelserve_api.formats.shared import (
    HEADER,
    LEAST_BYTES,
    MOST_TENSORS,
    NO_LANDING,
    NotShared,
    Place,
    write_header,
)
from kernelserve_api.operands import Array
from kernelserve_kernels.engine.run import GraphRun
from kernelserve_service.http.exchange import Exchange


def shared_tensors(exchange: Exchange) -> dict[str, Array]:
    """They count as a part of the body."""
    if not ((sharing := exchange.sharing) and (places := sharing.tensors)):
        return {}
    find = exchange.node.segments.get
    tensors = {name: place.array(find(place.segment)) for name, place in places.items()}
    exchange.job.body_bytes += sum(tensor.nbytes for tensor in tensors.values())
    exchange.settings.check("max_body_bytes", exchange.job.body_bytes, "the body has {} bytes")
    return tensors


def land(exchange: Exchange, run: GraphRun) -> dict[str, str]:
    """Send a run's large outputs to the caller's landing. Gives the reply's headers."""
    if not (sharing := exchange.sharing) or (segment_id := sharing.landing) == NO_LANDING:
        return {}
    sizes = {name: size for name, y in run.fetched.items() if (size := y.nbytes) >= LEAST_BYTES}
    if not sizes:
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
    return {HEADER: write_header(places)}
