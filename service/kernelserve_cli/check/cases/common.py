"""The layouts that lead to different kernels, and the checks that several operations share."""

from typing import Any

from kernelserve_cli.check.data import Layout
from kernelserve_cli.check.probe import Probe

LAYOUTS = {
    "short-rows": Layout((301, 3), (1,)),
    "rows": Layout((37, 96), (1,)),
    "odd-rows": Layout((9, 1031), (1,)),
    "long-rows": Layout((3, 12_296), (1,)),
    "split-rows": Layout((2, 70_001), (1,)),
    "columns": Layout((131, 136), (0,)),
    "narrow-columns": Layout((20_011, 3), (0,)),
    "long-columns": Layout((3001, 33), (0,)),
    "middle-axis": Layout((5, 67, 33), (1,)),
    "outer-axes": Layout((7, 5, 130), (0, 2)),
    "alternate-axes": Layout((6, 3, 5, 7, 4), (1, 3)),
}


def check_repeatable(probe: Probe, operation: str, **fields: Any) -> None:
    """A request gives the same bits again, and again when its `run.instance` is sent back."""
    first = probe.run(operation, **fields)
    name = first.run.instance
    for pin in (fields.get("instance"), name):
        again = probe.run(operation, **fields | {"instance": pin})
        probe.require(again.run.instance == name, f"{name} became {again.run.instance}")
        for output, values in first.outputs.items():
            what = f"{output} of {operation} on {name}, repeated with instance={pin}"
            probe.same_bits(what, again.outputs[output], values)
