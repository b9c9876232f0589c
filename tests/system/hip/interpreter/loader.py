"""Loads a code object as AMD's runtime does: by its segments, its descriptor and its metadata."""

import io

import msgpack
import numpy as np
from elftools.elf.elffile import ELFFile

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.jit.compilers.disassembly import instructions
from tests.system.hip.interpreter.machine import Program, Region, Resources

# The descriptor's fields, as LLVM's "User Guide for AMDGPU Backend" has them: first bit and width.
_RSRC3, _RSRC1, _RSRC2 = 352, 384, 416
_LDS_BYTES, _SCRATCH_BYTES, _TO_ENTRY = (0, 32), (32, 32), (128, 64)
_VECTOR_REGISTERS, _FIRST_ACCUMULATOR = (_RSRC1, 6), (_RSRC3, 6)
# How `launch.cpp` starts every wave: a field, its value, and what any other value would ask for.
_ASSUMED = (
    ((_RSRC1 + 12, 4), 0, "rounding other than to nearest"),
    ((_RSRC1 + 16, 4), 0b1111, "no subnormals"),
    ((_RSRC1 + 23, 1), 1, "floats outside IEEE mode"),
    ((_RSRC2 + 1, 5), 2, "other than two user registers"),
    ((_RSRC2 + 7, 4), 1, "system registers other than blockIdx.x"),
    ((448, 32), 1 << 3, "user registers other than the arguments' address"),
)
_WRITABLE = 2


class Module:
    def __init__(self, machine, name, binary, architecture, entry="kernel"):
        elf = ELFFile(io.BytesIO(binary))
        (note,) = elf.get_section_by_name(".note").iter_notes()
        kernels = msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]
        (self._metadata,) = (kernel for kernel in kernels if kernel[".name"] == entry)
        self.parameters = [
            (each[".offset"], each[".size"])
            for each in self._metadata[".args"]
            if not each[".value_kind"].startswith("hidden")
        ]
        self._name, self._image = name, _image_of(elf)
        (symbol,) = elf.get_section_by_name(".dynsym").get_symbol_by_name(self._metadata[".symbol"])
        entry, resources = self._read_descriptor(symbol["st_value"])

        base, text = self._image.ctypes.data, elf.get_section_by_name(".text")
        symbols = elf.get_section_by_name(".dynsym")
        others = [
            range(other["st_value"], other["st_value"] + other["st_size"])
            for kernel in kernels
            if kernel is not self._metadata
            for other in symbols.get_symbol_by_name(kernel[".name"])
        ]
        self._variables = [
            Region(base + each["p_vaddr"], each["p_memsz"], True)
            for each in elf.iter_segments("PT_LOAD")
            if each["p_flags"] & _WRITABLE
        ]
        listing = {
            base + text["sh_addr"] + offset: f"{mnemonic} {operands}".strip()
            for offset, mnemonic, operands in instructions(text.data(), architecture)
            if not any(text["sh_addr"] + offset in other for other in others)
        }
        self._program = Program(machine, name, listing, base + entry, resources, architecture)

    def run(self, blocks, threads, arguments, buffers):
        segment = self._argument_segment(blocks, threads, arguments)
        regions = [Region(buffer.start, len(buffer), True) for buffer in buffers] + self._variables
        regions += [Region(each.ctypes.data, each.nbytes, False) for each in (segment, self._image)]
        self._program.run(blocks, threads, segment.ctypes.data, regions)

    def _read_descriptor(self, at):
        def field(start, width):
            return int.from_bytes(self._image[at : at + 64], "little") >> start & (1 << width) - 1

        for where, value, otherwise in _ASSUMED:
            if field(*where) != value:
                raise DeviceError(f"{self._name}: its descriptor asks for {otherwise}")
        return (at + field(*_TO_ENTRY)) % (1 << 64), Resources(
            vector_registers=8 * (field(*_VECTOR_REGISTERS) + 1),
            first_accumulator=4 * (field(*_FIRST_ACCUMULATOR) + 1),
            lds_bytes=field(*_LDS_BYTES),
            scratch_bytes=field(*_SCRATCH_BYTES),
        )

    def _argument_segment(self, blocks, threads, arguments):
        values = {"hidden_grid_dims": 1}
        for axis, count, size in (("x", blocks, threads), ("y", 1, 1), ("z", 1, 1)):
            values |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
            values |= {f"hidden_remainder_{axis}": 0, f"hidden_global_offset_{axis}": 0}
        # The segment is aligned to 16 bytes, so the compiler may load whole pieces of that size.
        segment = np.full(-(-self._metadata[".kernarg_segment_size"] // 16) * 16, 0xFF, np.uint8)
        segment.data[: len(arguments)] = arguments
        for argument in self._metadata[".args"][len(self.parameters) :]:
            kind, offset, size = argument[".value_kind"], argument[".offset"], argument[".size"]
            if kind not in values:
                raise DeviceError(f"{self._name}: an unknown kind of argument, {kind}")
            segment.data[offset : offset + size] = values.pop(kind).to_bytes(size, "little")
        return segment


def _image_of(elf):
    """Code finds its constants and the functions that it calls by their distance from itself."""
    segments = list(elf.iter_segments("PT_LOAD"))
    image = np.zeros(max(each["p_vaddr"] + each["p_memsz"] for each in segments), np.uint8)
    for segment in segments:
        image.data[segment["p_vaddr"] :][: segment["p_filesz"]] = segment.data()
    return image
