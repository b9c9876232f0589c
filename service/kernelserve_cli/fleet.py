"""The devices that a command treats one by one: those that it is given, or a balancer's."""

import secrets
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from kernelserve import Client, InvalidRequest, NotFound, Unavailable
from kernelserve_api.errors import brief
from kernelserve_cli.connection import (
    device_spec,
    devices_of,
    is_several,
    private_service,
    running_service,
)
from kernelserve_cli.replicas.children import (
    STRAGGLER_S,
    Child,
    await_start,
    family,
    replica_name,
    stop,
)
from kernelserve_service.embedding import STOP_TIMEOUT_S, private, read_url, spawn


@dataclass(frozen=True, slots=True)
class Member:
    device: str
    replica: str
    url: str | None
    token: str | None = field(repr=False)
    failure: str | None = None
    """Why it cannot be called."""
    address: str | None = None
    """A running service's URL with no password. A private service has none worth showing."""
    is_behind_balancer: bool = False

    def client(self, **options: Any) -> Client:
        if self.failure:
            raise Unavailable(self.failure, code="not_ready")
        replica = self.replica if self.is_behind_balancer else None
        return Client(self.url, self.token, replica=replica, **options)


@contextmanager
def fleet(
    url: str | None,
    token: str | None,
    device: str | None,
    cache_dir: Path | None,
    replica: str | None = None,
) -> Iterator[list[Member]]:
    """What the options of `connect` name, or only the `replica` of a running service."""
    if running := running_service(url, device, cache_dir):
        yield _replicas_at(running, token, replica)
    elif replica:
        raise InvalidRequest("--replica is one of a running service's, so give its --url")
    elif is_several(device):
        with private_replicas(devices_of(device), cache_dir=cache_dir) as members:
            yield members
    else:
        with private_service(device, cache_dir) as own, Client(own, token="") as client:
            facts = client.device()
            yield [Member(facts["name"], facts["replica"], own, "")]


def absent(url: str | None, device: str | None, replica: str | None, why: str) -> Member:
    """Stands for a whole `fleet` that could not be started or reached."""
    if not (running := running_service(url, device, None)):
        return Member(device_spec(device), replica_name(0), None, None, why)
    with Client(running) as client:
        address = client.url  # It has no password.
    return Member(
        address, replica or address, None, None, why, address, is_behind_balancer=bool(replica)
    )


@contextmanager
def private_replicas(devices: Sequence[str], **settings: object) -> Iterator[list[Member]]:
    """Start one for each device, all at once. One that ends is not started again.

    `settings` are as for `embedded`.
    """
    token = secrets.token_hex(16)
    with family() as children:
        for number, device in enumerate(devices):
            name = replica_name(number)
            launch = partial(spawn, private(**settings, device=device, replica=name, token=token))
            children.append(Child(name, launch, read_url, restarts=False))
        await_start(children)
        late = f"it was still starting {STRAGGLER_S} s after the first replica was ready"
        yield [
            Member(device, c.name, url := c.url, token, None if url else str(c.failure or late))
            for c, device in zip(children, devices, strict=True)
        ]
        stop(children, signal.SIGTERM, STOP_TIMEOUT_S)


def labels(names: Sequence[tuple[str, str]]) -> list[str]:
    """From each one's device and replica, the name that tells it from the others."""
    devices = [device for device, _ in names]
    return devices if len(set(devices)) == len(devices) else [replica for _, replica in names]


def _replicas_at(url: str, token: str | None, only: str | None) -> list[Member]:
    with Client(url, token) as client:
        try:
            listed = client.replicas()["replicas"]
        except NotFound:  # A service of release 0.1 has no list.
            facts = client.device()
            listed = [{"name": facts["replica"], "device": facts["name"], "ready": True}]
    chosen = [each for each in listed if only in (None, each["name"])]
    if not chosen:
        names = ", ".join(each["name"] for each in listed)
        raise InvalidRequest(f"{client.url} has no replica {brief(only)}; it has {names}")
    return [
        Member(
            each["device"],
            each["name"],
            url,
            token,
            None if each["ready"] else "the replica is not ready; the service's log says why",
            client.url,
            is_behind_balancer=len(listed) > 1,
        )
        for each in chosen
    ]
