"""`kernelserve describe`: the operation, on every tensor of a file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kernelserve import BatchResult, DescribeRequest, Description, Result, lazy
from kernelserve_api.operands import Operand, Ref
from kernelserve_cli import display
from kernelserve_cli.arguments import (
    File,
    ListDType,
    Output,
    as_stated,
    request_of,
    with_flags,
    writer,
)
from kernelserve_cli.connection import CacheDir, Device, Token, Url, connect
from kernelserve_cli.sweep import Sweep, by_label
from kernelserve_cli.tensor_files.reading import TensorFile


class _Described(NamedTuple):
    heading: str
    result: Result


@with_flags(DescribeRequest)
def describe(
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
    """Count each tensor's NaNs and infinities, and give the rest's range, mean and spread."""
    tensors = TensorFile.open(file, dtype)
    count, sweep = len(tensors.entries), Sweep[_Described](by_label(tensors), "described")
    # A bad flag is refused once, and not for each tensor.
    request = request_of(DescribeRequest, Operand(Ref("x")), flags, dtype)

    def work(name: str) -> _Described:
        x = as_stated(tensors.load(name), file, dtype)
        result = client.run(request.model_copy(update={"x": x}))
        return _Described(display.heading(lazy(x).dtype, lazy(x).shape), result)

    with (
        writer(output, request.output_names) as write,
        connect(url, token, device, cache_dir) as client,
    ):
        try:
            sweep.run(work)
        finally:
            if not write and sweep.results:
                _print(sweep.results, count)
            sweep.print_failures()
        if not sweep.results:
            sweep.check()
        if write:
            write(_gathered(sweep.results, count))
    sweep.check()


def _gathered(described: Mapping[str, _Described], count: int) -> Result | BatchResult:
    """The results for a file of several tensors are named as a batch's: `tensor.output`."""
    if count == 1:
        return next(iter(described.values())).result
    # No format can hold a name that has a lone surrogate.
    described = {k.encode(errors="backslashreplace").decode(): v for k, v in described.items()}
    outputs = {
        f"{label}.{name}": array
        for label, each in described.items()
        for name, array in each.result.outputs.items()
    }
    return BatchResult(outputs, {label: each.result.run for label, each in described.items()})


def _print(described: Mapping[str, _Described], count: int) -> None:
    if any(each.result.outputs["mean"].ndim for each in described.values()):
        display.print_arrays(_gathered(described, count).outputs)
        return
    rows = [
        (label, heading, *(display.figure(value.item()) for value in result.outputs.values()))
        for label, (heading, result) in described.items()
    ]
    display.print_table(("tensor", "type"), Description._fields, rows)
