"""Devices, and opening one by the name that `--device` takes."""

import importlib
import logging
import re
from pathlib import Path

from kernelserve_api.errors import DeviceError, InvalidRequest, OutOfMemory
from kernelserve_kernels.devices.base import Device

# Each backend is a module here with an `open_device(number, cache_dir)`. The values are the
# patterns of what may follow its name.
_BACKENDS = {"hip": r"(:\d{1,4})?", "cuda": r"(:\d{1,4})?", "cpu": "", "sim": ":(64|32)"}
_PREFERRED = ("hip", "cuda", "cpu")

log = logging.getLogger(__name__)


def open_device(spec: str, cache_dir: Path | str | None = None) -> Device:
    """A device keeps the little that it compiles for itself in the kernel cache at `cache_dir`."""
    directory = None if cache_dir is None else Path(cache_dir)
    passed_over: list[str] = []
    for name in _PREFERRED if spec == "auto" else (spec,):
        try:
            device = _open(name, directory)
        except (DeviceError, OutOfMemory) as error:
            passed_over.append(f"{name}: {error}")
            continue
        facts = device.facts
        why = "as asked" if spec != "auto" else "; ".join(["chosen automatically", *passed_over])
        log.info("using %s (%s, %s), %s", facts.name, facts.model, facts.target, why)
        return device
    raise DeviceError(f"cannot open device {'; '.join(passed_over)}")


def _open(spec: str, cache_dir: Path | None) -> Device:
    if not any(re.fullmatch(name + suffix, spec) for name, suffix in _BACKENDS.items()):
        raise InvalidRequest(
            f"unknown device {spec!r}: use auto, hip[:N], cuda[:N], cpu, sim:64 or sim:32",
            field="device",
        )
    name, _, number = spec.partition(":")
    backend = importlib.import_module(f"{__name__}.{name}")
    device: Device = backend.open_device(int(number or 0), cache_dir)
    return device
