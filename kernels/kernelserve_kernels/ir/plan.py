"""Plans: the kernels to launch, their arguments, and the buffers that they need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import LimitExceeded
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.formulas import Struct
from kernelserve_kernels.ir.problems import Problem

EMPTY = "empty"
"""The instance of a plan that has no problem to solve."""

Parameter: TypeAlias = bool | int | DType | str | Struct
"""A compile-time parameter. A string is a C++ type, and is never a caller's text."""

Word: TypeAlias = int | float | Descriptor | None
"""Eight bytes of a kernel's `Args`: an i64, a double, a first element's address, or null."""

Argument: TypeAlias = "Word | Fields | list[Argument]"
Fields: TypeAlias = dict[str, Argument]
"""A C++ struct's fields, by name and in order. A nested struct is a dict, and an array a list."""

_KINDS = {int: "integer", float: "f64", Descriptor: "pointer", type(None): "pointer"}
MAX_GRID_THREADS = 2**32 - 1  # HIP's limit
MAX_GPU_WORDS = 512


class Trailing(list[Argument]):
    """The used part of an array that ends `Args`. Any length from 1 up shares one kernel."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """A file under `sources/`, with the values that its `#include "parameters.h"` stands for."""

    path: str
    parameters: tuple[tuple[str, Parameter], ...]
    signature: str = field(default="", hash=False)
    """What the compiler checks `Args` against: a line such as `f64 output.alpha` for each word."""
    text: str = ""
    """A whole source, in place of the file's."""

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

    @property
    def is_divisible(self) -> bool:
        """Whether `Args` starts with `first_block`, which the kernel adds to its block's number.

        Such a launch can run a few blocks at a time, so no block may depend on a later one.
        """
        return self.kernel.signature.startswith("integer first_block\n")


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
    slowness: int = 1
    """How many times longer than a copy its slowest launch may take over an element."""

    def allocate(self, purpose: str, dtype: DType, shape: Sequence[int]) -> Descriptor:
        """A new contiguous tensor, whose contents are undefined."""
        tensor = Descriptor.contiguous(f"{purpose}#{len(self.buffers)}", dtype, shape)
        self.buffers[tensor.buffer] = tensor.nbytes
        return tensor

    def expect_slowness(self, slowness: int) -> None:
        self.slowness = max(self.slowness, slowness)

    def launch(self, kernel: Kernel, blocks: int, threads: int = 1, /, **fields: Argument) -> None:
        """Add a launch. The kernel will compile only if `fields` match its `Args`."""
        if blocks * threads > MAX_GRID_THREADS and self.facts.family == "gpu":
            raise LimitExceeded(
                f"this problem needs {blocks * threads} threads with this instance, "
                f"and a GPU launches at most {MAX_GRID_THREADS}"
            )
        words: list[Word] = []
        signature: list[str] = []
        for name, value in fields.items():
            _flatten(name, value, words, signature)
        if len(words) > MAX_GPU_WORDS and self.facts.family == "gpu":
            raise LimitExceeded(
                f"the numbers and strides of this problem take {len(words)} kernel arguments, and "
                f"a GPU has room for {MAX_GPU_WORDS}: work out a part of the expression first"
            )
        checked = Kernel(kernel.path, kernel.parameters, "\n".join(signature))
        self.launches.append(Launch(checked, blocks, threads, tuple(words)))


def tuple_type(items: Iterable[str]) -> str:
    return f"Tuple<{', '.join(items)}>"


def tuple_fields(items: Sequence[Argument]) -> Fields:
    """The fields of a `Tuple`, as in `common/tuple.h`."""
    first, *rest = items
    return {"first": first, "rest": tuple_fields(rest)} if rest else {"first": first}


def _flatten(path: str, value: Argument, words: list[Word], signature: list[str]) -> None:
    if isinstance(value, dict):
        for name, member in value.items():
            _flatten(f"{path}.{name}", member, words, signature)
    elif isinstance(value, list):
        is_trailing = isinstance(value, Trailing)
        for at, element in enumerate(value):
            _flatten(f"{path}[{at}]", element, words, [] if is_trailing and at else signature)
        if is_trailing:
            signature.append(f"trailing {path}")
    elif kind := _KINDS.get(type(value)):
        words.append(value)
        signature.append(f"{kind} {path}")
    else:
        raise TypeError(f"the kernel argument {path} cannot be a {type(value).__name__}")
