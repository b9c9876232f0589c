"""Checkpoints in shards and in PyTorch's formats, and `show --all`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from kernelserve_cli.tensor_files import pytorch
from tests.service.cli.test_commands import process
from tests.service.cli.test_reading import MAX, RESULT, Trap, X

INDEX = "model/model.safetensors.index.json"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def save_shards(shards, save=save_file, index=INDEX):
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    for file, tensors in shards.items():
        save(tensors, f"model/{file}")
    files = {name: file for file, tensors in shards.items() for name in tensors}
    Path(index).write_text(json.dumps({"metadata": {}, "weight_map": files}))


@pytest.mark.parametrize("path", ["model", "model/", INDEX])
def test_shards_are_named_by_their_folder_or_their_index(cli, path):
    save_shards({"1.safetensors": {"a": -X, "b": -X}, "2.safetensors": {"h.0": X}})
    assert cli(f"reduce {path}:h.0 {MAX}") == RESULT
    assert [line.split(":")[0] for line in cli(f"show {path}").splitlines()[::2]] == [
        "a", "b", "h.0"
    ]  # fmt: skip


def test_a_folder_with_no_index_needs_a_single_file(cli):
    save_file({"x": X}, "a.safetensors")
    Path("._a.safetensors").write_text("macOS")
    assert cli(f"reduce . {MAX}") == RESULT
    save_file({"x": X}, "b.safetensors")
    assert "['a.safetensors', 'b.safetensors']" in cli.refusal("show .")


def test_a_folder_is_never_taken_for_one_of_its_parts(cli, torch):
    torch.save(torch.tensor(X), "last.ckpt")
    assert cli(f"reduce . {MAX}") == RESULT
    torch.save(torch.ones(1), "optimizer.pt")
    assert "name one" in cli.refusal("show .")
    save_file({"x": X}, "model-00001-of-00002.safetensors")
    assert "with no index" in cli.refusal("show .")


def test_a_missing_shard_spoils_only_its_own_tensors(cli):
    save_shards({"1.safetensors": {"a": X}, "2.safetensors": {"b": X}})
    Path("model/1.safetensors").unlink()
    assert cli(f"reduce model:b {MAX}") == RESULT
    assert "cannot read its shard 1.safetensors" in cli.refusal(f"reduce model:a {MAX}")


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("../outside.safetensors", "not in a file of its folder"),
        (3, "not in a file of its folder"),
        ("1.safetensors", "does not hold it"),
        ("model.safetensors.index.json", "does not hold it"),
    ],
)
def test_a_wrong_index(cli, file, cause):
    save_shards({"1.safetensors": {"a": X}})
    save_file({"x": X}, "outside.safetensors")
    Path(INDEX).write_text(json.dumps({"weight_map": {"x": file}}))
    assert cause in cli.refusal("show model")


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("name", ["x.pt", "x.pth", "x.bin", "x.pth.tar"])
def test_what_pytorch_saves(cli, torch, name, is_zip):
    x = torch.tensor(X)
    torch.save(x, name, _use_new_zipfile_serialization=is_zip)
    assert cli(f"reduce {name} {MAX}") == RESULT
    state = {"w": torch.nn.Parameter(x.T.contiguous().T), "half": x.bfloat16()}
    saved = {"epoch": 3, "model": state, "moments": [x, x.cfloat()]}
    torch.save(saved, name, _use_new_zipfile_serialization=is_zip)
    assert cli(f"reduce {name}:model.w {MAX}") == RESULT
    assert cli(f"show {name}").splitlines() == [
        "model.w     float64 [2, 3]",
        "model.half  bfloat16 [2, 3]",
        "moments.0   float64 [2, 3]",
        "moments.1   complex64 [2, 3], unsupported",
    ]


def test_containers_that_are_shared_or_hold_themselves(cli, torch, monkeypatch):
    state = {"w": torch.tensor(X)}
    state["self"] = state
    torch.save({"model": state, "ema": state}, "x.pt")
    assert cli(f"reduce x.pt:model.w {MAX}") == cli(f"reduce x.pt:ema.w {MAX}") == RESULT
    for _ in range(60):
        state = [state, state]
    torch.save(state, "x.pt")
    monkeypatch.setattr(pytorch, "MAX_NAMES", 1000)
    assert "over the limit" in cli.refusal("show x.pt")


def test_tensors_with_no_dense_data(cli, torch):
    torch.save({"a": torch.eye(2).to_sparse(), "b": torch.ones(2, device="meta")}, "x.pt")
    assert [line[:10] for line in cli("show x.pt").splitlines()] == ["a  x.pt:a:", "b  x.pt:b:"]
    torch.save(torch.ones(1).expand(1 << 29, 1 << 29), "x.pt")
    assert "does not fit in memory" in cli.refusal("show x.pt")


def test_shards_that_pytorch_saved(cli, torch):
    shards = {"1.bin": {"a": torch.zeros(1)}, "2.bin": {"b": torch.tensor(X)}}
    save_shards(shards, torch.save, "model/pytorch_model.bin.index.json")
    assert cli(f"reduce model:b {MAX}") == RESULT


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
def test_code_in_a_pytorch_file_never_runs(cli, torch, monkeypatch, is_zip):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"x": torch.ones(1), "y": Trap()}, "x.pt", _use_new_zipfile_serialization=is_zip)
    message = cli.refusal("show x.pt")
    assert "pickled code" in message
    assert "weights_only" not in message
    assert not Path("unpickled").exists()


def test_a_pytorch_file_that_is_cut_short_or_has_no_pytorch(cli, torch, monkeypatch):
    torch.save(torch.tensor(X), "x.pt")
    whole = Path("x.pt").read_bytes()
    for length in range(0, len(whole), 97):
        Path("cut.pt").write_bytes(whole[:length])
        assert "cut.pt" in cli.refusal("show cut.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install torch" in cli.refusal("show x.pt")


def test_show_all_goes_on_past_a_tensor_that_it_cannot_use(cli):
    layers = {f"h.{index}": X * index for index in range(6)}
    np.savez("x.npz", **layers)
    assert cli("show x.npz --all").splitlines()[1::2] == [
        f"min 0, max {7 * index}, mean {22 * index / 6:.7g}, 0 NaN" for index in range(6)
    ]
    np.savez("x.npz", words=np.array(["a"]), **layers)
    done = process(f"show x.npz --all --url {cli.url}")
    assert (done.returncode, done.stderr) == (1, "error: 1 of 7 tensors could not be summarized\n")
    assert done.stdout.splitlines()[-1].startswith("words: not summarized")
    assert done.stdout.count("float64 [2, 3]") == 6


def test_show_all_draws_a_bar_on_a_terminal(cli):
    np.savez("x.npz", a=X, b=X)
    done = process(f"show x.npz --all --url {cli.url}", env={"FORCE_COLOR": "1", "TERM": "xterm"})
    assert "1/2" in done.stderr
    assert done.stdout == cli("show x.npz")


@pytest.mark.parametrize(
    "line",
    [
        "describe x.safetensors",
        "diff x.safetensors x.safetensors",
        "show --all x.npz",
        "show --all x.pt",
    ],
)
def test_memory_follows_the_largest_tensor(cli, torch, tmp_path, line):
    suffix = line.rpartition(".")[2]
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    (tmp_path / "sitecustomize.py").write_text(report)
    save = {
        "safetensors": save_file,
        "npz": lambda tensors, path: np.savez(path, **tensors),
        "pt": lambda tensors, path: torch.save(
            {k: torch.tensor(v) for k, v in tensors.items()}, path
        ),
    }[suffix]

    def peak_mib(count):
        save(dict.fromkeys(map(str, range(count)), np.ones(1 << 20)), f"x.{suffix}")
        env = {"PYTHONPATH": ":".join([str(tmp_path), *sys.path])}
        printed = process(f"{line} --url {cli.url}", env=env).stdout
        assert printed.count("float64 [1048576]") == count
        return int(printed.partition("VmHWM:")[2].split()[0]) >> 10

    assert peak_mib(60) - peak_mib(20) < 40  # of 320 MiB more in the file
    Path(f"x.{suffix}").unlink()
