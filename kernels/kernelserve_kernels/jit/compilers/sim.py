"""Builds GPU source for the simulator, with a call to its checker before every memory access."""

from collections.abc import Sequence

from kernelserve_kernels.jit.compilers.host import HostCompiler, Toolchain
from kernelserve_kernels.jit.source import expand

# Sanitizers insert the calls, and `sim/checks.h` answers them in place of their runtimes.
_CHECKS = ("alignment", "integer-divide-by-zero")
_SETTINGS = ("asan-instrumentation-with-call-threshold=0", "asan-stack=0", "asan-globals=0")
_WRAPPED = ("memcpy", "memmove", "memset")


def checking_flags(
    toolchain: Toolchain, accesses: str = "kernel-address", more_checks: Sequence[str] = ()
) -> list[str]:
    """`accesses` is the sanitizer that reports memory accesses."""
    checks = ",".join((*_CHECKS, *more_checks))
    sanitizers = f"-fsanitize={accesses},{checks}"
    flags = ["-O1", "-DKS_SIM", "-fno-stack-protector", "-fno-asynchronous-unwind-tables"]
    flags += [f"-Wl,--wrap={name}" for name in _WRAPPED]
    if toolchain.is_clang:
        # Past the driver, which would link the runtimes.
        flags += ["-Xclang", sanitizers, "-Xclang", f"-fsanitize-recover={accesses}"]
        flags += [part for setting in _SETTINGS for part in ("-mllvm", f"-{setting}")]
        flags += [f"-Wl,--wrap=__asan_{access}16_noabort" for access in ("load", "store")]
    else:
        flags += [sanitizers, f"-fno-sanitize-recover={checks}"]
        flags += [f"--param={setting}" for setting in _SETTINGS]
    return flags


def sim_compiler(toolchain: Toolchain) -> HostCompiler:
    """The wave width is the scheduler's affair, so equal sources share a binary across widths."""
    before, after = expand("sim/dialect.h"), expand("sim/entry.h")
    return HostCompiler(toolchain, checking_flags(toolchain), before=before, after=after)
