"""What this process may use of the machine, which in a container is less than all of it."""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from kernelserve_api.errors import DeviceError

_ROOT = Path("/")
_MOST_THREADS = 1024


def thread_count(root: Path = _ROOT) -> int:
    """`KERNELSERVE_THREADS`, or else the cores that the affinity mask and CPU quota allow."""
    if chosen := os.environ.get("KERNELSERVE_THREADS", "").strip():
        if not (chosen.isdecimal() and 1 <= int(chosen) <= _MOST_THREADS):
            raise DeviceError(f"KERNELSERVE_THREADS must be 1 to {_MOST_THREADS}, not {chosen!r}")
        return int(chosen)
    limits = [len(os.sched_getaffinity(0))]
    for group in _cgroups(root, "cpu"):
        match _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        ):
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return min(limits)


def memory_bytes(root: Path = _ROOT) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def idle_host_bytes() -> int:
    """How much unused host memory a pool may hold on to."""
    return min(memory_bytes() // 4, 4 << 30)


def last_level_cache_bytes() -> int:
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = (_read(file).strip().removesuffix("K") for file in files)
    return max((int(size) << 10 for size in sizes if size.isdecimal()), default=32 << 20)


def processor_model() -> str:
    named = re.search(r"^model name\s*: (.+)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return named[1] if named else platform.machine()


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of our control group and its ancestors, in version 1 or 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / ancestor


def _numbers(file: Path) -> list[int]:
    """Leaves out `max` and `-1`, which both mean no limit."""
    return [int(word) for word in _read(file).split() if word.isdecimal()]


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8")
    except OSError:
        return ""
