"""What an AMD code object says about its kernels."""

import io
from dataclasses import dataclass

import msgpack
from elftools.elf.elffile import ELFFile

_METADATA_NOTE = ("AMDGPU", 32)


@dataclass(frozen=True, slots=True)
class CodeObject:
    architecture: str
    wave_size: int
    max_threads: int
    argument_bytes: int
    vector_registers: int
    scalar_registers: int
    lds_bytes: int
    scratch_bytes: int
    vector_spills: int
    """Registers that were moved to scratch memory, or to accumulation registers."""
    scalar_spills: int
    """These go to the lanes of a vector register."""


def read(binary: bytes) -> CodeObject:
    """Of a binary that has one kernel."""
    (only,) = read_all(binary).values()
    return only


def read_all(binary: bytes) -> dict[str, CodeObject]:
    """By the kernels' symbols."""
    notes = ELFFile(io.BytesIO(binary)).get_section_by_name(".note").iter_notes()
    note = next(note for note in notes if (note["n_name"], note["n_type"]) == _METADATA_NOTE)
    metadata = msgpack.unpackb(note["n_descdata"])
    return {
        kernel[".name"]: CodeObject(
            architecture=metadata["amdhsa.target"].rpartition("--")[2],
            wave_size=kernel[".wavefront_size"],
            max_threads=kernel[".max_flat_workgroup_size"],
            argument_bytes=kernel[".args"][0][".size"] if kernel.get(".args") else 0,
            vector_registers=kernel[".vgpr_count"],
            scalar_registers=kernel[".sgpr_count"],
            lds_bytes=kernel[".group_segment_fixed_size"],
            scratch_bytes=kernel[".private_segment_fixed_size"],
            vector_spills=kernel[".vgpr_spill_count"],
            scalar_spills=kernel[".sgpr_spill_count"],
        )
        for kernel in metadata["amdhsa.kernels"]
    }
