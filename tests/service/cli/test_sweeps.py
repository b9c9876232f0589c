"""`diff` and `describe`, which cover every tensor of a file."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kernelserve import Client, Description
from tests.service.cli.test_checkpoints import save_shards
from tests.service.cli.test_commands import outcome

X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


def changed(index, value):
    y = X.copy()
    y[index] = value
    return y


@pytest.fixture
def two_runs(cli):
    a = {"same": X, "near": changed((0, 1), 2.001), "far": changed((1, 0), 6)}
    a |= {"nan": changed((1, 2), np.nan), "turned": X.T.copy(), "old": X}
    save_file(a, "a.safetensors")
    np.savez("b.npz", **dict.fromkeys(["near", "far", "nan", "same", "turned", "new"], X))
    return "diff a.safetensors b.npz"


def test_diff_has_a_row_for_each_tensor_and_the_worst_first(cli, two_runs):
    done = outcome(cli, two_runs)
    assert (done.exit_code, done.stderr) == (1, "")
    assert [" ".join(line.split()) for line in done.stdout.splitlines()] == [
        "tensor type mismatches max_abs_error rel_l2_error bias worst",
        "nan float32 [2, 3] 1 0 0 0 nan vs 6 at [1, 2]",
        "far float32 [2, 3] 1 2 0.21 0.333 6 vs 4 at [1, 0]",
        "near float32 [2, 3] 1 0.001 0.000105 0.000167 2.001 vs 2 at [0, 1]",
        "same float32 [2, 3] 0 0 0 0",
        "only in a.safetensors: old",
        "only in b.npz: new",
        "turned: the shapes differ: [3, 2] vs [2, 3]",
        "6 of 7 tensors differ",
    ]


def test_diff_as_json(cli, two_runs):
    done = outcome(cli, f"{two_runs} --json --atol 0.01")
    report = json.loads(done.stdout, parse_constant=pytest.fail)
    nan, far, *agreeing = report.pop("tensors")
    assert nan["worst"] == {"index": [1, 2], "a": "NaN", "b": 6}
    assert far == {
        "name": "far",
        "shape": [2, 3],
        "dtypes": ["float32", "float32"],
        "mismatches": 1,
        "max_abs_error": 2,
        "rel_l2_error": pytest.approx(2 / 91**0.5),
        "bias": pytest.approx(1 / 3),
        "worst": {"index": [1, 0], "a": 6, "b": 4},
    }
    assert [(row["name"], row["worst"]) for row in agreeing] == [("near", None), ("same", None)]
    assert report == {
        "agree": False,
        "only_in_a": ["old"],
        "only_in_b": ["new"],
        "different_shapes": [{"name": "turned", "a": [3, 2], "b": [2, 3]}],
        "not_compared": [],
    }


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("x.npy x.csv", 0),
        ("x.npy one.npz", 0),
        ("one.npz:y b.npz:far", 0),
        ("a.safetensors:same b.npz", 0),
        ("a.safetensors b.npz:far", 1),
        ("a.safetensors:far x.npy", 1),
        ("a.safetensors:far x.npy --rtol 0.5 --atol 0", 0),
        ("x.npy a.safetensors:far --rtol 0.34 --atol 0", 0),  # the tolerance is a share of B
        ("a.safetensors:far x.npy --rtol 0.34 --atol 0", 1),
        ("one.npz other.npz", 1),
        ("model a.safetensors", 0),
        ("odd.npz odd.npz", 0),
    ],
)
def test_diff_pairs_what_can_only_be_meant_to_pair(cli, two_runs, arguments, status):
    np.save("x.npy", X)
    np.savetxt("x.csv", X, delimiter=",")
    np.savez("one.npz", y=X)
    np.savez("other.npz", z=X)
    np.savez("odd.npz", empty=X[:0], scalar=np.float32(np.nan))
    save_shards(
        {f"{name}.safetensors": {name: x} for name, x in load_file("a.safetensors").items()}
    )
    done = outcome(cli, f"diff {arguments}")
    assert (done.exit_code, done.stderr) == (status, "")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.safetensors missing.npy", "cannot read missing.npy"),
        ("a.safetensors x.npy", "pick one"),
        ("x.npy x.npy --rtol -1", "rtol"),
        ("x.npy x.npy --atol nan", "atol"),
        ("x.npy x.npy --url ftp://localhost", "ftp"),
        ("x.npy x.npy --dtype float23", "float23"),
        ("x.npy words.npy", "words.npy"),
        ("x.npy", "Missing argument"),
    ],
)
def test_every_trouble_of_diff_is_status_2(cli, two_runs, arguments, cause):
    np.save("x.npy", X)
    np.save("words.npy", ["a"])
    done = outcome(cli, f"diff {arguments}")
    assert (done.exit_code, done.stdout) == (2, "")
    assert cause in done.stderr


def test_a_fault_of_diffs_own_is_not_a_difference(cli, two_runs, monkeypatch):
    monkeypatch.setattr(Client, "compare", None)
    done = outcome(cli, two_runs)
    assert done.exit_code == 2
    assert "Traceback" in done.stderr


def test_diff_goes_on_past_a_tensor_that_it_cannot_use(cli):
    np.savez("x.npz", words=["a"], x=X)
    done = outcome(cli, "diff x.npz x.npz --json")
    assert (done.exit_code, done.stderr) == (2, "error: 1 of 2 tensors could not be compared\n")
    report = json.loads(done.stdout)
    assert [row["name"] for row in report["tensors"] + report["not_compared"]] == ["x", "words"]
    assert report["agree"] is False


def test_describe_has_a_row_for_each_tensor(cli):
    np.savez("x.npz", x=X, odd=np.float32([1, np.nan, 3, -np.inf, np.inf]))
    assert cli("describe x.npz").splitlines() == [
        "tensor  type            finite_count  nan_count  inf_count  min  max  mean      std",
        "x       float32 [2, 3]             6          0          0    1    6   3.5  1.70783",
        "odd     float32 [5]                2          1          2    1    3     2        1",
    ]


def test_describe_writes_every_tensor_that_it_can_use(cli):
    np.savez("x.npz", bias=X[0], a=X, b=-X)
    done = outcome(cli, "describe x.npz --axes 1 -o out.safetensors")
    assert str(done.exception) == "1 of 3 tensors could not be described"
    assert done.stdout.startswith("bias: not described: axes")
    written = load_file("out.safetensors")
    assert written.keys() == {f"{name}.{field}" for name in "ab" for field in Description._fields}
    assert written["b.mean"].tolist() == [-2, -5]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("x.npz --axes one", "one"),
        ("x.npz --out-dtype float16", "gives int64 and float64"),
        ("x.npz:a --axes 5", "5"),
        ("x.npz --axes 5", "2 of 2"),
    ],
)
def test_describe_writes_nothing_if_it_has_nothing(cli, flags, cause):
    np.savez("x.npz", a=X, b=X)
    assert cause in cli.refusal(f"describe {flags} -o out.npz")
    assert not Path("out.npz").exists()


def test_names_that_are_not_unicode(cli):
    Path("x.json").write_text(r'{"a\udce9": [1], "b": [2]}')
    assert json.loads(cli("diff x.json x.json --json"))["tensors"][0]["name"] == "a\udce9"
    for file in ("out.json", "out.npz", "out.safetensors"):
        cli(f"describe x.json -o {file}")
        assert r"a\udce9.mean" in cli(f"show {file}")
