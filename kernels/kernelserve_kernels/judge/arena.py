"""The only memory that a worker shares: copies of a program's tensors, between guard bands.

| guard | input | guard | input | guard | output | guard |
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from kernelserve_api.dtypes import DType
from kernelserve_kernels.devices.base import Device, Memory, Span
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.engine.run import DeviceTensor
from kernelserve_kernels.ir.arithmetic import Arithmetic
from kernelserve_kernels.ir.descriptor import Descriptor, ceil_div
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Map
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.planners.gathers import fill
from kernelserve_kernels.planners.registry import solve
from kernelserve_kernels.profiler.bench import Bench, Steps

POISONS = (0xFF, 0x00)
"""What guards and outputs start as. The first is NaN. An unwritten element shows under one."""

_GUARD_BYTES, _ALIGNMENT = 4096, 256


class Guard(NamedTuple):
    start: int
    stop: int


def offsets(tensors: Mapping[str, DeviceTensor]) -> tuple[dict[str, int], int]:
    """Where each tensor starts, and the bytes of the whole."""
    starts, end = {}, _GUARD_BYTES
    for name, tensor in tensors.items():
        starts[name] = end
        end += ceil_div(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT + _GUARD_BYTES
    return starts, end


class Arena:
    def __init__(self, device: Device, outlines: Mapping[str, DeviceTensor]) -> None:
        self._facts = device.facts
        starts, nbytes = offsets(outlines)
        self.memory, self.handle = device.share(nbytes)
        self.places = {name: (starts[name], x.nbytes) for name, x in outlines.items()}
        """Each tensor's offset and bytes."""
        self.tensors = {
            name: DeviceTensor(
                Span(self.memory.address + starts[name], x.nbytes, self.memory), x.dtype, x.shape
            )
            for name, x in outlines.items()
        }
        ends = [start + size for start, size in self.places.values()]
        self.guards = list(map(Guard, [0, *ends], [*starts.values(), self.memory.nbytes]))

    def stage(self, bench: Bench, contents: Mapping[str, DeviceTensor], poison: int) -> Steps[None]:
        """Write every byte, so that nothing of an earlier run or caller is left."""
        memory: dict[str, Memory] = {"arena": self.memory}
        copies = []
        for at, (name, to) in enumerate(self.tensors.items()):
            if (source := contents.get(name)) and to.nbytes:
                memory |= {f"from {at}": source.memory, f"to {at}": to.memory}
                copies.append(
                    (
                        Descriptor.contiguous(f"from {at}", source.dtype, source.shape),
                        Descriptor.contiguous(f"to {at}", to.dtype, to.shape),
                    )
                )
        yield from bench.apply(_staging(self._facts, self.memory.nbytes, poison, *copies), memory)

    def nearest(self, offset: int) -> tuple[str, int]:
        """The tensor nearest to a byte of a guard, and the byte's index as an element of it."""

        def distance(name: str) -> int:
            start, nbytes = self.places[name]
            return max(start - offset, offset - start - nbytes)

        name = min(self.places, key=distance)
        return name, (offset - self.places[name][0]) // self.tensors[name].dtype.itemsize


@lru_cache(maxsize=64)
def _staging(
    facts: Facts, nbytes: int, poison: int, *copies: tuple[Descriptor, Descriptor]
) -> Routine:
    plan = Plan(facts)
    fill(plan, Descriptor.contiguous("arena", DType.UINT32, (nbytes // 4,)), poison * 0x01010101)
    for source, to in copies:
        x = View.of(source).broadcast(to.shape)
        solve(plan, Map(x if x.dtype is to.dtype else Arithmetic().cast(x, to.dtype), to))
    return Routine(plan)
