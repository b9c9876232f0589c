"""Devices, and opening one by the name that `--device` takes."""

import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kernelserve_api.errors import DeviceError, InvalidRequest, OutOfMemory
from kernelserve_kernels.devices.base import Device
from kernelserve_kernels.devices.cpu import CpuDevice
from kernelserve_kernels.devices.cuda import CudaDriver
from kernelserve_kernels.devices.diagnosis import backends_with_a_gpu
from kernelserve_kernels.devices.driver import NoSuchGpu
from kernelserve_kernels.devices.gpu import open_gpu
from kernelserve_kernels.devices.hip import HipDriver
from kernelserve_kernels.devices.sim import SimDevice

# By the pattern of its names. Each takes the number after the colon, and the cache's folder.
_BACKENDS: dict[str, Callable[[int, Path | None], Device]] = {
    r"hip(:\d{1,4})?": partial(open_gpu, HipDriver),
    r"cuda(:\d{1,4})?": partial(open_gpu, CudaDriver),
    "cpu": lambda _, cache_dir: CpuDevice(cache_dir),
    "sim:(64|32)": SimDevice,
}
_PREFERRED = ("hip", "cuda", "cpu")
_BEYOND_ALL_GPUS = 9999

log = logging.getLogger(__name__)


def open_device(spec: str, cache_dir: Path | str | None = None) -> Device:
    """A device keeps the little that it compiles for itself in the kernel cache at `cache_dir`."""
    directory = None if cache_dir is None else Path(cache_dir)
    passed_over: dict[str, str] = {}
    for name in _PREFERRED if spec == "auto" else (spec,):
        try:
            device = _open(name, directory)
        except (DeviceError, OutOfMemory) as error:
            passed_over[name] = f"{name}: " + str(error).removeprefix(f"{name}: ")
            continue
        facts = device.facts
        why = "; ".join(
            ["chosen automatically" if spec == "auto" else "as asked", *passed_over.values()]
        )
        log.info("using %s (%s, %s), %s", facts.name, facts.model, facts.target, why)
        if spec == "auto" and facts.family == "cpu":
            for backend in backends_with_a_gpu():
                log.warning("using the CPU, though there is a GPU. %s", passed_over[backend])
        return device
    raise DeviceError(f"cannot open device {'; '.join(passed_over.values())}")


def check_name(spec: str) -> None:
    _backend(spec)


def count_gpus(backend: str) -> int:
    """How many GPUs `hip` or `cuda` finds. It opens none, so a broken one is counted too."""
    try:
        _open(f"{backend}:{_BEYOND_ALL_GPUS}", None)
    except DeviceError as error:
        if isinstance(error, NoSuchGpu) and error.count:
            return error.count
        why = "the driver finds none" if isinstance(error, NoSuchGpu) else error
        raise DeviceError(f"cannot find the devices of {backend}:all: {why}") from None
    raise AssertionError(f"there is a GPU {_BEYOND_ALL_GPUS}")


def _open(spec: str, cache_dir: Path | None) -> Device:
    return _backend(spec)(int(spec.partition(":")[2] or 0), cache_dir)


def _backend(spec: str) -> Callable[[int, Path | None], Device]:
    for pattern, open_backend in _BACKENDS.items():
        if re.fullmatch(pattern, spec):
            return open_backend
    if "," in spec or spec in ("hip:all", "cuda:all"):
        message = f"{spec!r} is for serve, check and profile: name one device here"
    else:
        message = (
            f"unknown device {spec!r}: use auto, hip[:N], cuda[:N], cpu, sim:64 or sim:32; "
            "serve, check and profile also take hip:all, cuda:all, or a list such as hip:0,hip:2"
        )
    raise InvalidRequest(message, field="device")
