"""Makes HIP or CUDA source, as people write it, a unit for hiprtc, NVRTC or the simulator."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelserve_kernels.jit.compilers.host import Toolchain, host_flags
from kernelserve_kernels.jit.compilers.sim import checking_flags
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
# What tells a function from a namespace, and declarations of shared memory. Every alternative is
# bounded or cannot fail, so that no source takes long.
_TOKEN = re.compile(
    r"""
      (?P<namespace> (?: \bnamespace\b [\w:\s]{0,200} | \bextern \s{0,80} "C" \s{0,80} ) \{ )
    | //[^\n]* | /\* .*? (?: \*/ | \Z ) | " (?: \\. | [^"\\\n] )*+ "? | ' \\? . ' | [{}]
    | (?P<shared> \b (?: extern \s [\w\s]{0,40}? )? __shared__ \b [^;{}\#]{0,400} )
    """,
    re.VERBOSE | re.DOTALL,
)
_UNSIZED = re.compile(r"\b(\w+)(\s*)\[\s*\]")


def unit(
    source: str, defines: Mapping[str, str], kernels: Sequence[str], *, simulated: bool
) -> str:
    """The whole text to compile. The source keeps its line numbers."""
    # Headers go ahead of the defines too, which could be any of the names in them.
    headers = (name for name in _INCLUDE.findall(source) if (_STAND_INS / name).is_file())
    lines = ['#line 1 "prelude.h"', expand("custom/prelude.h")]
    lines += [f"#include <{name}>" for name in dict.fromkeys(headers)]
    lines += ['#line 1 "defines.h"', *(f"#define {name} {text}" for name, text in defines.items())]
    lines += [f'#line 1 "{SOURCE_NAME}"', _for_host(source) if simulated else source]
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
    bounds = "array-bounds" if toolchain.is_clang else "bounds"
    flags = [*checking_flags(toolchain, bounds, "return"), "-nostdinc", "-fvisibility=hidden"]
    flags += ["-g1", "-gdwarf-4"]  # for the line of a fault
    flags += ["-fno-threadsafe-statics", "-Wno-attributes", "-Wno-unknown-pragmas"]
    # Lanes that have parted run in the order of their code, so that must be the source's.
    if toolchain.is_clang:
        flags += ["-mllvm", "-disable-block-placement"]
        flags += [f"-Wframe-larger-than={_MOST_FRAME_BYTES}", "-Werror=frame-larger-than"]
    else:
        flags += ["-fno-reorder-blocks", "-fno-unswitch-loops", "-Wno-builtin-declaration-mismatch"]
        flags += [f"-Werror=frame-larger-than={_MOST_FRAME_BYTES}"]
    return host_flags(toolchain, flags)


def _for_host(source: str) -> str:
    """Rewrites the declarations of shared memory that no macro can make into C++."""
    is_function: list[bool] = []  # for each open brace

    def rewrite(token: re.Match[str]) -> str:
        if token["shared"]:
            return _shared_declaration(token[0], is_local=any(is_function))
        if token["namespace"] or token[0] == "{":
            is_function.append(not token["namespace"])
        elif token[0] == "}":
            del is_function[-1:]
        return token[0]

    return _TOKEN.sub(rewrite, source)


def _shared_declaration(text: str, *, is_local: bool) -> str:
    if not re.search(r"\bextern\b", text):
        # One binary serves both wave sizes, so an array gets room for either.
        return re.sub(r"\bwarpSize\b", "64", re.sub(r"(/\s*)warpSize\b", r"\g<1>32", text))
    text = re.sub(r"\b(extern|__shared__)\b", "", text)
    if not is_local:
        return "extern __thread " + re.sub(r"\]\s*?(?=,|\s*$)", "] KS_DYNAMIC_LABEL", text)
    text = _UNSIZED.sub(r"(*const \1)\2", text)
    return re.sub(r"(\(\*const \w+\)[^,]*)", r"\1 = ks_DynamicShared()", text)
