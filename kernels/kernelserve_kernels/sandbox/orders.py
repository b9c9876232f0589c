"""What the service tells a worker.

An order is a pickle after its length. A worker may be in a caller's hands, so its answer is only a
line of JSON: `{"ms": TIME}`, or `{"code": CODE, "error": MESSAGE}`.
"""

from typing import NamedTuple, TypeAlias

from kernelserve_kernels.devices.driver import Extent

LENGTH_BYTES = 8

Piece: TypeAlias = bytes | str
"""A part of a parameter: its bytes, or the name of a tensor that it points to."""


class Call(NamedTuple):
    name: str
    symbol: str | int
    grid: Extent
    block: Extent
    shared_bytes: int
    parameters: list[list[Piece]]


class Start(NamedTuple):
    device: str
    """A GPU's name, or a simulator's."""
    threads: int
    support: tuple[bytes, bytes]
    """The binaries that the worker itself needs, since it cannot compile."""


class Open(NamedTuple):
    handle: bytes | int
    """Of the memory that has the tensors. A file descriptor travels beside the order."""
    nbytes: int
    tensors: dict[str, tuple[int, int]]
    """Each one's offset and bytes."""
    code: bytes
    calls: list[Call]


class Run(NamedTuple):
    evicts: bool = False
    """Empty the caches first."""
    reloads: bool = False
    """Load the code anew, which resets its `__device__` variables."""


class Close(NamedTuple):
    pass


Order: TypeAlias = Start | Open | Run | Close


def parameters_of(call: Call, base: int, tensors: dict[str, tuple[int, int]]) -> list[bytes]:
    def packed(piece: Piece) -> bytes:
        return (
            piece if isinstance(piece, bytes) else (base + tensors[piece][0]).to_bytes(8, "little")
        )

    return [b"".join(map(packed, pieces)) for pieces in call.parameters]
