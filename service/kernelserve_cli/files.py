"""The commands on files: one for each operation, and `show` and `diff`."""

from typing import Any

import typer

from kernelserve_api.requests import OPERATIONS, OperationRequest
from kernelserve_cli import display
from kernelserve_cli.arguments import (
    Command,
    File,
    ListDType,
    Output,
    as_stated,
    request_of,
    with_flags,
    writer,
)
from kernelserve_cli.connection import CacheDir, Device, Token, Url, connect
from kernelserve_cli.describe import describe
from kernelserve_cli.diff import diff
from kernelserve_cli.show import show
from kernelserve_cli.tensor_files.reading import TensorFile


def register(app: typer.Typer) -> None:
    commands = {name: _command(model) for name, model in OPERATIONS.items()}
    commands.update(describe=describe, show=show, diff=diff)
    for name, command in commands.items():
        app.command(name, rich_help_panel="On files")(command)


def _command(model: type[OperationRequest]) -> Command:
    @with_flags(model)
    def command(
        file: File,
        *,
        output: Output = None,
        dtype: ListDType = None,
        url: Url = None,
        token: Token = None,
        device: Device = None,
        cache_dir: CacheDir = None,
        **flags: Any,
    ) -> None:
        x = as_stated(TensorFile.open(file, dtype).only(), file, dtype)
        request = request_of(model, x, flags, dtype)
        with writer(output, request.output_names) as write:
            with (
                display.transfer_bars() as progress,
                connect(url, token, device, cache_dir, progress=progress) as client,
            ):
                result = client.run(request)
            if write:
                write(result)
            else:
                display.print_arrays(result.outputs)

    command.__doc__ = model.__doc__
    return command
