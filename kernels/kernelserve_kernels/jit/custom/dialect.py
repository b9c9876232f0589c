"""Makes HIP or CUDA source, as people write it, a unit for hiprtc, NVRTC or the simulator."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelserve_kernels.jit.compilers.host import Toolchain, host_flags
from kernelserve_kernels.jit.compilers.sim import checking_flags
from kernelserve_kernels.jit.custom.declarations import rewritten
from kernelserve_kernels.jit.source import SOURCES, expand

SOURCE_NAME = "kernel.hip"

_STAND_INS = SOURCES / "custom/include"
_REFUSALS = SOURCES / "custom/unsupported"
_NVIDIA_HEADERS = "nvidia/cu13/include"
# A fiber has 64 KiB, and printf needs some of that.
_MOST_FRAME_BYTES = 48 << 10

_INCLUDE = re.compile(
    r'^[ \t]*#[ \t]*include[ \t]*[<"]((?:hip/)?\w{1,40}(?:\.h)?)[>"]', re.MULTILINE
)


def unit(
    source: str, defines: Mapping[str, str], kernels: Sequence[str], *, simulated: bool
) -> str:
    """The whole text to compile. The source keeps its line numbers."""
    # Headers go ahead of the defines too, which could be any of the names in them.
    headers = (name for name in _INCLUDE.findall(source) if (_STAND_INS / name).is_file())
    lines = ['#line 1 "prelude.h"', expand("custom/prelude.h")]
    lines += [f"#include <{name}>" for name in dict.fromkeys(headers)]
    lines += ['#line 1 "defines.h"', *(f"#define {name} {text}" for name, text in defines.items())]
    lines += [f'#line 1 "{SOURCE_NAME}"', rewritten(source, simulated=simulated)]
    lines += ["", '#line 1 "entries.h"']  # The blank line ends a source's last backslash.
    if simulated:
        lines += [f"KS_ENTRY({entry_name(at)}, {name})" for at, name in enumerate(kernels)]
    return "\n".join(lines) + "\n"


def entry_name(position: int) -> str:
    return f"ks_entry_{position}"


def include_folders() -> list[Path]:
    """In the order in which to search them."""
    nvidia = (Path(folder, _NVIDIA_HEADERS) for folder in sys.path if folder)
    installed = [folder for folder in nvidia if (folder / "cuda_fp16.h").is_file()]
    return [_STAND_INS, _REFUSALS, *installed[:1]]


def simulator_flags(toolchain: Toolchain) -> list[str]:
    """All but `-I`. Lanes that have parted run in the order of their code, so none is moved."""
    if toolchain.is_clang:
        flags = checking_flags(toolchain, "kernel-address", ("array-bounds", "return"))
        flags += ["-mllvm", "-disable-block-placement"]
        flags += [f"-Wframe-larger-than={_MOST_FRAME_BYTES}", "-Werror=frame-larger-than"]
    else:
        # GCC's address sanitizer passes over a shared scalar, and an array's constant index.
        flags = checking_flags(toolchain, "thread", ("bounds", "return"))
        flags += ["-ftrack-macro-expansion=0"]  # so that an error has the caller's line
        flags += ["--param=tsan-instrument-func-entry-exit=0", "-Wno-tsan"]
        flags += ["-fno-reorder-blocks", "-fno-unswitch-loops", "-Wno-builtin-declaration-mismatch"]
        flags += [f"-Werror=frame-larger-than={_MOST_FRAME_BYTES}"]
    flags += ["-nostdinc", "-fvisibility=hidden", "-fno-threadsafe-statics", "-Wno-attributes"]
    flags += ["-fno-builtin-memcpy", "-fno-builtin-memset"]  # which would escape the checks
    flags += ["-g1", "-gdwarf-4", "-fno-optimize-sibling-calls"]  # for the line of a fault
    return host_flags(toolchain, flags)
