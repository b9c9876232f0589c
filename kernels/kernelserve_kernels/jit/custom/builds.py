"""Callers' sources, compiled by `child.py`, in a cache of their own."""

import hashlib
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias, cast

from kernelserve_api.errors import DeviceError, InvalidRequest
from kernelserve_api.replies import CompiledKernel
from kernelserve_kernels import confinement
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.jit.cache import KernelCache, Tier
from kernelserve_kernels.jit.compilers import Recipe
from kernelserve_kernels.jit.compilers.process import CompilerCommand
from kernelserve_kernels.jit.custom import child, dialect
from kernelserve_kernels.jit.source import expand

FOLDER = "custom"
"""Within the cache's folder."""

_KEPT_IN_MEMORY = 64
_REPORT_VERSION = 2
_AFTER_THE_SOURCE = {dialect.LAUNCHES_NAME, "__nv_name_map"}


class BuildLimits(NamedTuple):
    seconds: float
    memory_bytes: int
    binary_bytes: int
    log_bytes: int
    cache_bytes: int


class Parameter(NamedTuple):
    type: str
    nbytes: int


class Entry(NamedTuple):
    """A kernel that was asked for by name."""

    symbol: str | int
    """On the simulator, its position among the names."""
    parameters: list[Parameter]


@dataclass(frozen=True)
class Build:
    code: bytes
    log: str
    kernels: dict[str, CompiledKernel]
    """By symbol."""
    entries: list[Entry]
    """In the order of the names."""
    variable_bytes: int
    """Of its `__device__` variables that start as zeros, and so take no room in the code."""

    @classmethod
    def read(cls, product: bytes) -> Self:
        end = len(product) - child.LENGTH_BYTES
        start = end - int.from_bytes(product[end:])
        report = json.loads(product[start:end])
        kernels, probes = {}, {}
        for symbol, figures in report["kernels"].items():
            if found := re.match(r"ks_probe_(\d+)\(", name := figures["name"]):
                probes[int(found[1])] = _parameters(name)
            elif not name.startswith(("ks_entry_", "ks_sim_")):
                kernels[symbol] = CompiledKernel(**figures | {"name": _bare(name)})
        symbols = report["symbols"] or range(len(probes))
        entries = [Entry(symbol, probes.get(at, [])) for at, symbol in enumerate(symbols)]
        return cls(product[:start], report["log"], kernels, entries, report["variable_bytes"])


Ticket: TypeAlias = Future[tuple[Build, Tier]]


def adapted(recipe: Recipe, source: str) -> dialect.Adapted:
    return dialect.Adapted.of(source, simulated=recipe.api == "host")


def _parameters(probe: str) -> list[Parameter]:
    """From `ks_parameter<float*, 8>, …`. A source can choose a name, so the time must be linear."""
    parts = (part.rstrip(" ,>*)").rpartition(", ") for part in probe.split("ks_parameter<")[1:])
    return [Parameter(kind, int(size[:10])) for kind, _, size in parts if size.isdecimal()]


def _bare(signature: str) -> str:
    """f<float> for `void f<float>(float*)`."""
    name = signature.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.sub(r"\((?:[^()]|\([^()]*\))*\)$", "", name)


class _Child:
    """A compiler for every target, since each source starts with its own job."""

    fingerprint = f"custom {_REPORT_VERSION}"

    def __init__(self, limits: BuildLimits) -> None:
        variables = confinement.environment() | {"LC_ALL": "C"}  # or GCC would use curly quotes
        command = (sys.executable, "-P", "-X", "utf8", "-m", child.__name__)
        self.recipe = Recipe("child", command, (), self.fingerprint)
        self._command = CompilerCommand(
            "the compiler", command, variables, False, limits.seconds, limits.log_bytes
        )

    def compile(self, source: str, is_wanted: Callable[[], bool] = lambda: True) -> bytes:
        try:
            return self._command.build(source, (), is_wanted)
        except DeviceError as error:
            log = error.message
        places = set(re.findall(r"^([^\s:(]+)[:(]\d.*\berror\b", log, re.MULTILINE))
        if dialect.END_NAME in places and dialect.SOURCE_NAME not in places:
            log = f"{dialect.SOURCE_NAME} ends too soon: a closing brace or a semicolon is missing"
        elif places and places <= _AFTER_THE_SOURCE:
            cause = "a kernel's name is misspelt or overloaded, or lacks its template's arguments"
            message = f"{cause}:\n{_explained(log)}"
            raise InvalidRequest(message, code="kernel_launch_error", field="launches")
        raise InvalidRequest(_explained(log), code="kernel_compile_error", field="source")


@cache
def _digest(*folders: str) -> str:
    """Of the headers that a source may include. Another release's are of other sizes or times."""
    files = sorted(file for folder in folders for file in Path(folder).rglob("*"))
    stamps = [(file.name, (status := file.stat()).st_size, status.st_mtime) for file in files]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()


def _explained(failure: str) -> str:
    if failure.startswith("the compiler did not finish"):
        return f"{failure} (--max-compile-s)"
    if re.search("out of memory|memory exhausted|MemoryError|bad_alloc", failure, re.IGNORECASE):
        return f"the compiler ran out of memory (--max-compile-bytes): {failure}"
    if failure.startswith("the compiler crashed") or "Program failed with status" in failure:
        causes = "It may not know the architecture, or may need more than --max-compile-bytes."
        return f"{failure}\n{causes}"
    return failure.removeprefix("the compiler failed:\n")


class Builds:
    """Safe to share between threads. A ticket is as those of `KernelCache`."""

    def __init__(self, cache_dir: Path | None, limits: BuildLimits, compilers: int) -> None:
        self._limits = limits
        self.cache = KernelCache(
            cache_dir and cache_dir / FOLDER,
            _Child(limits),
            Build.read,
            compilers=compilers,
            max_programs=_KEPT_IN_MEMORY,
            max_disk_bytes=limits.cache_bytes,
        )

    def request(
        self,
        recipe: Recipe,
        source: dialect.Adapted,
        defines: Mapping[str, object],
        kernels: Sequence[str],
        *,
        assembly: bool = False,
    ) -> Ticket:
        """A caller's source, with an entry for each of `kernels`."""
        values = {name: str(value) for name, value in defines.items()}
        unit = dialect.unit(source, values, kernels)
        probes = "".join(f"KS_PROBE({at}, {name})\n" for at, name in enumerate(kernels))
        text = unit + expand("custom/probe.h") + probes
        folders = list(map(str, dialect.include_folders()))
        flags = (*recipe.flags, *(f"-I{folder}" for folder in folders))
        recipe = recipe._replace(flags=flags, fingerprint=recipe.fingerprint + _digest(*folders))
        return self._request(recipe, text, [*recipe.files, *folders], kernels, assembly)

    def request_built_in(self, recipe: Recipe, text: str, *, assembly: bool) -> Ticket:
        return self._request(recipe, text, None, (), assembly)

    def _request(
        self,
        recipe: Recipe,
        text: str,
        readable: list[str] | None,
        kernels: Sequence[str],
        assembly: bool,
    ) -> Ticket:
        statistics = ["--ptxas-options=-v"] if recipe.api == "nvrtc" else []
        job = child.Job(
            api=recipe.api,
            command=list(recipe.command),
            flags=[*recipe.flags, *statistics],
            fingerprint=recipe.fingerprint,
            readable=readable,
            kernels=list(kernels),
            wants_assembly=assembly,
            memory_bytes=self._limits.memory_bytes,
            binary_bytes=self._limits.binary_bytes,
            log_bytes=self._limits.log_bytes,
        )
        whole = f"{child.JOB_PREFIX}{json.dumps(job._asdict())}\n{text}"
        return cast(Ticket, self.cache.request(Kernel("a caller's source", (), text=whole)))
