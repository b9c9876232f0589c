"""`kernelserve cache`: build kernels ahead of time, list them, and clear them."""

import os
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, KernelServeError
from kernelserve_api.printing import escaped
from kernelserve_cli.connection import Token, connect
from kernelserve_service.settings import Settings

if TYPE_CHECKING:
    from kernelserve_kernels.ir.plan import Kernel
    from kernelserve_kernels.jit.disk import DiskCache

CacheDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Default: the same as for `serve`.")
]


def _repeatable(help: str) -> Any:
    return typer.Option(metavar="NAME", help=f"{help} Repeat it for more.", show_default=False)


def register(app: typer.Typer) -> None:
    commands = typer.Typer(help="Build, list and clear compiled kernels.", no_args_is_help=True)
    commands.command("build")(build)
    commands.command("list")(list_entries)
    commands.command("clear")(clear)
    app.add_typer(commands, name="cache")


def build(
    arch: Annotated[list[str], _repeatable("An AMD architecture, such as gfx942.")],
    operation: Annotated[list[str] | None, _repeatable("Build only this operation.")] = None,
    dtype: Annotated[
        list[str] | None, _repeatable("Default: float32, float16 and bfloat16.")
    ] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Compile the common kernels for an AMD GPU. This needs ROCm, but no GPU."""
    from kernelserve_kernels.jit.compilers.hiprtc import bare_architecture
    from kernelserve_kernels.operations import OPERATIONS
    from kernelserve_kernels.profiler.ahead_of_time import DTYPES, common_kernels

    architectures = list(dict.fromkeys(map(bare_architecture, arch)))
    for name in architectures:
        if not re.fullmatch("gfx[0-9a-f]{3,4}", name):
            raise InvalidRequest(f"--arch {name!r} is not an AMD architecture, such as gfx942")
    _check_choices("--operation", operation, OPERATIONS)
    _check_choices("--dtype", dtype, [each.value for each in DType if each.is_float])
    dtypes = [DType(name) for name in dtype] if dtype else DTYPES
    for name in architectures:
        _build(name, common_kernels(name, operation or OPERATIONS, dtypes), _resolve(cache_dir))


def _build(architecture: str, kernels: dict["Kernel", str], directory: Path) -> None:
    from kernelserve_kernels.devices.machine import thread_count
    from kernelserve_kernels.jit.cache import KernelCache
    from kernelserve_kernels.jit.compilers import code_object
    from kernelserve_kernels.jit.compilers.hiprtc import HiprtcCompiler

    cache = KernelCache(directory, HiprtcCompiler(architecture))
    row = "{:>9}  {:>5} {:>5} {:>6} {:>6} {:>7}  {:8}  {:20}  {}".format
    print(row("", "VGPRs", "SGPRs", "LDS", "spills", "scratch", "from", "kernel", "first used by"))
    spilling = 0
    with ThreadPoolExecutor(thread_count()) as compilers:
        built = zip(kernels.items(), compilers.map(cache.binary, kernels), strict=True)
        try:
            for done, ((kernel, purpose), (binary, tier)) in enumerate(built, 1):
                # A server can do without the disk, but here the disk is the whole point.
                if tier == "compiled" and (problem := cache.describe()["disk"]["problem"]):
                    raise KernelServeError(f"cannot write to the cache in {directory}: {problem}")
                code = code_object.read(binary)
                spills = code.vector_spills + code.scalar_spills
                spilling += bool(spills or code.scratch_bytes)
                registers = (code.vector_registers, code.scalar_registers)
                name = kernel.path.removeprefix("gpu/").removesuffix(".hip")
                figures = (*registers, code.lds_bytes, spills, code.scratch_bytes)
                print(row(f"{done}/{len(kernels)}", *figures, tier, name, purpose), flush=True)
        finally:
            compilers.shutdown(cancel_futures=True)
    print(
        f"{len(kernels)} kernels for {architecture} are in {directory}: "
        f"{cache.counts['compiled']} newly compiled, {spilling} with spills or scratch"
    )


def list_entries(
    cache_dir: CacheDir = None,
    parameters: Annotated[bool, typer.Option(help="Show each kernel's parameters.")] = False,
    url: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="List this service's kernels, not the local folder's.",
            rich_help_panel="Service",
        ),
    ] = None,
    token: Token = None,
) -> None:
    """List the compiled kernels, the most recently used first."""
    if url:
        with connect(url, token, None, cache_dir) as client:
            disk = client.cache(kernels=True).get("disk") or {}
        if "kernels" not in disk:
            raise KernelServeError("the service does not list its kernels: it may be too old")
    elif token:
        raise InvalidRequest("--token needs --url: without it, the local folder is listed")
    else:
        disk = _readable_store(cache_dir).describe(kernels=True)
    for line in _table(disk, parameters):
        print(escaped(line))


def _table(disk: dict[str, Any], parameters: bool) -> Iterator[str]:
    row = "{:12}  {:14} {:>8}  {:16}  {}".format
    if kernels := disk["kernels"]:
        yield row("key", "target", "bytes", "last used", "kernel")
    for each in kernels:
        target, when = each["compiler"].split()[0], datetime.fromtimestamp(each["last_used"])
        yield row(each["key"][:12], target, each["bytes"], f"{when:%Y-%m-%d %H:%M}", each["kernel"])
        if parameters:
            yield from (f"    {name} = {value}" for name, value in each["parameters"].items())
    size = f"{disk['bytes'] / 2**20:.1f} MiB with their sources"
    yield f"{len(kernels)} kernels in {disk['directory']}: {size}"
    if (unused := disk["entries"] - len(kernels)) > 0:
        yield f"{unused} more would not be used: damaged, or not private to this user"
    if disk["problem"]:
        yield f"new kernels stay in memory, and are not listed: {disk['problem']}"


def clear(cache_dir: CacheDir = None) -> None:
    """Delete the compiled kernels. Tuning results stay, and running servers are not disturbed."""
    from kernelserve_kernels.jit.custom.builds import FOLDER

    store, callers = _readable_store(cache_dir), _readable_store(_resolve(cache_dir) / FOLDER)
    count = store.usage()[0] + callers.usage()[0]
    try:
        store.clear()
        callers.clear()
    except OSError as error:
        raise KernelServeError(f"cannot clear {store.path}: {error}") from error
    print(f"deleted {count} kernels from {store.path}")


def _readable_store(cache_dir: Path | None) -> "DiskCache":
    """A store takes a folder that it cannot read for an empty one, which would mislead here."""
    from kernelserve_kernels.jit.disk import DiskCache

    store = DiskCache(_resolve(cache_dir))
    try:
        os.scandir(store.path).close()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise KernelServeError(f"cannot read {store.path}: {error.strerror}") from error
    return store


def _resolve(cache_dir: Path | None) -> Path:
    return cache_dir or Settings.load().cache_dir


def _check_choices(flag: str, chosen: list[str] | None, choices: Collection[str]) -> None:
    for name in chosen or ():
        if name not in choices:
            raise InvalidRequest(f"{flag} {name!r} is not one of {', '.join(choices)}")
