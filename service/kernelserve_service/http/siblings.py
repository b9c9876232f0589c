"""What a replica knows of the others behind its balancer."""

import asyncio
import re
from collections.abc import Sequence
from typing import NamedTuple

from kernelserve_api.replies import Replica
from kernelserve_service.http.exchange import Exchange
from kernelserve_service.telemetry.metrics import merged

_SCRAPE_TIMEOUT_S = 5  # Prometheus waits for 10


class Sibling(NamedTuple):
    """A replica of the same `serve`. Only their balancer, and they, can reach its socket."""

    name: str
    socket: str


def roster(exchange: Exchange) -> list[Replica]:
    """As haproxy.cfg states it. A caller that sends the header itself deceives only itself."""
    entries = re.findall(
        r"(?:^| )([\w.-]+)=([01])=([\w:]+)", exchange.header(b"kernelserve-roster")
    )
    node = exchange.node
    own = Replica(
        name=exchange.replica,
        device=node.engine.device.facts.name,
        ready=not (node.is_draining or node.scheduler.fault),
    )
    return [
        own if name == own["name"] else Replica(name=name, device=device, ready=is_up == "1")
        for name, is_up, device in entries
    ] or [own]


def probe_headers(exchange: Exchange) -> dict[str, str]:
    """Tell the balancer's check, which knows this replica's given name, what its device is."""
    if (name := exchange.settings.replica) != exchange.header(b"kernelserve-probe"):
        return {}
    return {f"device-of-{name}": exchange.node.engine.device.facts.name}


async def all_metrics(exchange: Exchange, siblings: Sequence[Sibling]) -> bytes:
    """The siblings have the same token, so they are asked with the caller's."""
    import httpx  # A lone service never needs it, and starts sooner without.

    async def scrape(sibling: Sibling) -> bytes | None:
        headers = {
            b"authorization": exchange.header(b"authorization").encode("latin-1"),
            b"kernelserve-replica": sibling.name.encode(),
        }
        transport = httpx.AsyncHTTPTransport(uds=sibling.socket, verify=False)
        try:
            async with httpx.AsyncClient(transport=transport, timeout=_SCRAPE_TIMEOUT_S) as client:
                reply = await client.get("http://localhost/metrics", headers=headers)
            return reply.raise_for_status().content
        except httpx.HTTPError:
            return None

    pages = await asyncio.gather(*map(scrape, siblings))
    return merged({sibling.name: page for sibling, page in zip(siblings, pages, strict=True)})
