"""`kernelserve diff`: two files, tensor by tensor."""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

from kernelserve import Client, CompareRequest, KernelServeError, lazy
from kernelserve_api.operands import Operand, Ref
from kernelserve_cli.arguments import FILE_HELP, ListDType
from kernelserve_cli.connection import CacheDir, Device, Token, Url, connect
from kernelserve_cli.differences import Compared, Differences, Shapes, Worst
from kernelserve_cli.sweep import Sweep
from kernelserve_cli.tensor_files.reading import TensorFile
from kernelserve_cli.terminal import error_line

DIFFERENT, TROUBLE = 1, 2


def _tolerance(help: str) -> Any:
    return typer.Option(metavar="NUMBER", help=f"{help} Default: PyTorch's, for the narrower type.")


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=FILE_HELP, show_default=False)],
    b: Annotated[
        str, typer.Argument(metavar="B", help="The file that is expected.", show_default=False)
    ],
    rtol: Annotated[float | None, _tolerance("A may be off by this share of |B|.")] = None,
    atol: Annotated[float | None, _tolerance("And by this much more.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    dtype: ListDType = None,
    url: Url = None,
    token: Token = None,
    device: Device = None,
    cache_dir: CacheDir = None,
) -> None:
    """Compare two files, tensor by tensor. Exits with 0 if they agree, 1 if not, 2 on trouble."""
    try:
        # A bad tolerance is refused once, and not for each tensor.
        CompareRequest(x=Ref("a"), expected=Ref("b"), rtol=rtol, atol=atol)
        files = TensorFile.open(a, dtype), TensorFile.open(b, dtype)
        with connect(url, token, device, cache_dir) as client:
            agree = _diff(*files, partial(_compare, client, rtol, atol), as_json)
    except Exception as error:  # Python's own status would be 1, which says that the files differ.
        if not isinstance(error, KernelServeError | OSError):
            traceback.print_exc()
        if not isinstance(error, BrokenPipeError):  # as in `diff A B | head`
            print(error_line(error), file=sys.stderr)
        raise typer.Exit(TROUBLE) from None
    if not agree:
        raise typer.Exit(DIFFERENT)


def _diff(
    a: TensorFile,
    b: TensorFile,
    compare: Callable[[Operand, Operand], Compared | Shapes],
    as_json: bool,
) -> bool:
    counterparts, only_in_a, only_in_b = _match(a, b)
    labels = {name or other or a.path: name for name, other in counterparts.items()}
    sweep = Sweep[Compared | Shapes](labels, "compared")
    sweep.run(lambda name: compare(a.load(name), b.load(counterparts[name])))
    differences = Differences.of(sweep.results, only_in_a, only_in_b, sweep.failures)
    if as_json:
        print(differences.json())
    else:
        differences.print(a.path, b.path)
        sweep.print_failures()
    sweep.check()
    return differences.agree


def _match(a: TensorFile, b: TensorFile) -> tuple[dict[str, str], list[str], list[str]]:
    """B's name for each of A's that it has, and the names that only A has, and only B."""
    in_a, in_b = dict.fromkeys(a.entries), dict.fromkeys(b.entries)
    if (a.is_picked or b.is_picked) and len(shared := in_a.keys() & in_b.keys()) == 1:
        return {name: name for name in shared}, [], []
    if any(file.is_picked or list(file.entries) == [""] for file in (a, b)):
        return {a.only_name(): b.only_name()}, [], []
    only_in_a, only_in_b = [n for n in in_a if n not in in_b], [n for n in in_b if n not in in_a]
    return {name: name for name in in_a if name in in_b}, only_in_a, only_in_b


def _compare(
    client: Client, rtol: float | None, atol: float | None, a: Operand, b: Operand
) -> Compared | Shapes:
    shape, other_shape = lazy(a).shape, lazy(b).shape
    if shape != other_shape:
        return Shapes(shape, other_shape)
    # Each goes in a request of its own, so each may be as large as a request.
    with client.put(a) as x, client.put(b, near=x) as expected:
        found, worst = client.compare(x, expected, rtol=rtol, atol=atol), None
        if found.mismatches:
            index = tuple(map(int, np.unravel_index(found.worst, shape)))
            worst = Worst(index, x[index].numpy().item(), expected[index].numpy().item())
    errors = (float(found.max_abs_error), float(found.rel_l2_error), float(found.bias))
    return Compared(
        shape, (x.dtype.name, expected.dtype.name), int(found.mismatches), *errors, worst
    )
