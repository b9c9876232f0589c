"""A table gives the same numbers however it was saved, or says what is ambiguous."""

import random
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from kernelserve import InvalidRequest
from kernelserve_cli.tensor_files import tables
from kernelserve_cli.tensor_files.reading import TensorFile

X = [[1.5, -20, 3e-05], [4000.25, 0, 6]]
DIALECTS = {
    "commas": lambda cells: ",".join(cells),
    "commas and spaces": lambda cells: ", ".join(cells),
    "quoted": lambda cells: ",".join(f'"{cell}"' for cell in cells),
    "quoted decimal commas": lambda cells: ",".join(f'"{c}"'.replace(".", ",") for c in cells),
    "tabs": lambda cells: "\t".join(cells),
    "tabs, decimal commas": lambda cells: "\t".join(cells).replace(".", ","),
    "spaces": lambda cells: " ".join(cells),
    "aligned": lambda cells: "".join(f"{cell:>26}" for cell in cells),
    "semicolons": lambda cells: ";".join(cells),
    "semicolons, decimal commas": lambda cells: ";".join(cells).replace(".", ","),
    "empty columns around": lambda cells: ",".join(["", *cells, "", ""]),
}


def read(contents, name="x.csv", dtype=None):
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return TensorFile.open(name, dtype).only().source


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_one_table_in_every_way_that_people_save_it(dialect):
    join = DIALECTS[dialect]
    first, second = (join(list(map(str, row))) for row in X)
    header, empty = join(["[µV]", "x1", "größe"]), join(["", "", ""])
    tops = [[], [header], ["Run 3, of 2024-05-01"], ["Messung 7", empty, header], ["", "# a 1"]]
    encodings = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
    for top, gap, newline, encoding, ending in product(
        tops, [[], ["", empty]], ["\n", "\r\n", "\r"], encodings, [[], [""], [empty, ""]]
    ):
        text = newline.join([*top, first, *gap, second, *ending])
        assert read(text.encode(encoding)).tolist() == X, (text, encoding)


@pytest.mark.parametrize("name", ["x.csv", "x.tsv", "x.txt", "x.dat", "-"])
def test_a_command_takes_a_table(cli, name):
    Path(name).write_text(text := "a;b\n1,5;2\n3;4,25\n")
    assert cli(f"reduce {name} --op add --axes 0", stdin=text) == "y: float64 [2]\n[4.5 , 6.25]\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1\n2.5\n", [1, 2.5]),
        ("1,2.5\n", [1, 2.5]),
        ("0\n0.5\n1\n", [0, 0.5, 1]),
        ("100,200,300\n", [100, 200, 300]),
        ("1 2 # first\n3 4\n", [[1, 2], [3, 4]]),
        ("2024 results\n1,2.5\n", [1, 2.5]),
        ("Results\n1 2.5\n4 3.5\n", [[1, 2.5], [4, 3.5]]),
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("Title,,\n,1,2.5\n", [1, 2.5]),
        ("hour,minute\n1,05\n", [1, 5]),
        ("sep=;\n1,5\n2\n", [1.5, 2]),
        ("sep=,\nA title\n1,5\n", [1, 5]),
        ("1 500\n2 750\n", [[1, 500], [2, 750]]),
        ("1 2\t3\n4 500\t6\n", [[1, 2, 3], [4, 500, 6]]),
        ("sep= \nSales\n1 000\t2\n", [1, 0, 2]),
        ("sep=|\n1|2\n", [1, 2]),
        ('"1,234.5","1,000"\n', [1234.5, 1000]),
        ("1.234,5;1.000\n", [1234.5, 1000]),
        ("1,234;2,500\n", [1.234, 2.5]),
        ("1.234\t2.500\n", [1.234, 2.5]),
        ("1\xa0234,5;\N{MINUS SIGN}2\n", [1234.5, -2]),
        ("1'234.5;+.5;5.;1E+03\n", [1234.5, 0.5, 5, 1000]),
        ("nan,-inf,Infinity,NaN\n", [np.nan, -np.inf, np.inf, np.nan]),
        ("0,1,2\n3,4,5\n", [[0, 1, 2], [3, 4, 5]]),
        ('"two\nlines",b\n1.5,2\n', [1.5, 2]),
    ],
)
def test_what_is_clear_is_read(text, expected):
    np.testing.assert_array_equal(read(text), np.array(expected, float), strict=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,5\n2\n", "1,5 could be several numbers, or one with a decimal comma"),
        ("Wert\n1,5\n2,5\n", "decimal comma"),
        ("1,05\n2,50\n", "decimal comma"),
        ("1,5\n2,5E-05\n", "decimal comma"),
        ("Wert\n1.234,5\n2.345,5\n", "decimal comma"),
        ("a\tb\n1 234,5\t2\n3 456\t4\n", "1 234,5 could be several numbers, or one with thousands"),
        ("Sales\n1 234\n5 678\n", "thousands"),
        ("1 500\n2 000\n", "thousands"),
        ("Sales\n1,234.50\n", "thousands"),
        ('"V1" "V2"\n"1" 1.5 2.5\n"2" 3.5 4.5\n', "could be row numbers"),
        ("     a    b\n0  1.5  2.5\n1  3.5  4.5", "could be row numbers"),
        ('"","x"\n"1",1.5\n"2",2.5\n', "could be row numbers"),
        ("0\n1.5\n2.5\n", "the columns' numbers"),
        ("0,1\n1e-05,6.5\n", "the columns' numbers"),
        (",0,1\n0,5,6\n", "header=False, index=False"),
        ("a,b,c\n1,-,-\n4,5,6\n", "line 2, column 2: '-' is not a number"),
        ("1,2,note\n3,4\n", "line 1, column 3: 'note' is not a number"),
        ("1.5 kg\n2.5\n", "line 1, column 1: '1.5 kg' is not a number"),
        ("x =\n\n 1.0e+03 *\n\n 1.0000\n 3.0000\n", "line 3"),
        ('a\n1.0\n""\n3.0\n', "line 3: the cell is empty"),
        ("1,234\t2\n", "line 1, column 1: 1,234 could be thousands or decimals"),
        ("2;1.234\n", "line 1, column 2: 1.234 could be thousands or decimals"),
        ("1.5;2\n3;4,5\n", "line 2, column 2: 4,5 has another decimal mark"),
        ("0,1,2\n0.5,1.5,2.0\n", "line 1: this could be data, or the columns' numbers"),
        (",0,1\n0,0.5,1.5\n", "the columns' numbers"),
        (",a,b\n0,0.5,1.5\n", "line 1, column 1: this column has no name"),
        ("a,b,c\n1,NA,3\n4,5,6\n", "line 2, column 2: 'NA' is not a number"),
        ("#DIV/0!\n1\n", "line 1, column 1: '#DIV/0!' is not a number"),
        ("1,2x\n3,4.5\n", "line 1, column 2: '2x' is not a number"),
        ("1,2,3\n4,,6\n", "line 2, column 2: the cell is empty"),
        ("1\t\t3\n4\t5\t6\n", "line 1, column 2: the cell is empty"),
        ("1,2,3\n\n4,5\n", "line 3: the row ends after column 2, and others reach 3"),
        ("1,2,3\nTotal,2,3\n", "line 2, column 1: 'Total' is not a number"),
        ("name,size\nbolt,2\nnut,3\n", "line 2, column 1: 'bolt' is not a number"),
        ("name,unit,size\nbolt,mm,2\nnut,mm,3\n,,5\n", "line 3, column 1: 'nut' is not a number"),
        ("lab;run;t\nA;cold;1,5\n;;2,5\n", "line 2, column 1: 'A' is not a number"),
        ("1.5,1e999\n", "1e999 is out of range"),
        ("1\n1_000\n", "'1_000' is not a number"),
        ("a,b\n", "no row of numbers"),
        ("\n\n", "no row of numbers"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_cause(text, cause):
    with pytest.raises(InvalidRequest, match=r"^x\.csv: ") as refused:
        read(text)
    assert cause in str(refused.value)


def test_integers_stay_exact():
    assert read(f"{2**60 + 1}\n2\n", dtype="int64").tolist() == [2**60 + 1, 2]
    with pytest.raises(InvalidRequest, match="name a dtype"):
        read(f"{2**60 + 1}\n2\n")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_random_tables_come_back_bit_for_bit(dialect):
    rng = np.random.default_rng(0)
    for _ in range(50):
        shape = rng.integers(2, 6, 2)
        x = rng.normal(size=shape) * 10.0 ** rng.integers(-30, 30, shape)
        text = "\n".join(DIALECTS[dialect](list(map(repr, row))) for row in x.tolist())
        assert tables.read(text).tobytes() == x.tobytes(), text


def test_any_text_is_read_or_refused():
    rng, pieces = random.Random(0), [*'0125,,;. \t\n\n"-e#x\xa0', "nan", "sep=", "000"]
    read_count = 0
    for _ in range(10_000):
        with suppress(InvalidRequest):
            assert tables.read("".join(rng.choices(pieces, k=rng.randrange(12)))).size
            read_count += 1
    assert read_count > 500
