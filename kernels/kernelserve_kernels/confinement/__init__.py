"""What a child process gives up before it handles a caller's code. None of it needs privilege."""

import os
import resource

# The rest may hold secrets, such as the service's token.
_NEEDED = ("PATH", "LD_LIBRARY_PATH", "PYTHON", "CUDA_", "HIP_", "HSA_", "ROC", "GPU_", "AMD_")
_NEVER = ("TOKEN", "SECRET", "PASSWORD", "KEY")


def environment() -> dict[str, str]:
    """This process's variables that find Python, libraries and GPUs."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_NEEDED) and not any(word in name for word in _NEVER)
    }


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
