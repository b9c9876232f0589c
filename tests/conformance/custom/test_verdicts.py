"""Right kernels pass, and each kind of wrong one gets its verdict and its first bad element."""

import os
import re

import numpy as np
import pytest

from kernelserve import Launch, Out, Program, Random
from tests.conformance.custom.programs import LENGTH, ROWS, SOURCE, job, spins_for
from tests.servers import needs_landlock

pytestmark = needs_landlock


@pytest.fixture(autouse=True)
def once_for_each_wave(device):
    if device == "sim:64" and "KERNELSERVE_TEST_DEVICES" not in os.environ:
        pytest.skip("`cpu` runs callers' kernels on this same simulator")


@pytest.fixture
def is_simulated(device):
    return device.startswith(("cpu", "sim"))


@pytest.mark.parametrize("operation", ["softmax", "layernorm", "reduce"])
def test_right_kernels_pass_on_hard_data_too(ks, is_simulated, operation):
    report = ks.evaluate(job(operation), stress=True)
    assert (report.status, report.complete, report.seed) == ("passed", True, 1), report.message
    (result,) = report.results
    assert 0 < result.max_abs_error < 1e-4
    figures = (result.kernel_ms, result.gb_per_s, result.copy_share, result.speedup)
    assert all(each is None if is_simulated else each > 0 for each in figures)


@pytest.mark.parametrize(
    ("mistake", "problem", "message"),
    [
        ("zeros", "mismatch", r"y\[0, 0\] is 0, and should be 0.00\d+ \(5005 of 5005 .* trial 1"),
        ("skips_last_row", "unwritten", r"y\[4, 0\] was never written \(1001 of 5005\)"),
        ("skips_tail", "unwritten", r"y\[0, 1000\] was never written \(5 of 5005\)"),
        ("writes_nan", "mismatch", r"y\[0, 5\] is nan"),
        ("scribbles", "input_modified", r"x\[0, 7\] was changed"),
        ("remembers", "unwritten", r"y\[0, 0\] was never written .* trial 2"),
    ],
)
def test_a_wrong_softmax(ks, mistake, problem, message):
    report = ks.evaluate(job(mistake=mistake))
    assert (report.status, report.results[0].problems) == ("wrong", [problem]), report.message
    assert re.search(message, report.message)
    assert report.results[0].kernel_ms is None


@pytest.mark.parametrize(
    ("mistake", "index"), [("writes_past", ROWS * LENGTH), ("writes_before", -1)]
)
def test_a_write_beside_the_output(ks, is_simulated, mistake, index):
    report = ks.evaluate(job(mistake=mistake))
    if is_simulated:
        assert report.status == "fault"
        assert f"offset {4 * index} of tensor `y`" in report.message
    else:
        assert report.results[0].problems == ["out_of_bounds"]
        assert f"element {index} of y was written" in report.message


def test_an_answer_that_is_kept_meets_new_data(ks):
    report = ks.evaluate(job("reduce", "caches"))
    assert report.results[0].problems == ["mismatch"]
    assert report.message.endswith("in trial 2")


def test_32_lanes_are_wrong_only_where_there_are_64(ks, device):
    lanes = 64 if device == "cpu" else ks.device()["wave_size"]
    report = ks.evaluate(job(mistake="assumes_32_lanes"))
    assert report.status == ("wrong" if lanes == 64 else "passed")


def test_the_simulator_names_the_threads_of_a_race(ks, is_simulated):
    if not is_simulated:
        pytest.skip("on a GPU, a race may go either way")
    report = ks.evaluate(job(mistake="lacks_barrier"))
    assert report.status == "fault"
    assert len(set(re.findall(r"thread (\d+)", report.message))) == 2, report.message


@pytest.mark.parametrize(
    ("operation", "mistake", "data"),
    [
        ("layernorm", "subtracts_squares", "a large mean"),
        ("softmax", "starts_at_zero", "a large negative mean"),
    ],
)
def test_some_mistakes_show_only_under_stress(ks, operation, mistake, data):
    report = ks.evaluate(job(operation, mistake), stress=True)
    assert report.results[0].problems == ["mismatch"]
    assert report.message.endswith(f"on data with {data}")  # which follows the usual trials


@pytest.mark.parametrize(("operation", "magnitude"), [("softmax", 1 / LENGTH), ("layernorm", 0.8)])
def test_truncation_shows_as_a_bias(ks, operation, magnitude):
    rounded, truncated = (
        ks.evaluate(job(operation, mistake, "bfloat16")).results[0]
        for mistake in ("none", "truncates")
    )
    assert rounded.status == truncated.status == "passed"
    assert any(kernel.name.startswith(operation) for kernel in rounded.kernels)
    # On average half an ulp is lost, which is 2**-9 to 2**-8 of a value.
    assert 2**-9 < -truncated.bias / magnitude < 2**-8
    assert abs(rounded.bias) < -truncated.bias / 10


@pytest.mark.parametrize(
    ("mistake", "status"), [("reads_wildly", "fault"), ("traps", "fault"), ("spins", "timeout")]
)
def test_the_service_and_its_tensors_outlive_a_kernel(ks, mistake, status):
    x = np.random.default_rng(0).standard_normal((ROWS, LENGTH), np.float32)
    resident = ks.put(x)
    timeout_s = 0.3 if status == "timeout" else None
    fields = {"inputs": {"x": resident}, "spins": spins_for(ks.device()), "timeout_s": timeout_s}
    assert ks.evaluate(job(mistake=mistake, **fields)).status == status
    ks.launch(job(mistake="scribbles", inputs={"x": resident}))
    np.testing.assert_array_equal(resident, x)


def test_a_reference_kernel_can_say_what_is_right(ks, is_simulated):
    reference = {"source": SOURCE, "launches": job().launches}
    right, wrong = (
        ks.evaluate(job(mistake=mistake, expected=None, reference=reference))
        for mistake in ("none", "skips_tail")
    )
    assert (right.status, right.results[0].max_abs_error) == ("passed", 0)
    assert is_simulated or right.results[0].speedup > 0
    assert wrong.results[0].problems == ["unwritten"]


def test_tuning_ranks_the_variants_that_pass_first(ks):
    source = """
        static_assert(BLOCK != 96, "not 96");
        __global__ void twice(const int* x, int* y) {
          const int at = blockIdx.x * BLOCK + threadIdx.x;
          y[at] = 2 * x[at];
        }"""
    program = Program(
        source=source,
        inputs={"x": Random((256,), "int32")},
        outputs={"y": Out((256,), "int32")},
        launches=[Launch("twice", grid="256 // BLOCK", block="BLOCK", args=["x", "y"])],
    )
    expected = {"y": {"fn": "add", "args": [{"ref": "x"}, {"ref": "x"}]}}
    report = ks.evaluate(program, expected, tune={"BLOCK": [96, 2048, 100, 64]}, trials=2)
    assert [(each.defines["BLOCK"], each.status) for each in report.results] == [
        (64, "passed"),
        (96, "compile_error"),
        (2048, "launch_error"),
        (100, "wrong"),
    ]
    assert (report.status, report.complete) == ("passed", True)
    assert re.search(r"kernel\.hip[:(]2\b.*not 96", report.results[1].message)


def test_a_launch_gives_the_outputs_of_its_kernel(ks):
    x = np.random.default_rng(1).standard_normal((ROWS, LENGTH), np.float32)
    exact = np.exp(x.astype(np.float64))
    y = ks.launch(job(inputs={"x": x}))
    np.testing.assert_allclose(y, exact / exact.sum(axis=1, keepdims=True), rtol=1e-5)


def test_what_a_kernel_prints_comes_back(ks):
    program = Program(
        source='__global__ void tell(int* y) { printf("%d: %.2f\\n", *y = 7, 0.5); }',
        outputs={"y": Out((1,), "int32")},
        launches=[Launch("tell", grid=1, block=1, args=["y"])],
    )
    (result,) = ks.evaluate(program, {"y": np.int32([7])}, trials=1).results
    assert (result.status, set(result.printed.splitlines())) == ("passed", {"7: 0.50"})
