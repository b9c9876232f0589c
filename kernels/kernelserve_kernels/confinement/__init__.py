"""What a child process gives up before it handles a caller's code. None of it needs privilege."""

import ctypes
import os
import resource
import struct

# The rest may hold secrets, such as the service's token.
_NEEDED = ("PATH", "LD_LIBRARY_PATH", "PYTHON", "CUDA_", "HIP_", "HSA_", "ROC", "GPU_", "AMD_")
_NEVER = ("TOKEN", "SECRET", "PASSWORD", "KEY")


def environment() -> dict[str, str]:
    """This process's variables that find Python, libraries and GPUs."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_NEEDED) and not any(word in name for word in _NEVER)
    }
    # A child has another working folder. An empty entry would stand for that, and open all of it.
    for name in kept.keys() & {"PYTHONPATH", "LD_LIBRARY_PATH"}:
        kept[name] = os.pathsep.join(
            map(os.path.abspath, filter(None, kept[name].split(os.pathsep)))
        )
    return kept | {"AMD_COMGR_CACHE": "0"}  # ROCm 7 would write to the home folder.


def drop_capabilities() -> None:
    """Those of root, for this thread and the ones that it starts."""
    version_3, this_thread, none = 0x20080522, 0, bytes(24)
    if ctypes.CDLL(None).capset(struct.pack("Ii", version_3, this_thread), none):
        raise OSError("the process cannot give up its capabilities")


def limit(which: int, amount: int) -> None:
    _, most = resource.getrlimit(which)
    amount = amount if most == resource.RLIM_INFINITY else min(amount, most)
    resource.setrlimit(which, (amount, amount))


def address_space() -> int:
    """How many bytes this process has mapped."""
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[0]) * resource.getpagesize()


def loaded_libraries() -> set[str]:
    with open("/proc/self/maps") as maps:
        paths = (line.rstrip("\n").split(maxsplit=5)[-1] for line in maps)
        return {path for path in paths if ".so" in os.path.basename(path)}
