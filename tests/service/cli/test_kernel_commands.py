"""`evaluate`, `launch`, `compile` and `explain`, on files as people save them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.servers import needs_landlock

pytestmark = needs_landlock

SOURCE = """// Größe
#define TIMES(x) \\
  (FACTOR * (x))
__global__ void scale(const float* x, float* y) { y[threadIdx.x] = TIMES(x[threadIdx.x]); }
"""
JOB = """
file = "scale.hip"
defines = { FACTOR = 2 }
inputs.x = { file = "x.npy" }
outputs.y = { shape = [4], dtype = "float32" }
expected.y = { fn = "mul", args = [{ ref = "x" }, 2] }

[[launches]]
kernel = "scale"
grid = 1
block = 4
args = ["x", "y"]
"""


@pytest.fixture
def job(cli):
    """In a folder of its own, as Notepad would save it."""
    (folder := Path("job")).mkdir()
    np.save(folder / "x.npy", np.arange(4, dtype=np.float32))
    for name, text in (("scale.hip", SOURCE), ("job.toml", JOB)):
        (folder / name).write_text(text, "utf-8-sig", newline="\r\n")
    return folder / "job.toml"


def test_evaluate_ranks_variants_and_exits_with_the_verdict(cli, job):
    job.write_text("tune.FACTOR = [3, 2]\n" + JOB)
    printed = cli(f"evaluate {job} --seed 7")
    assert re.search(r"FACTOR +status.*\n2 +passed.*\n3 +wrong", printed)
    assert "FACTOR=3: y[1] is 3, and should be 2" in printed
    assert "passed on cpu, with seed 7" in printed

    job.write_text(JOB.replace("FACTOR = 2", "FACTOR = 3"))
    done = CliRunner().invoke(cli.app, f"evaluate {job} --json --url {cli.url}")
    assert (done.exit_code, json.loads(done.stdout)["status"]) == (1, "wrong")


def test_launch_starts_a_private_service_and_writes_the_outputs(cli, job, cache_dir):
    job.write_text(JOB.replace("defines = { FACTOR = 2 }", "tune.FACTOR = [2, 3]"))
    cli(f"launch {job} -o y.npy --device cpu --cache-dir {cache_dir}")
    assert np.load("y.npy").tolist() == [0, 2, 4, 6]


def test_compile_and_explain_print_their_kernels(cli, job):
    assert re.search(r"kernel +registers.*\nscale", cli("compile job/scale.hip -D FACTOR=2"))
    assert "kernel.hip:4" in cli.refusal("compile job/scale.hip")
    printed = cli("explain reduce --shape 64,300 --op max --axes 1 --source --assembly")
    assert re.search(r"(?s)reduce on .* runs cpu_.*kernel:\n.*struct Args", printed)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (JOB.encode("utf-16"), "cannot read job/job.toml: save it as UTF-8"),
        (b"file = scale.hip", r"job/job.toml: .*line 1"),
        (JOB.replace("scale.hip", "gone.hip").encode(), "cannot read job/gone.hip: No such file"),
        (b'source = ""\n' + JOB.encode(), "give source or file, not both"),
        (b"trails = 3\n" + JOB.encode(), "did you mean 'trials'"),
        (b'{"file": "scale.hip"}', "launches is required"),
    ],
    ids=range(6),
)
def test_a_bad_job_gets_its_cause(cli, job, content, cause):
    job.write_bytes(content)
    assert re.search(cause, cli.refusal(f"evaluate {job}"))
