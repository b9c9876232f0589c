"""Every way to save the same matrix gives the same result, and every other file says why not."""

import json
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from kernelserve import InvalidRequest
from kernelserve_cli.tensor_files.reading import TensorFile

X = np.array([[1.0, 5, 2], [7, 0, 7]])
MAX = "--op max --axes 1 --indices"
RESULT = "y: float64 [2]\n[5., 7.]\nindices: int32 [2]\n[1, 0]\n"
FORMATS = ".npy, .npz, .safetensors, .json, .pt, or a table of numbers"


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f8")], ids=["C", "F", "big"])
def test_npy(cli, x, version):
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, x, version)
    assert cli(f"reduce x.npy {MAX}") == RESULT


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(cli, save):
    save("one.npz", X)
    save("many.npz", labels=np.array(["a", {}], object), x=X)
    assert cli(f"reduce one.npz {MAX}") == cli(f"reduce many.npz:x {MAX}") == RESULT
    assert cli(f"reduce - {MAX}", stdin=Path("one.npz").read_bytes()) == RESULT
    assert "pickled" in cli.refusal("reduce many.npz:labels --op add")


def test_a_tensor_is_picked_from_a_checkpoint(cli):
    save_file({"h.0/ln:weight": X, "mask": np.ones(3, "c8")}, "a:b.safetensors")
    assert cli(f"reduce a:b.safetensors:h.0/ln:weight {MAX}") == RESULT
    assert "pick one" in cli.refusal(f"reduce a:b.safetensors {MAX}")
    assert "did you mean mask?" in cli.refusal(f"reduce a:b.safetensors:masks {MAX}")
    assert "C64" in cli.refusal(f"reduce a:b.safetensors:mask {MAX}")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_as_editors_and_shells_save_it(cli, encoding, newline):
    Path("x.json").write_text(f"\n{json.dumps(X.tolist(), indent=2)}\n", encoding, newline=newline)
    assert cli(f"reduce x.json {MAX}") == RESULT


@pytest.mark.parametrize(
    "value",
    [
        {"data": X.tolist()},
        {"dtype": "float64", "shape": [2, 3], "data": X.ravel().tolist()},
        {"data": X.T.tolist(), "view": [{"permute": [1, 0]}]},
        {"x": X.tolist()},
        {"outputs": {"y": {"data": X.tolist()}}, "run": {}},
    ],
)
def test_json_forms(cli, value):
    assert cli(f"reduce - {MAX}", stdin=json.dumps(value)) == RESULT


def test_contents_count_and_the_extension_does_not(cli):
    np.save("x.npy", X)
    Path("x.npy").rename("x.json")
    assert cli(f"reduce x.json {MAX}") == RESULT


def test_dtype_names_the_type_of_bare_lists_alone(cli):
    Path("big.json").write_text(f"[{2**60 + 1}, 2]")
    assert "dtype" in cli.refusal("reduce big.json --op add")
    assert cli("reduce big.json --op add --dtype int64") == f"y: int64 []\n{2**60 + 3}\n"
    np.save("x.npy", X)
    assert "converts nothing" in cli.refusal("reduce x.npy --op add --dtype float32")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_pickles_are_never_loaded(cli):
    np.save("x.npy", np.array([Trap()]))
    Path("x.pkl").write_bytes(pickle.dumps(Trap()))
    with zipfile.ZipFile("model.zip", "w") as archive:
        archive.write("x.pkl", "model/data.pkl")
    assert "pickled" in cli.refusal("show x.npy")
    assert FORMATS in cli.refusal("show x.pkl")
    assert "whose name ends in .pt" in cli.refusal("show model.zip")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("x.md", b"Some words\n", FORMATS),
        ("x.h5", b"\x89HDF\r\n\x1a\n", FORMATS),
        ("x.npy", b"", "empty"),
        ("x.bin", b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "git lfs pull"),
        ("x.json", b"[1, 2]\n[3, 4]\n", "line 2"),
        ("x.json", b"[[1, 2], [3]]", "ragged"),
        ("x.json", b"[1, null]", "null"),
        ("x.json", b"{}", "no tensor"),
        ("x.json", b'{"x": [1], "epsilon": 1}', "pick one"),
    ],
)
def test_other_files_are_refused_with_their_cause(cli, name, contents, cause):
    Path(name).write_bytes(contents)
    message = cli.refusal(f"reduce {name} --op add")
    assert name in message
    assert cause in message


def test_a_listing_tells_why_a_tensor_cannot_be_used(cli):
    save_file({"a": X, "b": np.ones(7)}, "x.safetensors")
    Path("x.safetensors").write_bytes(Path("x.safetensors").read_bytes().replace(b"[7]", b"[8]"))
    good, bad = sorted(cli("show x.safetensors").splitlines())
    assert good == "a  float64 [2, 3]"
    assert bad.startswith("b  x.safetensors:b: ")


def test_paths_that_are_not_files(cli):
    assert "cannot read x.npy: No such file" in cli.refusal("show x.npy")
    assert "a folder with no checkpoint" in cli.refusal("show .")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors"])
def test_a_damaged_file_is_never_a_crash(cli, name):
    np.save("x.npy", X)
    np.savez_compressed("x.npz", x=X)
    save_file({"x": X}, "x.safetensors")
    whole = Path(name).read_bytes()
    for length in range(0, len(whole), 5):
        Path(name).write_bytes(whole[:length])
        assert name in cli.refusal(f"reduce {name} {MAX}")


def test_an_archive_with_any_byte_changed_is_right_or_refused(cli):
    np.savez_compressed("x.npz", x=X)
    whole = Path("x.npz").read_bytes()
    for position in range(len(whole)):
        changed = bytes([whole[position] ^ 0xFF])
        Path("x.npz").write_bytes(whole[:position] + changed + whole[position + 1 :])
        with suppress(InvalidRequest):
            np.testing.assert_array_equal(TensorFile.open("x.npz").only().source, X)
