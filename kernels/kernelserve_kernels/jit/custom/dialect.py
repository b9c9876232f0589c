"""Makes HIP or CUDA source, as people write it, a unit for hiprtc, NVRTC or the simulator."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from kernelserve_kernels.jit.compilers.host import Toolchain, host_flags
from kernelserve_kernels.jit.compilers.sim import checking_flags
from kernelserve_kernels.jit.custom.declarations import rewritten
from kernelserve_kernels.jit.source import SOURCES, expand

SOURCE_NAME, END_NAME, LAUNCHES_NAME = "kernel.hip", "end", "launches"
"""What a compiler's log calls the parts of a unit."""

_ONLY_AT_THE_TOP = "namespace ks_end { template <int> struct ks_top; } using ::ks_end::ks_top;"
_STAND_INS = SOURCES / "custom/include"
_REFUSALS = SOURCES / "custom/unsupported"
_NVIDIA_HEADERS = "nvidia/cu13/include"
# A fiber has 64 KiB, and printf needs some of that.
_MOST_FRAME_BYTES = 48 << 10

_INCLUDE = re.compile(
    r'^[ \t]*#[ \t]*include[ \t]*[<"]((?:hip/)?\w{1,40}(?:\.h)?)[>"]', re.MULTILINE
)


class Adapted(NamedTuple):
    """A source that is ready for any defines. Making one is slow if it is long."""

    includes: list[str]
    text: str
    is_simulated: bool

    @classmethod
    def of(cls, source: str, *, simulated: bool) -> Self:
        names = dict.fromkeys(_INCLUDE.findall(source))
        includes = [f"#include <{name}>" for name in names if (_STAND_INS / name).is_file()]
        return cls(includes, rewritten(source, simulated=simulated), simulated)


def unit(source: Adapted, defines: Mapping[str, str], kernels: Sequence[str]) -> str:
    """The whole text to compile. The source keeps its line numbers."""
    # Headers go ahead of the defines too, which could be any of the names in them.
    lines = ['#line 1 "prelude.h"', expand("custom/prelude.h"), *source.includes]
    lines += ['#line 1 "defines.h"', *(f"#define {name} {text}" for name, text in defines.items())]
    lines += [f'#line 1 "{SOURCE_NAME}"', source.text, ""]  # A blank line ends a last backslash.
    lines += [f'#line 1 "{END_NAME}"', _ONLY_AT_THE_TOP, f'#line 1 "{LAUNCHES_NAME}"']
    if source.is_simulated:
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
    # The worker has the C library already, and zig would spend seconds on building its own.
    return [
        flag for flag in host_flags(toolchain, [*flags, "-nostdlib"]) if flag not in ("-lm", "-lc")
    ]
