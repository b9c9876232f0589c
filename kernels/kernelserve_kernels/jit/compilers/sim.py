"""Builds GPU source for the simulator, with a call to its checker before every memory access."""

from kernelserve_kernels.jit.compilers.host import HostCompiler, Toolchain
from kernelserve_kernels.jit.source import expand

# Sanitizers insert the calls, and `sim/checks.h` answers them in place of their runtimes.
_SANITIZERS = "-fsanitize=kernel-address,alignment,integer-divide-by-zero"
_SETTINGS = ("asan-instrumentation-with-call-threshold=0", "asan-stack=0", "asan-globals=0")
_WRAPPED = ("memcpy", "memmove", "memset")


def sim_compiler(toolchain: Toolchain) -> HostCompiler:
    """The wave width is the scheduler's affair, so equal sources share a binary across widths."""
    flags = ["-O1", "-DKS_SIM", "-fno-stack-protector", "-fno-asynchronous-unwind-tables"]
    flags += [f"-Wl,--wrap={name}" for name in _WRAPPED]
    if toolchain.is_clang:
        # Past the driver, which would link the runtimes.
        flags += ["-Xclang", _SANITIZERS, "-Xclang", "-fsanitize-recover=kernel-address"]
        flags += [part for setting in _SETTINGS for part in ("-mllvm", f"-{setting}")]
        flags += [f"-Wl,--wrap=__asan_{access}16_noabort" for access in ("load", "store")]
    else:
        flags += [_SANITIZERS, "-fno-sanitize-recover=alignment,integer-divide-by-zero"]
        flags += [f"--param={setting}" for setting in _SETTINGS]
    return HostCompiler(
        toolchain, flags, before=expand("sim/dialect.h"), after=expand("sim/entry.h")
    )
