"""The code that AMD's compilers make, on the interpreter."""

import re
import shutil
from pathlib import Path

import pytest

import kernelserve_kernels
from kernelserve_kernels.jit.source import SOURCES
from kernelserve_kernels.sandbox.workers import EVICT
from tests.system.hip.launcher import prepend

GPUS = [(6, "gfx942"), (7, "gfx950")]

# Cases of `kernelserve check`. Between them they have every kernel file and every element size.
SAMPLE = (
    "layernorm/odd-rows-float32",
    "layernorm/long-rows-float16",
    "layernorm/columns-bfloat16",
    "layernorm/odd-rows-float64",
    "groupnorm/large-groups",
    "softmax/log-split-rows-bfloat16",
    "layernorm_backward/odd-rows-float32",
    "groupnorm_backward/channels-last",
    "softmax_backward/a-block-for-each-row",
    "reduce/add-short-rows-float16",
    "reduce/max-split-rows-float32",
    "reduce/min-middle-axis-int8",
    "reduce/norm2-odd-rows-float64",
    "histogram/columns-bfloat16",
    "quantile/beside-infinity",
    "pitfalls/narrowing-rounds-once",
    "map/chain-with-two-outputs",
    "map/fast-chain",
    "map/narrow-types-round-once",
    "views/permute",
    "views/pad",
)


@pytest.fixture(params=GPUS, ids="rocm{0[0]}-{0[1]}".format)
def gpu(request, stand_in_for):
    version, architecture = request.param
    return stand_in_for(architecture, version)


@pytest.fixture
def check(kernelserve, cache_dir):
    return lambda variables, device, *cases, **options: kernelserve(
        variables, "check", *cases, "--device", device, "--cache-dir", cache_dir, **options
    )


def test_the_interpreter_agrees_with_numpy_on_compiled_exercises(python, gpu):
    python(gpu, "-m", "pytest", "-q", "--no-header", "tests/system/hip/interpreter/compiled.py")


def test_a_sample_that_runs_every_kernel_file_passes(check, gpu, tmp_path):
    trace = tmp_path / "trace"
    report = check(gpu | {"STAND_IN_TRACE": trace}, "hip", *SAMPLE)
    assert f"{len(SAMPLE)} passed, 0 failed, 0 skipped" in report
    files = {str(path.relative_to(SOURCES)) for path in SOURCES.rglob("*.hip")}
    assert set(trace.read_text().split()) == files - {EVICT.path}  # as in test_callers_kernels


# As (right, wrong, a case of the sample, what it reports).
BUGS = {
    "a shift for a rotation": ("0x128", "0x118", "layernorm/odd-rows-float32", "are wrong"),
    "truncation": ("bits + 0x7fff +", "bits +", "layernorm/columns-bfloat16", "are wrong"),
    "a read past the arguments": (
        "*(const T*)start",
        "((const T*)start)[16]",
        "groupnorm/large-groups",
        r"cooperative\.hip \(.*\): `s_load.*` at kernel\+0x.* outside the arguments",
    ),
}


@pytest.mark.parametrize(("right", "wrong", "case", "complaint"), BUGS.values(), ids=BUGS)
def test_a_bug_in_amd_s_prelude_fails_the_sample_and_not_the_simulator(
    check, gfx942, tmp_path, right, wrong, case, complaint
):
    assert case in SAMPLE
    package = tmp_path / "kernelserve_kernels"
    unfinished = shutil.ignore_patterns("*.pyc.*")  # Other processes are renaming these.
    shutil.copytree(Path(kernelserve_kernels.__file__).parent, package, ignore=unfinished)
    prelude = package / "sources/gpu/vendors/amd.h"
    assert right in prelude.read_text(), "the prelude has changed: plant this bug in its new form"
    prelude.write_text(prelude.read_text().replace(right, wrong))

    bugged = gfx942 | prepend("PYTHONPATH", tmp_path, to=gfx942)
    assert re.search(complaint, check(bugged, "hip", case, status=1))
    assert "1 passed" in check(bugged, "sim:64", case)
