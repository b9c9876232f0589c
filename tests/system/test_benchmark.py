"""The kernel benchmark runs, and its check can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="the benchmark needs the `bench` extra")

from benchmarks.kernels.cases import all_cases  # noqa: E402
from benchmarks.kernels.data import Reference, make_inputs  # noqa: E402
from benchmarks.kernels.peers import PEERS  # noqa: E402
from benchmarks.kernels.results import Results  # noqa: E402

ONE_OF_EACH = {case.work: case for case in all_cases() if case.dtype == "float32"}


@pytest.mark.parametrize("work", ONE_OF_EACH)
def test_one_wrong_element_fails_the_check(work):
    case = ONE_OF_EACH[work].shrunk(2048)
    inputs = make_inputs(case, "cpu")
    reference, right = Reference(case, inputs), PEERS["torch"].set_up(case, inputs)()
    assert reference.error(right) <= 1
    for name, output in right.items():
        for error in (1, float("nan")) if output.is_floating_point() else (1,):
            wrong = output.clone()
            wrong.view(-1)[-1] += error
            assert reference.error(right | {name: wrong}) > 1


def test_a_run_writes_its_results(cache_dir, tmp_path):
    options = ("--device=cpu", "--shrink=1024", "--cases=float32 .*x1023", "--no-costs")
    command = (sys.executable, "-m", "benchmarks.kernels", *options, f"--cache-dir={cache_dir}")
    subprocess.run((*command, f"--out={tmp_path}"), cwd=Path(__file__).parents[2], check=True)
    results = Results.model_validate_json((tmp_path / "kernels-cpu.json").read_text())
    assert [row.is_right and "NumPy" in row.ms for row in results.rows] == [True] * 5
    assert "| Reductions: against the best peer | 4 |" in (tmp_path / "kernels-cpu.md").read_text()
