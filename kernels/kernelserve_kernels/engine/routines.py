"""A plan made ready to run many times: all that is left is to fill in addresses."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

from kernelserve_kernels.devices.base import Dispatch, Memory
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.plan import Launch, Plan
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.jit.cache import Program


class _Packer(NamedTuple):
    """A launch whose `Args` lack only addresses."""

    blocks: int
    threads: int
    pack: Callable[..., bytes]
    values: list[int | float]
    pointers: list[tuple[int, str, int]]
    """Each one's position among the values, its buffer, and its offset in bytes."""

    @classmethod
    def of(cls, launch: Launch) -> Self:
        words = launch.words
        pointers = [
            (at, word.buffer, word.offset * word.dtype.itemsize)
            for at, word in enumerate(words)
            if isinstance(word, Descriptor)
        ]
        values = [word if isinstance(word, int | float) else 0 for word in words]
        pack = struct.Struct("=" + "".join(map(_format, words))).pack
        return cls(launch.blocks, launch.threads, pack, values, pointers)


def _format(word: object) -> str:
    if isinstance(word, float):
        return "d"
    return "Q" if isinstance(word, int) and word >= 2**63 else "q"


class Routine:
    """Immutable, and so shared by all the requests and threads that have the same plan."""

    def __init__(self, plan: Plan, inputs: Mapping[str, View] = {}, passes: int = 1) -> None:
        """`passes` is how many times the bytes that it touches count as work."""
        self._packers = tuple(map(_Packer.of, plan.launches))
        self.kernels = tuple(launch.kernel for launch in plan.launches)
        self.inputs, self.outputs, self.instance = inputs, plan.outputs, plan.instance
        self.buffers = plan.buffers
        touched = {buffer for packer in self._packers for _, buffer, _ in packer.pointers}
        self.reads = [field for field in inputs if field in touched]
        """The inputs that a kernel reads."""
        self.allocated_bytes = sum(plan.buffers.values())
        input_bytes = sum(view.top.size * view.dtype.itemsize for view in inputs.values())
        self.work_bytes = (input_bytes + self.allocated_bytes) * passes if plan.launches else 0

    def bind(self, programs: Sequence[Program], memory: Mapping[str, Memory]) -> list[Dispatch]:
        """`programs` are its kernels, loaded. `memory` has its inputs and its buffers, by name."""
        dispatches = []
        for at, (blocks, threads, pack, values, pointers) in enumerate(self._packers):
            values = values.copy()
            for position, buffer, offset in pointers:
                values[position] = memory[buffer].address + offset
            dispatches.append(Dispatch(programs[at], blocks, threads, pack(*values)))
        return dispatches
