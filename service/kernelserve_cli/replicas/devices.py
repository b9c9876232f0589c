"""The devices that a value of `--device` names."""

import subprocess
import sys

from kernelserve_api.errors import DeviceError, InvalidRequest, brief
from kernelserve_cli.replicas.children import START_TIMEOUT_S, ending, tied_to_this_thread

MOST_DEVICES = 128

_ALL = ("hip:all", "cuda:all")


def names_several(spec: str) -> bool:
    """Whether it is a list or `hip:all`, however many GPUs there turn out to be."""
    return "," in spec or names_all(spec)


def names_all(spec: str) -> bool:
    """Whether the driver decides how many devices there are."""
    return any(part.strip() in _ALL for part in spec.split(","))


def device_names(spec: str) -> list[str]:
    """`hip:all` becomes `hip:0`, `hip:1` and so on. A device that is named twice counts twice."""
    from kernelserve_kernels.devices import check_name

    if spec.strip() == "auto":
        return ["auto"]
    parts = [part.strip() for part in spec.split(",")]
    for part in parts:
        try:
            check_name(part.removesuffix(":all") if part in _ALL else part)
        except InvalidRequest:
            raise InvalidRequest(
                f"unknown device {brief(part)}: use auto, hip:all, cuda:all, or any of hip[:N], "
                "cuda[:N], cpu, sim:64 and sim:32 with commas between, as in hip:0,hip:2",
                field="device",
            ) from None
    found = {part: _expand(part) for part in set(parts)}
    names = [name for part in parts for name in found[part]]
    if len(names) > MOST_DEVICES:
        message = f"--device names {len(names):,} devices; the limit is {MOST_DEVICES}"
        raise InvalidRequest(message, field="device")
    return names


def _expand(part: str) -> list[str]:
    backend, _, number = part.partition(":")
    if backend not in ("hip", "cuda"):
        return [part]
    numbers = range(_count(backend)) if number == "all" else [int(number or 0)]
    return [f"{backend}:{each}" for each in numbers]


def _count(backend: str) -> int:
    """In a child, since a process that has loaded a driver holds on to the GPUs."""
    code = f"import {__name__} as module; module._print_count({backend!r})"
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", code],
            stdout=subprocess.PIPE,
            text=True,
            timeout=START_TIMEOUT_S,
            preexec_fn=tied_to_this_thread(),
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(f"the driver did not list {backend}:all in {START_TIMEOUT_S} s") from None
    if done.returncode:
        raise DeviceError(f"the process that lists {backend}:all {ending(done.returncode)}")
    if not (answer := done.stdout.splitlines()[-1]).isdigit():  # A driver may print too.
        raise DeviceError(answer)
    return int(answer)


def _print_count(backend: str) -> None:
    from kernelserve_kernels.devices import count_gpus

    try:
        print(count_gpus(backend))
    except DeviceError as error:
        print(*str(error).splitlines())
