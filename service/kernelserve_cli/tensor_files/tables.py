"""Tables of numbers, as spreadsheets and scripts save them. What could be misread is refused."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, count
from typing import NamedTuple, NoReturn

from kernelserve_api.dtypes import DType
from kernelserve_api.elements import array_from_elements
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.operands import Array
from kernelserve_cli.tensor_files.entries import FORMATS
from kernelserve_cli.tensor_files.numerals import COMMA, POINT, Notation, is_number

SUFFIXES = (".csv", ".tsv", ".txt")
MAX_HEADING_LINES = 1000

_SEPARATORS = ",\t; "
_DECLARATION = re.compile(r'"?sep=([^"])', re.IGNORECASE)  # Excel's
_BAD_DATUM = re.compile(r"NA|#?N/A|n/a|NULL|null|None|#[A-Z/0]+[!?]|\W*\d[\d\W]*")
"""A mark for a missing value, a formula's error, or digits among signs, such as 5%."""
_PLAIN_INTEGERS = re.compile(r"[+-]?\d+(,(0|[1-9]\d*))+")
_GROUPED_BY_SPACES = re.compile(r"[+-]?[1-9]\d{0,2}( \d{3})+([.,]\d+)?")
_NUMBER_START = re.compile(r"\s*[+-]?\.?\d")
_EMPTY = "the cell is empty: write nan for a missing value"
_PANDAS_CURE = "with pandas, save with header=False, index=False"


class _Line(NamedTuple):
    number: int
    text: str

    def cells(self, separator: str) -> list[str]:
        text = self.text.replace("\t", " ").strip() if separator == " " else self.text
        try:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        except csv.Error:  # a very long cell, which is no number
            cells = [text]
        return [cell.strip() for cell in cells]

    def is_numbers(self, separator: str) -> bool:
        filled = [cell for cell in self.cells(separator) if cell]
        return bool(filled) and all(map(is_number, filled))

    def separator(self, candidates: str) -> str:
        """The one that leaves only numbers, and the most of them."""
        return max(
            candidates, key=lambda c: (self.is_numbers(c), sum(map(is_number, self.cells(c))))
        )

    def refuse(self, problem: str, column: int | None = None) -> NoReturn:
        place = "" if column is None else f", column {column + 1}"
        raise InvalidRequest(f"line {self.number}{place}: {problem}")

    def refuse_text(self, cells: list[str], advice: str = "") -> NoReturn:
        column = next(at for at, cell in enumerate(cells) if cell and not is_number(cell))
        self.refuse(f"{brief(cells[column])} is not a number{advice}", column)


def read(text: str, dtype: DType | None = None) -> Array:
    """A matrix, or a vector if there is one row or one column."""
    lines, candidates = list(_lines(text)), _SEPARATORS
    if lines and (declared := _DECLARATION.match(lines[0].text)):
        lines, candidates = lines[1:], declared[1]
    start = _first_row(lines, candidates)
    heading, lines = lines[start - 1] if start else None, lines[start:]
    separator = lines[0].separator(candidates)
    if separator == "," and candidates == _SEPARATORS:
        _check_commas(lines, heading)
    if separator == " " and candidates == _SEPARATORS:
        _check_spaces(lines, heading)
    rows = [line.cells(separator) for line in lines]
    _check_column_numbers(lines[0], rows)
    columns = _filled_columns(rows)
    if heading:
        _check_heading(heading, heading.cells(separator), len(rows[0]), columns)
        _check_row_numbers(heading, separator, rows, columns)
    notation = _notation(lines, rows, separator)
    values = [_values(line, row, columns, notation) for line, row in zip(lines, rows, strict=True)]
    array = array_from_elements(values, dtype)
    return array.ravel() if 1 in array.shape else array


def _lines(text: str) -> Iterator[_Line]:
    """Without empty rows and comments."""
    for number, whole in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = _Line(number, f" {whole}".partition(" # ")[0][1:])
        if whole == '""':  # as pandas writes NaN in a table of one column
            line.refuse(_EMPTY)
        if line.text.strip(_SEPARATORS + '"\xa0\x1a'):
            yield line


def _first_row(lines: list[_Line], candidates: str) -> int:
    """The first line that is all numbers. What is above it is a title or a header."""
    sample = lines[: MAX_HEADING_LINES + 1]
    for index, line in enumerate(sample):
        if any(map(line.is_numbers, candidates)):
            return index
    for line in sample[1:] or sample:
        cells = line.cells(sample[-1].separator(candidates))
        if any(map(is_number, cells)):
            line.refuse_text(cells)
    raise InvalidRequest(f"it has no row of numbers; expected {FORMATS}")


def _check_commas(lines: list[_Line], heading: _Line | None) -> None:
    """`1,5` is two integers, unless something suggests one column with decimal commas."""
    texts = [line.text.strip() for line in lines]
    example = next((text for text in texts if "," in text), None)
    names = len(heading.cells(",")) if heading else 0
    if not example or names > 1 or not all(map(is_number, texts)):
        return
    if names or not all(map(_PLAIN_INTEGERS.fullmatch, texts)):
        raise InvalidRequest(
            f"{example} could be several numbers, or one with a decimal comma or thousands: "
            'add a first line "sep=," for several, or "sep=;" for one'
        )


def _check_spaces(lines: list[_Line], heading: _Line | None) -> None:
    """`1 500` is two integers, unless something suggests one with grouped thousands."""
    cells = [cell.strip() for line in lines for cell in line.text.strip().split("\t")]
    spaced = [cell for cell in cells if " " in cell]
    if not spaced or not all(map(_GROUPED_BY_SPACES.fullmatch, spaced)):
        return
    has_one_name = heading is not None and len(heading.cells(" ")) == 1
    if len(cells) > len(lines) or has_one_name or any(" 0" in cell for cell in spaced):
        raise InvalidRequest(
            f"{spaced[0]} could be several numbers, or one with thousands: "
            'add a first line "sep= " for several, or save it without grouping'
        )


def _check_column_numbers(first: _Line, rows: list[list[str]]) -> None:
    """pandas heads unnamed columns 0, 1, 2, and never writes a float as an integer."""
    names = [cell for cell in rows[0] if cell]
    if len(rows) < 2 or names != list(map(str, range(len(names)))):
        return
    has_index = not rows[0][0] and rows[1][0]
    if has_index or not any(cell.lstrip("-").isdigit() for cell in chain.from_iterable(rows[1:])):
        first.refuse(
            f"this could be data, or the columns' numbers: write 0 as 0.0, or {_PANDAS_CURE}"
        )


def _filled_columns(rows: list[list[str]]) -> range:
    """A spreadsheet also saves the empty columns beside a table."""
    filled = {column for row in rows for column, cell in enumerate(row) if cell}
    return range(min(filled), max(filled) + 1)


def _check_heading(heading: _Line, cells: list[str], width: int, columns: range) -> None:
    """The line above the first row is dropped, so it must not be a row with a bad cell."""
    # Labels may stand beside the columns, as above a total or in the first of merged cells.
    is_half_data = _is_half_data(cells) or _is_half_data(cells[columns.start : columns.stop])
    starts_as_data = _NUMBER_START.match(heading.text) if width == 1 else is_number(cells[0])
    if starts_as_data or (len(cells) == width and is_half_data):
        advice = ', and the line looks like data: correct it, or start it with "# " if it is not'
        heading.refuse_text(cells, advice)


def _is_half_data(cells: list[str]) -> bool:
    data = sum(is_number(cell) or bool(_BAD_DATUM.fullmatch(cell)) for cell in cells)
    return 2 * data >= sum(map(bool, cells)) > 0


def _check_row_numbers(
    heading: _Line, separator: str, rows: list[list[str]], columns: range
) -> None:
    """pandas and R write them first, under an empty name or, between spaces, under none."""
    names = heading.cells(separator)[columns.start : columns.stop]
    if separator.isspace() and len(names) == len(columns) - 1 and rows[0][0] in ("0", "1"):
        counted = map(str, count(int(rows[0][0])))
        if all(row[0] == number for row, number in zip(rows, counted, strict=False)):
            names = ["", *names]
    if len(names) == len(columns) > 1 and not names[0] and all(names[1:]):
        problem = "this column has no name, so it could be row numbers: delete it, or name it"
        heading.refuse(problem, columns.start)


def _notation(lines: list[_Line], rows: list[list[str]], separator: str) -> Notation:
    """That of the first cell that tells. Else the separator's, unless it makes 1,234 thousands."""
    usual = COMMA if separator == ";" else POINT
    for cell in chain.from_iterable(rows):
        if not cell.isdigit() and (has_point := POINT.accepts(cell)) != COMMA.accepts(cell):
            return POINT if has_point else COMMA
    for line, row in zip(lines, rows, strict=True):
        for column, cell in enumerate(row):
            if usual.grouping in cell and usual.accepts(cell):
                line.refuse(
                    f"{cell} could be thousands or decimals: "
                    "save it without grouping, or with another number of decimals",
                    column,
                )
    return usual


def _values(line: _Line, row: list[str], columns: range, notation: Notation) -> list[int | float]:
    values = []
    for column in columns:
        if column >= len(row):
            line.refuse(f"the row ends after column {len(row)}, and others reach {columns.stop}")
        if notation.accepts(cell := row[column]):
            try:
                values.append(notation.value(cell))
            except OverflowError:
                line.refuse(f"{cell} is out of range for float64", column)
        elif is_number(cell):
            line.refuse(f"{cell} has another decimal mark than the rest of the table", column)
        elif cell:
            line.refuse(f"{brief(cell)} is not a number", column)
        else:
            line.refuse(_EMPTY, column)
    return values
