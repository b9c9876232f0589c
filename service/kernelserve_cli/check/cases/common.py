"""The slicings that lead to different kernels, and the checks that several operations share."""

from typing import Any

from kernelserve_cli.check.data import Slicing
from kernelserve_cli.check.probe import Probe

SLICINGS = {
    "short-rows": Slicing((301, 3), (1,)),
    "rows": Slicing((37, 96), (1,)),
    "odd-rows": Slicing((9, 1031), (1,)),
    "long-rows": Slicing((3, 12_296), (1,)),
    "split-rows": Slicing((2, 70_001), (1,)),
    "columns": Slicing((131, 136), (0,)),
    "narrow-columns": Slicing((20_011, 3), (0,)),
    "long-columns": Slicing((3001, 33), (0,)),
    "middle-axis": Slicing((5, 67, 33), (1,)),
    "outer-axes": Slicing((7, 5, 130), (0, 2)),
    "alternate-axes": Slicing((6, 3, 5, 7, 4), (1, 3)),
}
TALL_COLUMNS = Slicing((700, 48), (0,))
"""A normalization's tile still holds these whole."""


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
