"""Views of tensors on the device, alone and under the operations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_cli.check.case import Group
from kernelserve_cli.check.data import normal
from kernelserve_cli.check.probe import Mirror, Probe

cases = Group("views")

SHAPE = (6, 10, 72)
VIEWS: dict[str, Callable[[Mirror], Mirror]] = {
    "misaligned-slice": lambda x: x.view(lambda t: t[1:, ::3, 1:66]),
    "negative-steps": lambda x: x.view(lambda t: t[::-1, 7, ::-2]),
    "permute": lambda x: x.view(lambda t: t.transpose(2, 0, 1)),
    "reshape-of-permute": lambda x: x.view(lambda t: t.transpose(1, 0, 2).reshape(-1, 144)),
    "pad": lambda x: x.pad([(0, 0), (1, 2), (3, 0)], 1.5),
    "broadcast": lambda x: x.view(lambda t: t[:, :1]).broadcast_to((2, 6, 5, 72)),
}


def fetch(probe: Probe, what: str, x: Mirror) -> None:
    probe.same_bits(f"{what} of {x.local.dtype.name}", x.remote.numpy(), x.local)


def under_operations(probe: Probe, take: Callable[[Mirror], Mirror]) -> None:
    x = take(probe.put(normal(probe.rng, SHAPE)))
    fetch(probe, "the view", x)
    probe.check("layernorm", x=x, stats=True)
    probe.check("reduce", x=x, op="max", axes=(0, -1), indices=1)


for name, take in VIEWS.items():
    cases.add(name, under_operations, take)


@cases.case
def identity(probe: Probe) -> None:
    for rank in (0, 1, 3, 5):
        x = probe.put(normal(probe.rng, (2, 3, 4, 5, 6)[:rank]))
        same = x.view(lambda t: t[...].transpose(*range(len(t.shape))).reshape(t.shape))
        fetch(probe, f"the identity at rank {rank}", same)


@cases.case
def merge_and_unmerge(probe: Probe) -> None:
    def viewed(x: Any, *view: dict[str, Any]) -> Any:
        tensor = {"dtype": "float32", "data": x.tolist(), "view": list(view)}
        return probe.run("map", x=tensor, steps=["abs"]).outputs["y"]

    split = np.arange(720, dtype=np.float32).reshape(1, 2, 3, 4, 5, 6)
    merged = split.reshape(2, 12, 30)
    merges = [{"merge": [axis, axis + 1]} for axis in range(3)]
    unmerges = [{"unmerge": {"axis": axis, "shape": [axis + 1, axis + 2]}} for axis in (0, 2, 4)]
    probe.same_bits("three merges", viewed(split, *merges), merged)
    probe.same_bits("three unmerges", viewed(merged, *unmerges), split)


@cases.case
def every_element_size(probe: Probe) -> None:
    for dtype in (DType.INT8, DType.BFLOAT16, DType.INT64):
        x = probe.put(probe.rng.integers(-100, 100, (67, 131)).astype(dtype.numpy))
        fetch(probe, "a transpose", x.view(lambda t: t.T))
        fetch(probe, "a reversed pad", x.pad([(2, 0), (0, 1)], -7).view(lambda t: t[::-1]))
        fetch(probe, "an empty slice", x.view(lambda t: t[5:2]))


@cases.case
def every_operand(probe: Probe) -> None:
    t = probe.put(normal(probe.rng, (40, 40)))
    row, column = t.view(lambda t: t[3, ::-1]), t.view(lambda t: t[:, 5])
    probe.check("layernorm", x=t, gamma=row, beta=column, residual=t.view(lambda t: t.T))
    probe.check("reduce", x=t, op="add", axes=1, beta=1.0, prior=column)
    probe.check("map", x=t.view(lambda t: t[::2, ::-3]), steps=["exp"])


@cases.case
def batch(probe: Probe) -> None:
    """A later step reads an earlier one's output on the device."""
    x = normal(probe.rng, (9, 1031))
    steps = probe.client.batch()
    normalized, _, _ = steps.layernorm(x, stats=True)
    y, largest = steps.run(normalized, steps.reduce(normalized[::2], "max", axes=1))
    probe.same_bits("y in a batch", y, probe.check("layernorm", x=x, stats=True).outputs["y"])
    probe.same_bits("the maxima of y in a batch", largest, y[::2].max(1))
