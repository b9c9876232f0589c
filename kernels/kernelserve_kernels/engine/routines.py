"""A plan made ready to run many times: all that is left is to fill in addresses."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from kernelserve_kernels.devices.base import Dispatch, Memory
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.formulas import Struct
from kernelserve_kernels.ir.plan import Launch, Plan
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.jit.cache import Program

# Measured sizes of Python's objects, rounded up.
_STEP_BYTES, _FUNCTION_BYTES, _LAUNCH_BYTES, _AXIS_BYTES = 2688, 640, 2048, 192


class _Packer(NamedTuple):
    """A launch whose `Args` lack only addresses."""

    blocks: int
    threads: int
    words: "array[int]"
    pointers: list[tuple[int, str, int]]
    """Each one's position among the words, its buffer, and its offset in bytes."""

    @classmethod
    def of(cls, launch: Launch) -> Self:
        words = launch.words
        pointers = [
            (at, word.buffer, word.offset * word.dtype.itemsize)
            for at, word in enumerate(words)
            if isinstance(word, Descriptor)
        ]
        values = [word if isinstance(word, int | float) else 0 for word in words]
        packed = struct.Struct("=" + "".join(map(_format, words))).pack(*values)
        return cls(launch.blocks, launch.threads, array("q", packed), pointers)


def _format(word: object) -> str:
    if isinstance(word, float):
        return "d"
    return "Q" if isinstance(word, int) and word >= 2**63 else "q"


def _bytes_of(launch: Launch) -> int:
    formulas = sum(len(each.body) for _, each in launch.kernel.parameters if type(each) is Struct)
    return _LAUNCH_BYTES + 8 * len(launch.words) + len(launch.kernel.signature) + formulas


class Routine:
    """Immutable, and so shared by all the requests and threads that have the same plan."""

    def __init__(self, plan: Plan, inputs: Mapping[str, View] = {}, functions: int = 0) -> None:
        """`functions` is the number of functions in its chains and expressions."""
        self._packers = tuple(map(_Packer.of, plan.launches))
        self.kernels = tuple(launch.kernel for launch in plan.launches)
        self.divisible = tuple(launch.is_divisible for launch in plan.launches)
        self.inputs, self.outputs, self.instance = inputs, plan.outputs, plan.instance
        self.buffers = plan.buffers
        touched = {buffer for packer in self._packers for _, buffer, _ in packer.pointers}
        self.reads = [field for field in inputs if field in touched]
        """The inputs that a kernel reads."""
        self.allocated_bytes = sum(plan.buffers.values())
        input_bytes = sum(view.top.size * view.dtype.itemsize for view in inputs.values())
        touched_bytes = input_bytes + self.allocated_bytes if plan.launches else 0
        self.work_bytes = touched_bytes * (1 + functions)
        self.effort = touched_bytes * plan.slowness * (plan.problem.effort if plan.problem else 1)
        """A guess at its time, as the bytes that a copy would move meanwhile."""
        self.step_bytes = _STEP_BYTES + functions * _FUNCTION_BYTES
        """The host memory that each use adds to a graph. The chains' functions are in its key."""
        axes = sum(len(stage.axes) + 1 for view in inputs.values() for stage in view.stages)
        self.nbytes = self.step_bytes + axes * _AXIS_BYTES + sum(map(_bytes_of, plan.launches))
        """The host memory that it takes, with one use."""

    def bind(self, programs: Sequence[Program], memory: Mapping[str, Memory]) -> list[Dispatch]:
        """`programs` are its kernels, loaded. `memory` has its inputs and its buffers, by name."""
        dispatches = []
        for at, (blocks, threads, words, pointers) in enumerate(self._packers):
            words = words[:]
            for position, buffer, offset in pointers:
                words[position] = memory[buffer].address + offset
            dispatches.append(Dispatch(programs[at], blocks, threads, words.tobytes()))
        return dispatches
