"""`kernelserve show`."""

from functools import partial
from typing import Annotated

import typer

from kernelserve import Client
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.operands import Operand
from kernelserve_api.printing import escaped, escaped_lines
from kernelserve_cli import display
from kernelserve_cli.arguments import File, ListDType
from kernelserve_cli.connection import CacheDir, Device, Token, Url, connect
from kernelserve_cli.sweep import Sweep, by_label
from kernelserve_cli.tensor_files.reading import TensorFile

MAX_SUMMARIES = 4
"""A file with more tensors is listed instead."""


def show(
    file: File,
    every: Annotated[
        bool, typer.Option("--all", help="Summarize every tensor, however many there are.")
    ] = False,
    dtype: ListDType = None,
    url: Url = None,
    token: Token = None,
    device: Device = None,
    cache_dir: CacheDir = None,
) -> None:
    """Summarize a file's tensors, or list those of a checkpoint."""
    tensors = TensorFile.open(file, dtype)
    service = partial(connect, url, token, device, cache_dir)
    if every:
        with service() as client:
            _summarize_all(client, tensors)
    elif operands := _few(tensors):
        with display.transfer_bars() as progress, service(progress=progress) as client:
            _print({label: _summary(client, x) for label, x in operands.items()})
    else:
        width = max(len(escaped(name)) for name in tensors.entries)
        for name in tensors.entries:
            print(f"{escaped(name):{width}}  {escaped(tensors.heading(name))}")


def _few(tensors: TensorFile) -> dict[str, Operand]:
    """Every tensor, if they are few and all usable. Otherwise none."""
    if (count := len(tensors.entries)) > MAX_SUMMARIES:
        return {}
    try:
        return {label: tensors.load(name) for label, name in by_label(tensors).items()}
    except InvalidRequest:
        if count == 1:
            raise
        return {}


def _summary(client: Client, operand: Operand) -> str:
    with client.put(operand) as tensor:
        return tensor.summary().text


def _summarize_all(client: Client, tensors: TensorFile) -> None:
    sweep = Sweep[str](by_label(tensors), "summarized")
    try:
        sweep.run(lambda name: _summary(client, tensors.load(name)))
    finally:
        _print(sweep.results)
        sweep.print_failures()
    sweep.check()


def _print(summaries: dict[str, str]) -> None:
    for label, text in summaries.items():
        print(f"{escaped(label)}: {escaped_lines(text)}")
