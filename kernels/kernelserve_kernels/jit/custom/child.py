"""One confined compile, as a script: `child.py SOURCE -o OUTPUT`. The source's first line is a job.

`#include`, `#embed` and `.incbin` would read any file, so the process first gives its files up. It
also reads the binary, so that the service never parses one. The output is the binary, a report in
JSON, and the report's length.
"""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelserve_kernels import confinement
from kernelserve_kernels.confinement.calls import Filter
from kernelserve_kernels.confinement.files import keep_only
from kernelserve_kernels.jit.compilers import disassembly
from kernelserve_kernels.jit.compilers.rtc_child import Rtc
from kernelserve_kernels.jit.custom import binaries

JOB_PREFIX = "// "
LENGTH_BYTES = 8

_MOST_FILE_BYTES = 256 << 20


class Job(NamedTuple):
    api: str
    """hiprtc, nvrtc or host."""
    command: list[str]
    """The library, or the program."""
    flags: list[str]
    fingerprint: str
    """What else shapes the result, for the cache."""
    readable: list[str] | None
    """Besides the compiler's libraries. None leaves the compile of a built-in kernel free."""
    kernels: list[str]
    wants_assembly: bool
    memory_bytes: int
    binary_bytes: int
    log_bytes: int


class _Compiled(NamedTuple):
    code: bytes
    log: str
    symbols: list[str]
    listing: Callable[[], str]


def confine(job: Job, scratch: str, libraries: set[str]) -> None:
    confinement.limit(resource.RLIMIT_CORE, 0)
    confinement.limit(resource.RLIMIT_FSIZE, _MOST_FILE_BYTES)
    confinement.limit(resource.RLIMIT_AS, confinement.address_space() + job.memory_bytes)
    binaries.demangler()
    if job.readable is not None:
        Filter().refuse(["socket", "io_uring_setup"])
        keep_only([*job.readable, *libraries], [scratch, os.devnull])


def _compile_in_process(job: Job, source: Path) -> _Compiled:
    before = confinement.loaded_libraries()
    compiler = Rtc(job.api, *job.command)
    compiler.create(source.read_bytes())
    # It loads the rest of itself later, from beside these.
    libraries = set(map(os.path.dirname, confinement.loaded_libraries() - before))
    if job.wants_assembly and job.api == "hiprtc":
        with suppress(OSError):  # If the binary turns out to need it, that will say so.
            disassembly.library()
    confine(job, str(source.parent), libraries)
    code, log = compiler.compile(job.flags, job.kernels)
    symbols = list(map(compiler.symbol, job.kernels)) if code else []
    return _Compiled(code, log, symbols, lambda: compiler.text("PTX"))


def _compile_on_host(job: Job, source: Path) -> _Compiled:
    def run(*options: str) -> bytes:
        command = (*job.command, source.name, "-o", "product", *job.flags, *options)
        failed = subprocess.call(command, stderr=log, env=os.environ | caches)
        return b"" if failed else Path("product").read_bytes()

    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(source.parent))
    confine(job, str(source.parent), set())
    log = open("log", "wb")  # noqa: SIM115
    code, text = run(), Path("log").read_text(errors="replace")
    return _Compiled(code, text, [], lambda: run("-S").decode(errors="replace"))


def main(source: Path, output: Path) -> None:
    with source.open("rb") as lines:
        job = Job(**json.loads(lines.readline().removeprefix(JOB_PREFIX.encode())))
    os.chdir(source.parent)
    compiled = (_compile_on_host if job.api == "host" else _compile_in_process)(job, source)
    log = binaries.without_statistics(compiled.log)
    if not compiled.code:
        sys.exit(log)
    listing = compiled.listing if job.wants_assembly else None
    kernels = binaries.kernels(compiled.code, compiled.log, listing)
    if job.api == "host":  # which does not export a kernel that is static, or has a hidden type
        exported = " ".join(kernel["name"] for kernel in kernels.values())
        hidden = (name for name in job.kernels if name.partition("<")[0] not in exported)
        kernels |= {name: {"name": name} for name in hidden}
    report = {
        "log": log.encode()[: job.log_bytes].decode(errors="ignore"),
        "kernels": kernels,
        "symbols": compiled.symbols,
        "variable_bytes": binaries.variable_bytes(compiled.code),
    }
    trailer = json.dumps(report).encode()
    if (size := len(compiled.code) + len(trailer)) > job.binary_bytes:
        sys.exit(
            f"the binary and its report have {size:,} bytes; "
            f"the limit is {job.binary_bytes:,} (--max-binary-bytes)"
        )
    output.write_bytes(compiled.code + trailer + len(trailer).to_bytes(LENGTH_BYTES))


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), Path(sys.argv[3]))
    except (MemoryError, OSError, ValueError) as error:
        sys.exit(f"the confined compiler met a {type(error).__name__}: {error}")
