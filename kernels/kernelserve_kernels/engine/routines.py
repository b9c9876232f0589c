"""A plan made ready to run many times: all that is left is to fill in addresses."""

import struct
from collections.abc import Mapping, Sequence

from kernelserve_kernels.devices.base import Call, Device, Memory
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.plan import Launch, Plan
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.jit.cache import Program


class _Packer:
    """Packs a launch's `Args`."""

    __slots__ = ("_blocks", "_pack", "_pointers", "_threads", "_values")

    def __init__(self, launch: Launch) -> None:
        words = launch.words
        self._blocks, self._threads = launch.blocks, launch.threads
        self._pack = struct.Struct("=" + "".join(map(_format, words))).pack
        self._values = [word if isinstance(word, int | float) else 0 for word in words]
        self._pointers = [
            (at, word.buffer, word.offset * word.dtype.itemsize)
            for at, word in enumerate(words)
            if isinstance(word, Descriptor)
        ]

    def call(self, program: Program, memory: Mapping[str, Memory]) -> Call:
        values = self._values.copy()
        for at, buffer, offset in self._pointers:
            values[at] = memory[buffer].address + offset
        return Call(program, self._blocks, self._threads, self._pack(*values))


def _format(word: object) -> str:
    if isinstance(word, float):
        return "d"
    return "Q" if isinstance(word, int) and word >= 2**63 else "q"


class Routine:
    """Immutable, and so shared by all the requests and threads that have the same plan."""

    def __init__(self, plan: Plan, inputs: Mapping[str, View] | None = None) -> None:
        self.inputs = inputs or {}
        self.instance = plan.instance
        self.outputs = plan.outputs
        self.output_bytes = {name: output.nbytes for name, output in plan.outputs.items()}
        self.kernels = tuple(launch.kernel for launch in plan.launches)
        self.reads = {
            word.buffer
            for launch in plan.launches
            for word in launch.words
            if isinstance(word, Descriptor) and word.buffer not in plan.buffers
        }
        """The inputs that a kernel reads."""
        self.allocated_bytes = sum(plan.buffers.values())
        input_bytes = sum(view.top.size * view.dtype.itemsize for view in self.inputs.values())
        self.work_bytes = input_bytes + self.allocated_bytes if plan.launches else 0
        self._buffers = tuple(plan.buffers.items())
        self._packers = tuple(map(_Packer, plan.launches))

    def bind(
        self, device: Device, programs: Sequence[Program], memory: dict[str, Memory]
    ) -> list[Call]:
        """Add outputs and scratch to `memory`, which holds the inputs and must outlive the run."""
        for buffer, nbytes in self._buffers:
            memory[buffer] = device.allocate(nbytes)
        return [
            packer.call(program, memory)
            for packer, program in zip(self._packers, programs, strict=True)
        ]
