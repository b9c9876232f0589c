"""What a binary of any target says about its kernels: names, resources and assembly."""

import ctypes
import io
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeAlias

from elftools.elf.elffile import ELFFile

from kernelserve_kernels.jit.compilers import code_object, disassembly

Figures: TypeAlias = dict[str, Any]
Listing: TypeAlias = Callable[[], str]

# NVIDIA's binaries do not count spills, but the log of `--ptxas-options=-v` does.
_PTXAS_LINE = re.compile(r"^(ptxas info|ptxas +\.| +\d+ bytes stack frame).*\n?", re.MULTILINE)
_SHARED_MEMORY = (".nv.shared", ".tbss")
_PTXAS_FIGURES = {
    "registers": r"Used (\d+) registers",
    "shared_bytes": r"(\d+) bytes smem",
    "scratch_bytes": r"(\d+) bytes stack frame",
    "spills": r"(\d+) bytes spill stores",
}


def without_statistics(log: str) -> str:
    return _PTXAS_LINE.sub("", log).strip()


def kernels(code: bytes, log: str, listing: Listing | None) -> dict[str, Figures]:
    """By symbol. With a `listing`, which is the compiler's own, each has its assembly."""
    elf = ELFFile(io.BytesIO(code))
    read = {"EM_AMDGPU": _amd, "EM_CUDA": _nvidia}.get(elf["e_machine"], _host)
    found = read(code, log, listing and cache(listing))
    return {symbol: {"name": _demangled(symbol), **figures} for symbol, figures in found}


def variable_bytes(code: bytes) -> int:
    blank = ELFFile(io.BytesIO(code)).iter_sections("SHT_NOBITS")
    return sum(part["sh_size"] for part in blank if not part.name.startswith(_SHARED_MEMORY))


def _amd(code: bytes, log: str, listing: Listing | None) -> Iterator[tuple[str, Figures]]:
    for symbol, kernel in code_object.read_all(code).items():
        figures: Figures = {
            "registers": kernel.vector_registers,
            "shared_bytes": kernel.lds_bytes,
            "scratch_bytes": kernel.scratch_bytes,
            "spills": kernel.vector_spills + kernel.scalar_spills,
        }
        if listing:
            lines = disassembly.disassemble(code, kernel.architecture, symbol)
            figures["assembly"] = "".join(f"{at:6x}  {name} {rest}\n" for at, name, rest in lines)
        yield symbol, figures


def _nvidia(code: bytes, log: str, listing: Listing | None) -> Iterator[tuple[str, Figures]]:
    for part in log.split("Compiling entry function '")[1:]:
        symbol = part.partition("'")[0]
        figures: Figures = {
            name: int(found[1]) if (found := re.search(pattern, part)) else 0
            for name, pattern in _PTXAS_FIGURES.items()
        }
        figures["spills"] //= 4
        if listing:
            figures["assembly"] = _between(listing(), f".entry {symbol}(", "\n}\n") + "\n}\n"
        yield symbol, figures


def _host(code: bytes, log: str, listing: Listing | None) -> Iterator[tuple[str, Figures]]:
    for symbol in ELFFile(io.BytesIO(code)).get_section_by_name(".dynsym").iter_symbols():
        name = symbol.name
        if symbol["st_info"]["type"] == "STT_FUNC" and symbol["st_shndx"] != "SHN_UNDEF":
            text = listing and _between(listing(), f"\n{name}:", "\t.size\t").lstrip()
            yield name, {"assembly": text}


def _between(text: str, start: str, end: str) -> str:
    _, found, rest = text.partition(start)
    return found + rest.partition(end)[0]


@cache
def demangler() -> Any:
    """Call this while files can still be read."""
    parameters = (ctypes.c_char_p, *[ctypes.c_void_p] * 3)
    library = ctypes.CDLL("libstdc++.so.6")
    return ctypes.CFUNCTYPE(ctypes.c_char_p, *parameters)(("__cxa_demangle", library))


def _demangled(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return symbol
    # Before GCC 13 it knows neither _Float16 nor __bf16, so types that no kernel has stand in.
    known = symbol.replace("DF16_", "Dd").replace("DF16b", "Df").encode()
    text: str = (demangler()(known, None, None, None) or symbol.encode()).decode()
    return text.replace("decimal64", "_Float16").replace("decimal32", "__bf16")
