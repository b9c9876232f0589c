"""A worker on the simulator. A caller's code is native code here, and may take the process over.

So the worker serves one program, and has given up all but computing before it loads that.
"""

import ctypes
import mmap
import os
import resource

from kernelserve_api.errors import DeviceError, InvalidRequest
from kernelserve_kernels import confinement
from kernelserve_kernels.confinement.calls import Filter, Only
from kernelserve_kernels.confinement.files import keep_only
from kernelserve_kernels.devices.native import Library
from kernelserve_kernels.devices.simulator import Simulator
from kernelserve_kernels.sandbox.orders import Open, Run, Start, parameters_of

_ALLOWED = (
    *("read", "write", "recvfrom", "recvmsg", "close", "exit", "exit_group", "restart_syscall"),
    *("munmap", "mprotect", "mremap", "brk", "futex", "sched_yield", "clock_gettime"),
    *("rt_sigprocmask", "rt_sigreturn"),
    Only.without("mmap", 3, mmap.MAP_SHARED),  # Shared pages could outlast their limit.
    *("openat", "fstat", "newfstatat", "pread64"),  # for `dlopen`; Landlock leaves it no file
)
_SPARE_BYTES, _BYTES_PER_THREAD = 256 << 20, 96 << 20  # of address space, mostly for stacks


class SimulatorRunner:
    def __init__(self, order: Start) -> None:
        self._calls = Filter()
        self._calls.refuse(["socket"])  # A host without seccomp shows at the start.
        self._room = confinement.address_space() + _SPARE_BYTES + order.threads * _BYTES_PER_THREAD
        keep_only()
        wave_size = int(order.device.partition(":")[2])
        self._simulator = Simulator(wave_size, order.threads, order.support)

    def open(self, order: Open) -> None:
        assert isinstance(order.handle, int)
        self._program, self._pages = order, mmap.mmap(order.handle, order.nbytes)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        os.close(order.handle)
        confinement.limit(resource.RLIMIT_AS, self._room + order.nbytes)
        try:
            self._library = Library(order.code, first=lambda: self._calls.allow_only(_ALLOWED))
        except DeviceError as error:
            raise InvalidRequest(error.message, code="kernel_launch_error") from None

    def run(self, order: Run) -> float:
        base, tensors = self._base, self._program.tensors
        buffers = {name: (base + offset, nbytes) for name, (offset, nbytes) in tensors.items()}
        for call in self._program.calls:
            geometry = call.grid, call.block, call.shared_bytes
            parameters = parameters_of(call, base, tensors)
            try:
                self._simulator.run(self._library, int(call.symbol), *geometry, parameters, buffers)
            except DeviceError as error:
                code = error.code if error.code == "kernel_launch_error" else "kernel_fault"
                raise InvalidRequest(f"{call.name}: {error}", code=code) from None
        return 0.0

    def close(self) -> None:
        """The service ends this process instead."""
