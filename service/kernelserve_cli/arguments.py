"""The arguments that the commands on files share, and the request that they spell."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.operands import Operand
from kernelserve_api.replies import BatchResult, Result
from kernelserve_api.requests import OperationRequest
from kernelserve_cli.atomic import replacing
from kernelserve_cli.flags import fields_of, flags_of
from kernelserve_cli.tensor_files import writing
from kernelserve_cli.tensor_files.entries import FORMATS
from kernelserve_cli.tensor_files.reading import TensorFile

FILE_HELP = f"A file ({FORMATS}), a checkpoint's folder, or - for stdin. FILE:NAME picks a tensor."

File = Annotated[str, typer.Argument(metavar="FILE", help=FILE_HELP, show_default=False)]
Output = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", metavar="FILE", help="Write the result, in the extension's format."
    ),
]
ListDType = Annotated[
    str | None,
    typer.Option(metavar="TYPE", help="The type of tables and JSON lists. Default: float64."),
]

Command = Callable[..., None]


def with_parameters(command: Command, parameters: list[Parameter]) -> Command:
    """Makes typer see these parameters in place of the command's own."""
    command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def with_flags(model: type[OperationRequest]) -> Callable[[Command], Command]:
    """Gives a command, in place of its `**flags`, a flag for each of the model's fields."""

    def decorate(command: Command) -> Command:
        file, *common, _ = signature(command).parameters.values()
        return with_parameters(command, [file, *flags_of(model), *common])

    return decorate


def request_of(
    model: type[OperationRequest], x: Operand, flags: Mapping[str, Any], dtype: str | None
) -> OperationRequest:
    fields = fields_of(model, flags)
    for name in model.tensor_fields:
        if flags.get(name) is not None:
            fields[name] = _tensor(flags[name], dtype)
    if "prior" in fields and "beta" not in fields:
        raise InvalidRequest("--prior is scaled by --beta, so give that too, as in --beta 1")
    return model(x=x, **fields)


def _tensor(text: str, dtype: str | None) -> Operand | float:
    """A number, as in `--scale 0.5`, unless a file has that name."""
    with suppress(ValueError):
        number = float(text)
        if not Path(text).exists():
            return number
    return TensorFile.open(text, dtype).only()


def as_stated(x: Operand, file: str, dtype: str | None) -> Operand:
    """Refuses a `--dtype` that the file has overruled, which would pass for a conversion."""
    if dtype and (stored := str(getattr(x.source, "dtype", dtype))) != dtype:
        raise InvalidRequest(f"{file} holds {stored}, and --dtype {dtype} converts nothing")
    return x


@contextmanager
def writer(
    path: Path | None, output_names: tuple[str, ...]
) -> Iterator[Callable[[Result | BatchResult], None] | None]:
    """What writes a result to `--output`, if that is given. A bad path is refused at once."""
    if path is None:
        yield None
        return
    writing.check_writable(path, output_names)
    with replacing(path) as draft:
        yield partial(writing.write, draft, path)
