"""The options that choose a service, for every command that calls one."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelserve import Client, InvalidRequest
from kernelserve_cli.replicas import device_names, names_several


def _option(help: str, metavar: str) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Service", show_default=False)


Url = Annotated[str | None, _option("Call this service. Default: KERNELSERVE_URL.", "ADDRESS")]
Token = Annotated[str | None, _option("Its token. Default: KERNELSERVE_TOKEN.", "TEXT")]
Replica = Annotated[str | None, _option("Only this one of its replicas.", "NAME")]
Device = Annotated[
    str | None, _option("Start a private service on this device. With no URL: auto.", "NAME")
]
Devices = Annotated[
    str | None,
    _option("Start a private service on each: as in hip:all or hip:0,hip:2, or one.", "NAMES"),
]
CacheDir = Annotated[Path | None, _option("Where a private service keeps its kernels.", "DIR")]


@contextmanager
def connect(
    url: str | None,
    token: str | None,
    device: str | None,
    cache_dir: Path | None,
    *,
    allow_kernels: bool = False,
    **options: Any,
) -> Iterator[Client]:
    """A client, made with `options`. A flag outranks the environment."""
    if running := running_service(url, device, cache_dir):
        with Client(running, token=token, **options) as client:
            yield client
    else:
        with (
            private_service(device, cache_dir, allow_kernels=allow_kernels) as private,
            Client(private, token="", **options) as client,  # the token is another service's
        ):
            yield client


def running_service(url: str | None, device: str | None, cache_dir: Path | None) -> str | None:
    """Its URL, unless the command is to start its own."""
    if url and (device or cache_dir):
        flag = "--device" if device else "--cache-dir"
        raise InvalidRequest(f"--url names a running service, and {flag} is for a private one")
    return None if device else url or os.environ.get("KERNELSERVE_URL") or None


def is_several(device: str | None) -> bool:
    """Whether it is a list or `hip:all`, however many GPUs there turn out to be."""
    return names_several(device_spec(device))


def devices_of(device: str | None) -> list[str]:
    return device_names(device_spec(device))


def private_service(
    device: str | None, cache_dir: Path | None, *, allow_kernels: bool = False
) -> AbstractContextManager[str]:
    """Where the environment names several devices, as it may for `serve`, this takes the first."""
    from kernelserve_service import embedded

    if is_several(device):
        first, *others = devices_of(device)
        if device and others:
            raise InvalidRequest(f"this command runs on one device, such as --device {first}")
        device = first
    return embedded(device, cache_dir=cache_dir, allow_kernels=allow_kernels)


def device_spec(device: str | None) -> str:
    return device or os.environ.get("KERNELSERVE_DEVICE") or "auto"
