"""What the GPU device needs of a vendor's library."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.jit.compilers import Compiler

Handle: TypeAlias = Any
"""A stream, event, module, function or graph, as the library gave it."""

Extent: TypeAlias = tuple[int, int, int]

IPC_HANDLE_BYTES = 64

# HIP numbers its errors as CUDA does.
_OUT_OF_MEMORY = 2
# Bad ECC, a bad address, a timeout, a destroyed context, an assertion, the hardware's traps, and
# "unknown", which is ROCm's word for a GPU that it has lost.
_FATAL = frozenset({214, 700, 702, 709, 710, *range(714, 720), 999})


class Invocation(NamedTuple):
    function: Handle
    grid: Extent
    block: Extent
    shared_bytes: int
    parameters: int
    """The address of an array with a pointer to each parameter. They are copied at once."""


class DriverError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.is_out_of_memory = status == _OUT_OF_MEMORY
        self.is_fatal = status in _FATAL


def checked(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Call a binding that returns its status first. Gives the result that follows, if any."""
    try:
        returned = function(*arguments)
    except (RuntimeError, ValueError) as error:
        # A missing library or symbol, or a status that is newer than the binding.
        raise DriverError(f"{function.__name__} failed: {error}") from error
    if status := returned[0]:
        raise DriverError(f"{function.__name__} failed with {status.name}", int(status))
    return returned[1] if len(returned) > 1 else None


class NoSuchGpu(DeviceError):
    count: int
    """How many there are."""


def check_number(number: int, count: int) -> None:
    if number >= count:
        error = NoSuchGpu(f"there is no GPU {number}: {count} found, numbered from 0")
        error.count = count
        raise error


class Driver(Protocol):
    """One GPU. Each method is a thin call of the library, and raises `DriverError` if it fails."""

    facts: Facts

    @property
    def compiler(self) -> Compiler: ...

    @property
    def details(self) -> Mapping[str, Any]: ...

    def activate(self) -> None:
        """Make this the calling thread's current GPU, as the other methods require."""

    def allocate(self, nbytes: int) -> int: ...

    def free(self, address: int) -> None: ...

    def allocate_pinned(self, nbytes: int) -> int:
        """Host memory, which kernels can read at the same address."""

    def free_pinned(self, address: int) -> None: ...

    def register(self, address: int, nbytes: int) -> None:
        """Pin host memory for copies. Kernels may not see it at the same address."""

    def unregister(self, address: int) -> None: ...

    def export(self, address: int) -> bytes:
        """A handle by which another process can `attach` this whole allocation."""

    def attach(self, handle: bytes) -> int: ...

    def detach(self, address: int) -> None: ...

    def copy_to_device(self, to: int, source: int, nbytes: int, stream: Handle) -> None: ...

    def copy_to_host(self, to: int, source: int, nbytes: int, stream: Handle) -> None: ...

    def create_stream(self) -> Handle: ...

    def destroy_stream(self, stream: Handle) -> None: ...

    def synchronize(self, stream: Handle) -> None: ...

    def create_timing_event(self) -> Handle:
        """For `elapsed_ms` alone. It need not make the writes before it visible."""

    def create_ordering_event(self) -> Handle:
        """For `wait_for` alone."""

    def destroy_event(self, event: Handle) -> None: ...

    def record(self, event: Handle, stream: Handle) -> None: ...

    def wait_for(self, event: Handle, stream: Handle) -> None:
        """Hold the stream's later work until the event's latest record has been reached."""

    def elapsed_ms(self, start: Handle, end: Handle) -> float: ...

    def load(self, binary: bytes) -> Handle: ...

    def unload(self, module: Handle) -> None: ...

    def function(self, module: Handle, name: bytes) -> Handle: ...

    def allow_shared_bytes(self, function: Handle, nbytes: int) -> None:
        """Let its launches ask for this much dynamic shared memory."""

    def launch(self, invocation: Invocation, stream: Handle) -> None: ...

    def begin_capture(self, stream: Handle) -> None:
        """The stream's launches now go into a graph. Other threads may carry on as usual."""

    def end_capture(self, stream: Handle) -> Handle:
        """The graph, ready to launch."""

    def launch_graph(self, graph: Handle, stream: Handle) -> None: ...

    def destroy_graph(self, graph: Handle) -> None: ...
