"""Each operation's command, its flags, and what it prints and writes."""

import json
import os
import resource
import stat
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

from kernelserve_api.requests import OPERATIONS
from kernelserve_cli import display
from kernelserve_kernels.reference import compare, expect
from tests.servers import clean_environment

rng = np.random.default_rng(0)
X, RESIDUAL = rng.standard_normal((2, 9, 96), np.float32)
GAMMA, BETA = rng.standard_normal((2, 96), np.float32)
WEIGHTS = "--gamma w.safetensors:ln.weight --beta w.safetensors:ln.bias"
RUNNING = {"running_mean": BETA, "running_var": GAMMA**2}
RUNNING_FLAGS = "--running-mean bn.npz:running_mean --running-var bn.npz:running_var"

COMMANDS = {
    "layernorm": (
        f"{WEIGHTS} --residual r.npy --stats --epsilon 1e-2 --axes -1",
        {"gamma": GAMMA, "beta": BETA, "residual": RESIDUAL, "stats": True, "epsilon": 1e-2},
    ),
    "reduce": (
        "--op AMAX --axes 0 --indices --indices-type indices_8bit --alpha -2 --beta .5 "
        "--prior w.safetensors:ln.bias",
        {"op": "amax", "axes": 0, "indices": 1, "indices_type": 3}
        | {"alpha": -2, "beta": 0.5, "prior": BETA},
    ),
    "rmsnorm": ("--axes 0,-1 --out-dtype float16", {"axes": (0, 1), "out_dtype": "float16"}),
    "groupnorm": (f"--groups 3 {WEIGHTS}", {"groups": 3, "gamma": GAMMA, "beta": BETA}),
    "softmax": ("--log", {"log": True}),
    "map": ("--steps pow:base=2,sincos", {"steps": [{"fn": "pow", "base": 2}, "sincos"]}),
    "describe": ("--axes 1 --keepdims", {"axes": 1, "keepdims": True}),
    "logsumexp": ("--axes 1", {"axes": 1}),
    "compare": ("--expected r.npy --atol 1", {"expected": RESIDUAL, "atol": 1}),
    "histogram": ("--bins 5 --range -1,2.5", {"bins": 5, "range": (-1, 2.5)}),
    "quantile": ("--q 0.5,0.9,1 --axes 1", {"q": (0.5, 0.9, 1), "axes": 1}),
    "quantize": (
        "--out-dtype int8 --smooth-scale w.safetensors:ln.weight",
        {"out_dtype": "int8", "smooth_scale": GAMMA},
    ),
    "layernorm_backward": ("--dy r.npy", {"dy": RESIDUAL}),
    "rmsnorm_backward": ("--dy r.npy --dsum x.npy", {"dy": RESIDUAL, "dsum": X}),
    "groupnorm_backward": ("--dy r.npy --groups 3", {"dy": RESIDUAL, "groups": 3}),
    "softmax_backward": ("--dy r.npy --log", {"dy": RESIDUAL, "log": True}),
    "batchnorm": (f"{RUNNING_FLAGS} --momentum 0.5", RUNNING | {"momentum": 0.5}),
    "batchnorm_backward": (
        f"--dy r.npy {RUNNING_FLAGS} --no-training",
        RUNNING | {"dy": RESIDUAL, "training": False},
    ),
}


@pytest.fixture(autouse=True)
def inputs(cli):
    np.save("x.npy", X)
    np.save("r.npy", RESIDUAL)
    np.savez("bn.npz", **RUNNING)
    save_file({"ln.weight": GAMMA, "ln.bias": BETA}, "w.safetensors")
    return set(os.listdir())


def process(line, *, env=None, **options):
    command = [sys.executable, "-m", "kernelserve_service", *line.split()]
    return subprocess.run(
        command, env=clean_environment(env), capture_output=True, text=True, timeout=120, **options
    )


def outcome(cli, line):
    """A command's status and streams, however it ends."""
    return CliRunner().invoke(cli.app, line, env={"KERNELSERVE_URL": cli.url})


def read_json(path):
    outputs = json.loads(Path(path).read_text())["outputs"]
    return {
        name: np.array(t["data"], t["dtype"]).reshape(t["shape"]) for name, t in outputs.items()
    }


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("out", "read"), [("y.npz", np.load), ("y.safetensors", load_file), ("Y.JSON", read_json)]
)
def test_every_output_of_every_operation_is_written(cli, operation, out, read):
    assert operation in COMMANDS, "add a command for this operation to the table above"
    flags, fields = COMMANDS[operation]
    assert cli(f"{operation} x.npy {flags} -o {out}") == ""
    outputs, expected = dict(read(out)), expect(operation, x=X, **fields)
    assert outputs.keys() == expected.keys()
    assert [compare(outputs[name], expected[name]).fault for name in expected] == [None] * len(
        outputs
    )


@pytest.mark.parametrize("extension", ["npy", "npz", "safetensors", "json"])
def test_an_output_is_an_input_and_may_replace_its_own(cli, extension):
    cli(f"map x.npy --steps neg -o y.{extension}")
    cli(f"""map y.{extension} --steps '[{{"fn": "neg"}}]' -o y.{extension}""")
    cli(f"map y.{extension} --steps neg -o z.npy")
    np.testing.assert_array_equal(np.load("z.npy"), -X, strict=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("reduce x.npy --op max --indices -o out.npy", "the result has y, indices"),
        ("rmsnorm x.npy --out-dtype bfloat16 -o out.npy", "no bfloat16"),
        ("reduce x.npy --op max --axes 7 -o out.npy", "7"),
        ("reduce x.npy --op median -o out.npy", "NORM2"),
        ("reduce x.npy --op max -o out.csv", ".npy, .npz, .safetensors or .json"),
        ("reduce x.npy --op max -o missing/out.npy", "cannot write missing/out.npy"),
        ("reduce x.npy --op max --prior r.npy", "--beta"),
        ("map x.npy --steps pow:2", "pow:base=2"),
    ],
)
def test_a_refusal_leaves_the_folder_as_it_was(cli, inputs, line, cause):
    Path("out.npy").write_text("precious")
    assert cause in cli.refusal(line)
    assert set(os.listdir()) == inputs | {"out.npy"}
    assert Path("out.npy").read_text() == "precious"


def test_a_write_that_runs_out_of_room_leaves_no_part(cli, inputs):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    # Python would cut its .pyc files short too, and every later import of those would fail.
    env = {"PYTHONDONTWRITEBYTECODE": 1}
    line = f"map x.npy --steps neg -o y.npy --url {cli.url}"
    done = process(line, env=env, preexec_fn=small_files)
    assert (done.returncode, done.stderr) == (1, "error: cannot write y.npy: File too large\n")
    assert set(os.listdir()) == inputs


def test_a_replaced_file_keeps_its_links_and_its_mode(cli):
    Path("private.npy").touch(0o600)
    Path("link.npy").symlink_to("private.npy")
    cli("map x.npy --steps neg -o link.npy")
    np.testing.assert_array_equal(np.load("private.npy"), -X)
    assert stat.S_IMODE(os.stat("private.npy").st_mode) == 0o600


def test_printing_keeps_values_and_says_when_it_elides(cli):
    printed = cli("map - --steps neg", stdin='[0.1234567890123456, "Infinity", 1e-300]')
    assert json.loads(printed.split("\n", 1)[1].replace("inf", "Infinity")) == [
        -0.1234567890123456,
        -np.inf,
        -1e-300,
    ]
    assert "-o FILE" in cli("map - --steps neg", stdin=str(list(range(2000))))


def test_8_bit_floats_are_printed_and_written_and_a_scale_is_read_back(cli):
    fp8 = "quantize - --out-dtype float8_e4m3fn"
    printed = cli(fp8, stdin="[[896, -1, 0]]").splitlines()
    assert printed == [
        "y: float8_e4m3fn [1, 3]",
        "[[448. ,  -0.5,   0. ]]",
        "scale: float32 [1]",
        "[2.]",
    ]
    cli(f"{fp8} -o q.safetensors", stdin="[[896, -1, 0]]")
    assert "float8_e4m3fn [1, 3]" in cli("show q.safetensors:y")
    assert "[[4., 3.]]" in cli(f"{fp8} --scale q.safetensors:scale", stdin="[[8, 6]]")
    assert "[[4., 3.]]" in cli(f"{fp8} --scale 0.5", stdin="[[2, 1.5]]")
    Path("0.5").write_text("[2]")
    assert "[[4., 3.]]" in cli(f"{fp8} --scale 0.5", stdin="[[8, 6]]")


def test_help_leaves_out_the_flags_that_an_operation_refuses(cli):
    assert "--out-dtype" in cli("logsumexp --help")
    assert "--out-dtype" not in cli("histogram --help")


def test_a_repeated_flag_adds_to_a_list_and_is_refused_otherwise(cli):
    grid = "[[1, 5], [9, 4]]"
    assert cli("reduce - --op max --axes 0 --axes 1", stdin=grid) == "y: float64 []\n9.\n"
    assert "-81." in cli("map - --steps square --steps neg", stdin=grid)
    assert "'op' is given twice" in cli.refusal("reduce x.npy --op max --op min")


def test_show_summarizes_a_few_tensors_and_lists_many(cli):
    shown = cli("show -", stdin='[[1, 5], ["NaN", 0]]')
    assert shown.count("float64 [2, 2]") == 1
    assert shown.splitlines()[1:] == ["min 0, max 5, mean 2, 1 NaN"]
    assert cli("show w.safetensors").count("float32 [96] ") == 2

    layers = {f"h.{index}": X.astype(ml_dtypes.bfloat16) for index in range(5)}
    save_file(layers | {"wave": np.ones(3, np.complex64)}, "model.safetensors")
    assert sorted(cli("show model.safetensors").splitlines()) == [
        *(f"{name}   bfloat16 [9, 96]" for name in layers),
        "wave  C64 [3], unsupported",
    ]


def test_with_no_url_a_private_service_runs(cache_dir):
    env = {"KERNELSERVE_DEVICE": "cpu", "KERNELSERVE_CACHE_DIR": cache_dir}
    done = process("map x.npy --steps neg -o y.npy", env=env)
    assert (done.returncode, done.stderr) == (0, "")
    np.testing.assert_array_equal(np.load("y.npy"), -X)


def test_the_url_flag_outranks_the_variable_and_takes_a_token(cli, start_server):
    guarded = start_server(token="secret").url
    assert "token" in cli.refusal(f"map x.npy --steps neg --url {guarded}")
    assert "float32 [9, 96]" in cli(f"map x.npy --steps neg --url {guarded} --token secret")


@pytest.mark.parametrize(("quiet_seconds", "has_bar"), [(-1, True), (600, False)])
def test_only_a_long_transfer_shows_a_bar(cli, monkeypatch, quiet_seconds, has_bar):
    monkeypatch.setattr(display, "QUIET_SECONDS", quiet_seconds)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    np.save("large.npy", np.ones((2048, 1024), np.float32))
    drawn = cli("map large.npy --steps neg -o y.npy")
    assert ("upload" in drawn and "download" in drawn and "8.0/8.0 MiB" in drawn) == has_bar
