"""What the real AMD compiler makes of the default instances."""

import json
import os

import pytest

from kernelserve_kernels.devices.lane import GATE
from kernelserve_kernels.jit.source import SOURCES
from kernelserve_kernels.sandbox.workers import EVICT

WAVE_SIZES = {"gfx90a": 64, "gfx942": 64, "gfx950": 64, "gfx1100": 32, "gfx1201": 32}
BUILDS = [(6, "gfx942"), (6, "gfx1100"), (7, "gfx950")]
if os.environ.get("KERNELSERVE_TEST_FULL_SURVEY"):
    BUILDS += [(version, target) for version in (6, 7) for target in ("gfx90a", "gfx1201")]
    BUILDS += [(7, "gfx942"), (7, "gfx1100")]
# These read only the few partial results of other kernels.
SECOND_PASSES = ("clear.hip", "combine.hip", "merge.hip")


@pytest.fixture(scope="module", params=BUILDS, ids="rocm{0[0]}-{0[1]}".format)
def kernels(request, python, rocm_of, cache_dir):
    version, target = request.param
    lines = python(rocm_of(version), "-m", "tests.system.hip.survey", target, cache_dir)
    kernels = [json.loads(line) for line in lines.splitlines()]
    built_for = {(kernel["architecture"], kernel["wave_size"]) for kernel in kernels}
    assert built_for == {(target, WAVE_SIZES[target])}
    return kernels


def test_every_kernel_file_compiles(kernels):
    files = {str(path.relative_to(SOURCES)) for path in SOURCES.rglob("*.hip")}
    assert {kernel["path"] for kernel in kernels} == files - {GATE.path, EVICT.path}


def test_no_default_instance_spills_or_uses_scratch(kernels):
    costs = ("vector_spills", "scalar_spills", "scratch_bytes")
    # A caller's chain can be any length, and its constants then outnumber the scalar registers.
    bounded = [kernel for kernel in kernels if not kernel["sample"].startswith("every function")]
    assert [kernel for kernel in bounded if any(kernel[cost] for cost in costs)] == []


def test_aligned_rows_are_loaded_16_bytes_at_a_time(kernels):
    aligned = [
        kernel
        for kernel in kernels
        if kernel["sample"].startswith("aligned") and not kernel["path"].endswith(SECOND_PASSES)
    ]
    assert len(aligned) >= 7
    for kernel in aligned:
        assert kernel["loads"].keys() & {"global_load_dwordx4", "global_load_b128"}, kernel
