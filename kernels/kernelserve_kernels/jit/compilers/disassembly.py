"""The instructions of an AMD code object's kernel, by ROCm's own disassembler in comgr."""

import ctypes
import io
from ctypes import CFUNCTYPE, byref, c_char_p, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

from kernelserve_kernels.confinement import loaded_libraries

_Read = CFUNCTYPE(c_uint64, c_uint64, c_void_p, c_uint64, c_void_p)
_OnInstruction = CFUNCTYPE(None, c_char_p, c_void_p)
_OnAddress = CFUNCTYPE(None, c_uint64, c_void_p)


class Instruction(NamedTuple):
    address: int
    name: str
    operands: str


def disassemble(binary: bytes, architecture: str, name: str = "kernel") -> list[Instruction]:
    elf = ELFFile(io.BytesIO(binary))
    (symbol,) = elf.get_section_by_name(".dynsym").get_symbol_by_name(name)
    text = elf.get_section_by_name(".text")
    code = text.data()[symbol["st_value"] - text["sh_addr"] :][: symbol["st_size"]]
    return instructions(code, architecture)


@cache
def library() -> ctypes.CDLL:
    """hiprtc may have loaded it already, from a folder that is not searched."""
    name = "libamd_comgr.so"
    return ctypes.CDLL(next((path for path in loaded_libraries() if name in path), name))


def instructions(code: bytes, architecture: str) -> list[Instruction]:
    comgr = library()
    listing: list[Instruction] = []
    info, size, at = c_uint64(), c_uint64(), 0

    def read(start: int, to: int, most: int, _: int) -> int:
        part = code[start : start + most]
        ctypes.memmove(to, part, len(part))
        return len(part)

    def add(line: bytes, _: int) -> None:
        name, _space, operands = line.decode().strip().partition(" ")
        listing.append(Instruction(at, name, operands))

    isa = f"amdgcn-amd-amdhsa--{architecture}".encode()
    callbacks = _Read(read), _OnInstruction(add), _OnAddress(lambda *_: None)
    if comgr.amd_comgr_create_disassembly_info(isa, *callbacks, byref(info)):
        raise ValueError(f"this ROCm cannot disassemble {architecture}")
    while at < len(code):
        if comgr.amd_comgr_disassemble_instruction(info, c_uint64(at), None, byref(size)):
            raise ValueError(f"byte {at} of the kernel starts no {architecture} instruction")
        at += size.value
    comgr.amd_comgr_destroy_disassembly_info(info)
    return listing
