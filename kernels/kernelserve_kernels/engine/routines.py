"""A plan made ready to run many times: all that is left is to fill in addresses."""

import struct
from collections.abc import Mapping, Sequence

from kernelserve_kernels.devices.base import Dispatch, Memory
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.plan import Launch, Plan
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.jit.cache import Program


class _Packer:
    """Packs a launch's `Args`."""

    __slots__ = ("_blocks", "_pack", "_threads", "_values", "pointers")

    def __init__(self, launch: Launch) -> None:
        words = launch.words
        self._blocks, self._threads = launch.blocks, launch.threads
        self._pack = struct.Struct("=" + "".join(map(_format, words))).pack
        self._values = [word if isinstance(word, int | float) else 0 for word in words]
        self.pointers = [
            (at, word.buffer, word.offset * word.dtype.itemsize)
            for at, word in enumerate(words)
            if isinstance(word, Descriptor)
        ]

    def dispatch(self, program: Program, memory: Mapping[str, Memory]) -> Dispatch:
        values = self._values.copy()
        for at, buffer, offset in self.pointers:
            values[at] = memory[buffer].address + offset
        return Dispatch(program, self._blocks, self._threads, self._pack(*values))


def _format(word: object) -> str:
    if isinstance(word, float):
        return "d"
    return "Q" if isinstance(word, int) and word >= 2**63 else "q"


class Routine:
    """Immutable, and so shared by all the requests and threads that have the same plan."""

    def __init__(self, plan: Plan, inputs: Mapping[str, View] = {}, passes: int = 1) -> None:
        """`passes` is how many times the bytes that it touches count as work."""
        self._packers = tuple(map(_Packer, plan.launches))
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
        pairs = zip(self._packers, programs, strict=True)
        return [packer.dispatch(program, memory) for packer, program in pairs]
