"""Plans: the kernels to launch, their arguments, and the buffers that they need."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.problems import Problem

EMPTY = "empty"
"""The instance of a plan that has no problem to solve."""

Parameter: TypeAlias = bool | int | DType | str
"""A compile-time parameter. A string is a C++ type, and is never a caller's text."""

Word: TypeAlias = int | float | Descriptor | None
"""Eight bytes of a kernel's `Args`: an i64, a double, a first element's address, or null."""

Arguments: TypeAlias = "Word | Iterable[Arguments]"


@dataclass(frozen=True, slots=True)
class Kernel:
    """A file under `sources/`, with the values that its `#include "parameters.h"` stands for."""

    path: str
    parameters: tuple[tuple[str, Parameter], ...]

    @classmethod
    def of(cls, path: str, **parameters: Parameter) -> Self:
        return cls(path, tuple(parameters.items()))


@dataclass(frozen=True, slots=True)
class Launch:
    """A kernel over a one-dimensional grid. On the CPU a block is a task, and has one thread."""

    kernel: Kernel
    blocks: int
    threads: int
    words: tuple[Word, ...]


@dataclass(slots=True)
class Plan:
    """The launches that do one operation on one kind of device, in order."""

    facts: Facts = field(compare=False)
    launches: list[Launch] = field(default_factory=list)
    buffers: dict[str, int] = field(default_factory=dict)
    """The sizes in bytes of the buffers that the launches write: outputs and scratch."""
    outputs: dict[str, Descriptor] = field(default_factory=dict)
    instance: str = EMPTY
    problem: Problem | None = None

    def allocate(self, purpose: str, dtype: DType, shape: Sequence[int]) -> Descriptor:
        """A new contiguous tensor, whose contents are undefined."""
        tensor = Descriptor.contiguous(f"{purpose}#{len(self.buffers)}", dtype, shape)
        self.buffers[tensor.buffer] = tensor.nbytes
        return tensor

    def launch(self, kernel: Kernel, arguments: Arguments, blocks: int, threads: int = 1) -> None:
        """Add a launch. `arguments` lists the fields of the kernel's `Args`, nested as they are."""
        self.launches.append(Launch(kernel, blocks, threads, tuple(_flatten(arguments))))


def _flatten(arguments: Arguments) -> Iterator[Word]:
    if arguments is None or isinstance(arguments, int | float | Descriptor):
        yield arguments
    else:
        for argument in arguments:
            yield from _flatten(argument)
