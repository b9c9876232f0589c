"""A worker, as a script: `child.py SOCKET`. It carries out orders until the socket closes."""

import ctypes
import json
import os
import pickle
import resource
import signal
import socket
import sys
from typing import Any, Protocol

from kernelserve_api.errors import KernelServeError
from kernelserve_kernels import confinement
from kernelserve_kernels.sandbox.on_gpu import GpuRunner
from kernelserve_kernels.sandbox.on_simulator import SimulatorRunner
from kernelserve_kernels.sandbox.orders import LENGTH_BYTES, Close, Open, Order, Run, Start

_SIGNAL_AT_PARENTS_DEATH = 1


class Runner(Protocol):
    def open(self, order: Open) -> None: ...

    def run(self, order: Run) -> float: ...

    def close(self) -> None: ...


def _receive(service: socket.socket) -> Order | None:
    length, descriptors, _, _ = socket.recv_fds(service, LENGTH_BYTES, 1, socket.MSG_WAITALL)
    if not length:
        return None
    order: Order = pickle.loads(service.recv(int.from_bytes(length), socket.MSG_WAITALL))
    return (
        order._replace(handle=descriptors[0]) if isinstance(order, Open) and descriptors else order
    )


def serve(service: socket.socket) -> None:
    runner: Runner
    while (order := _receive(service)) is not None:
        answer: dict[str, Any] = {"ms": 0.0}
        try:
            match order:
                case Start():
                    runner = (SimulatorRunner if "sim" in order.device else GpuRunner)(order)
                case Open():
                    runner.open(order)
                case Run():
                    answer["ms"] = runner.run(order)
                case Close():
                    runner.close()
        except KernelServeError as error:
            answer = error.to_json()
        except OSError as error:
            answer = {"error": str(error)}
        os.write(service.fileno(), json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_SIGNAL_AT_PARENTS_DEATH, ctypes.c_long(signal.SIGKILL))
    confinement.limit(resource.RLIMIT_CORE, 0)
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
