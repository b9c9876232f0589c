"""The kernel benchmark runs, and its check can fail."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="the benchmark needs the `bench` extra")

from benchmarks.kernels.cases import ANALYSIS, TRAINING, all_cases  # noqa: E402
from benchmarks.kernels.data import Reference, make_inputs  # noqa: E402
from benchmarks.kernels.kinds import drawn_cases  # noqa: E402
from benchmarks.kernels.peers import PEERS  # noqa: E402
from benchmarks.kernels.results import Results  # noqa: E402

# In float32, PyTorch puts some of a histogram's elements in the next bin.
ONE_OF_EACH = {
    case.work + " NHWC" * case.is_channels_last + " moved" * case.has_unusual_axis: replace(
        case, dtype="float64" if case.group == ANALYSIS else "float32"
    )
    for case in (*drawn_cases(0), *all_cases())
}


@pytest.mark.parametrize("work", ONE_OF_EACH)
def test_one_wrong_element_fails_the_check(work):
    case = ONE_OF_EACH[work].shrunk(2048)
    inputs = make_inputs(case, "cpu")
    reference, right = Reference(case, inputs), PEERS["torch"].set_up(case, inputs)()
    assert reference.error(right) <= 1
    for name, output in right.items():
        for error in (1, float("nan")) if output.is_floating_point() else (1,):
            wrong = output.double().clone()
            last = wrong.view(-1)[-1:]
            # At least the next code, in the 8-bit types.
            last += error * (2 + last.abs() / 8 if output.itemsize == 1 else 1)
            assert reference.error(right | {name: wrong}) > 1


def test_a_seed_draws_its_own_shapes_of_the_same_kinds():
    first, again, other = (list(drawn_cases(seed)) for seed in (1, 1, 2))
    assert first == again
    assert [case.kind for case in first] == [case.kind for case in other]
    assert len({case.shape for case in first} - {case.shape for case in other}) > len(first) / 2


def test_a_run_writes_its_results(cache_dir, tmp_path):
    cases = "float32 .*x1023|(max-difference|histogram) float32|training/.* float32 .*NHWC"
    options = ("--device=cpu", "--shrink=1024", f"--cases={cases}", "--no-costs")
    command = (sys.executable, "-m", "benchmarks.kernels", *options, f"--cache-dir={cache_dir}")
    subprocess.run((*command, f"--out={tmp_path}"), cwd=Path(__file__).parents[2], check=True)
    results = Results.model_validate_json((tmp_path / "kernels-cpu.json").read_text())
    assert [row.is_right and "PyTorch" in row.ms for row in results.rows] == [True] * 8
    assert all("NumPy" in row.ms for row in results.rows if row.case.group != TRAINING)
    table = (tmp_path / "kernels-cpu.md").read_text()
    assert "| Reductions: against the best peer | 4 |" in table
    assert "| Histogram: against the best peer | 1 |" in table
    assert "| Training: against PyTorch | 1 |" in table
