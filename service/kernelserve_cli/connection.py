"""The options that choose a service, for every command that calls one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelserve import Client, InvalidRequest


def _option(help: str, metavar: str) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Service", show_default=False)


Url = Annotated[str | None, _option("Call this service. Default: KERNELSERVE_URL.", "ADDRESS")]
Token = Annotated[str | None, _option("Its token. Default: KERNELSERVE_TOKEN.", "TEXT")]
Device = Annotated[
    str | None, _option("Start a private service on this device. With no URL: auto.", "NAME")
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
    from kernelserve_service import embedded

    if url and (device or cache_dir):
        flag = "--device" if device else "--cache-dir"
        raise InvalidRequest(f"--url names a running service, and {flag} is for a private one")
    if not device:
        url = url or os.environ.get("KERNELSERVE_URL")
    if url:
        with Client(url, token=token, **options) as client:
            yield client
    else:
        with (
            embedded(device, cache_dir=cache_dir, allow_kernels=allow_kernels) as private,
            Client(private, token="", **options) as client,  # the token is another service's
        ):
            yield client
