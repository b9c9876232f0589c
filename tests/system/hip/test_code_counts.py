"""The counts of `benchmarks.machine_code`, and the bounds that the kernels keep."""

import json

import pytest

from benchmarks.machine_code.__main__ import COLUMNS
from benchmarks.machine_code.path import trips_to_memory, usual_path
from kernelserve_kernels.jit.compilers.disassembly import Instruction

SUM, LAYERNORM = "float32 row sum", "bfloat16 layernorm"


def listing(text):
    """Instructions of one word each, so that a branch's operand counts instructions."""
    lines = (line.strip().partition(" ") for line in text.split(";"))
    return [Instruction(4 * at, name, operands) for at, (name, _, operands) in enumerate(lines)]


def test_the_usual_path_does_optional_work_and_avoids_loops_that_store():
    code = listing(
        "s_cbranch_execz 1; v_masked; s_cbranch_scc1 1; v_optional;"
        "s_cbranch_vccz 2; v_in_a_loop; s_cbranch_scc1 65534;"
        "s_cbranch_execz 3; v_slow; global_store_dword; s_cbranch_execnz 65534; s_endpgm"
    )
    work = [each.name for each in usual_path(code) if not each.name.startswith("s_")]
    assert work == ["v_masked", "v_optional", "v_in_a_loop"]


@pytest.mark.parametrize(
    ("target", "code", "trips"),
    [
        ("gfx942", "global_load; global_load; s_waitcnt vmcnt(1); s_waitcnt vmcnt(0)", 1),
        ("gfx942", "global_load; s_waitcnt vmcnt(0); global_load; s_waitcnt vmcnt(0)", 2),
        ("gfx942", "global_load; s_waitcnt lgkmcnt(0); global_load; s_waitcnt vmcnt(0)", 1),
        ("gfx942", "global_load; global_store; s_waitcnt vmcnt(1)", 1),
        ("gfx1100", "global_load; global_store; s_waitcnt vmcnt(1)", 0),
        ("gfx1201", "global_load; s_wait_loadcnt_dscnt 0x1; global_load; s_wait_loadcnt 0x0", 2),
    ],
)
def test_loads_that_are_in_flight_together_are_one_trip(target, code, trips):
    assert trips_to_memory(listing(code), target) == trips


@pytest.fixture(scope="module")
def gfx942_table(python, rocm, cache_dir):
    printed = python(rocm, "-m", "benchmarks.machine_code", "gfx942", "--cache-dir", cache_dir)
    rows = (line.strip("| ").split(" | ") for line in printed.strip().splitlines()[2:])
    return {case: dict(zip(COLUMNS, map(float, cells), strict=True)) for case, *cells in rows}


def test_every_case_is_within_what_an_mi300x_can_spend(gfx942_table):
    assert len(gfx942_table) >= 9
    for case, counts in gfx942_table.items():
        assert 1 < counts["per_byte"] < 9.5, case
        assert counts["spills"] == 0, case
    assert gfx942_table[LAYERNORM]["per_byte"] <= 4.5


def test_only_the_last_two_steps_of_a_sum_go_through_lds(gfx942_table):
    # A layernorm has seven sums across a wave, four of them for rescaling.
    for case, sums in ((SUM, 1), (LAYERNORM, 7)):
        assert gfx942_table[case]["bpermutes"] == gfx942_table[case]["swizzles"] == sums


def test_loads_are_issued_before_the_first_wait(gfx942_table):
    assert gfx942_table[SUM]["trips"] == 1
    layernorms = [counts for case, counts in gfx942_table.items() if "layernorm" in case]
    assert {counts["trips"] for counts in layernorms} == {1}  # gamma and beta come with x


def test_only_lines_that_are_touched_once_are_non_temporal(gfx942_table):
    expected = {
        SUM: (4, 0),
        LAYERNORM: (8, 8),  # and not the 16 loads of gamma and beta
        "bfloat16 swish": (2, 2),
        "bfloat16 layernorm, odd rows": (0, 0),
        "bfloat16 layernorm, short rows": (0, 0),
        "float16 groupnorm, channels last": (0, 0),
    }
    for case, streamed in expected.items():
        counts = gfx942_table[case]
        assert (counts["streamed_loads"], counts["streamed_stores"]) == streamed, case


@pytest.mark.parametrize(("target", "most"), [("gfx950", 4), ("gfx1100", 5.2), ("gfx1201", 5.2)])
def test_a_bfloat16_layernorm_under_rocm_7(python, rocm_of, cache_dir, target, most):
    command = ("-m", "benchmarks.machine_code.counts", target, cache_dir, LAYERNORM)
    counts = json.loads(python(rocm_of(7), *command))[LAYERNORM]
    assert 3 < counts["per_byte"] <= most
    assert (counts["trips"], counts["streamed_loads"], counts["streamed_stores"]) == (1, 8, 8)


@pytest.mark.parametrize(("version", "target"), [(6, "gfx942"), (7, "gfx950")])
def test_dpp_sums_and_packed_rounding_give_right_answers(python, stand_in_for, version, target):
    gpu = stand_in_for(target, version) | {"KERNELSERVE_TEST_DEVICES": "hip"}
    tests = ("tests/conformance/test_gpu_kernels.py", "-k", "across_lanes or nearest_even")
    assert "3 passed" in python(gpu, "-m", "pytest", "-q", "--no-header", *tests)
