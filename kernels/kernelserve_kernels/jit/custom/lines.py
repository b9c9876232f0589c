"""Finds the line of source that an instruction came from, by a library's debug information."""

from io import BytesIO
from itertools import pairwise
from typing import Any

from elftools.elf.elffile import ELFFile


def line_of(binary: bytes, address: int, file_name: str) -> int | None:
    """Code that was inlined from another file has the line of its call."""
    try:
        dwarf = ELFFile(BytesIO(binary)).get_dwarf_info()
        lines = (_line_in(unit, address, file_name.encode()) for unit in dwarf.iter_CUs())
        return next(filter(None, lines), None)
    except Exception:  # The fault must be reported, whatever the source did to these sections.
        return None


def _line_in(unit: Any, address: int, file_name: bytes) -> int | None:
    program = unit.dwarfinfo.line_program_for_CU(unit)
    files = {at for at, file in enumerate(program["file_entry"], 1) if file.name == file_name}
    if not files:
        return None
    rows = (entry.state for entry in program.get_entries() if entry.state)
    for row, after in pairwise(rows):
        if row.file in files and not row.end_sequence and row.address <= address < after.address:
            return int(row.line)
    line = None
    for entry in unit.iter_DIEs():  # Outer calls come before inner ones.
        fields = {name: attribute.value for name, attribute in entry.attributes.items()}
        if fields.get("DW_AT_call_file") in files and _covers(unit, fields, address):
            line = fields["DW_AT_call_line"]
    return line


def _covers(unit: Any, fields: dict[str, int], address: int) -> bool:
    if "DW_AT_low_pc" in fields and "DW_AT_high_pc" in fields:
        return 0 <= address - fields["DW_AT_low_pc"] < fields["DW_AT_high_pc"]
    offset = address - unit.get_top_DIE().attributes["DW_AT_low_pc"].value
    spans = unit.dwarfinfo.range_lists().get_range_list_at_offset(fields["DW_AT_ranges"], unit)
    return any(span.begin_offset <= offset < span.end_offset for span in spans)
