"""`compile` and `explain` show the resources, source and assembly, for any target."""

import numpy as np
import pytest

from kernelserve import InvalidRequest, Launch, Out, Program, Random, RmsnormRequest
from tests.servers import needs_landlock

pytestmark = needs_landlock

SOURCE = """
#warning look here
template <class T, int N> __global__ void reverse(T* x) {
  __shared__ T staged[N];
  staged[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = staged[N - 1 - threadIdx.x];
}
extern "C" __global__ void __launch_bounds__(1024) crowded(volatile float* x) {
  float held[200];
  _Pragma("unroll") for (int at = 0; at < 200; ++at) held[at] = x[at];
  _Pragma("unroll") for (int at = 0; at < 200; ++at) x[at] = held[199 - at];
}
"""


def check_target(ks, arch, barrier):
    asked = {"defines": {"COUNT": 100}, "kernels": ["reverse<double, COUNT>"], "arch": arch}
    report = ks.compile(SOURCE, assembly=True, **asked)
    assert "look here" in report.log
    assert "ptxas info" not in report.log
    crowded, reverse = sorted(report.kernels, key=lambda kernel: kernel.name)
    assert (crowded.name, reverse.name) == ("crowded", "reverse<double, 100>")
    assert (reverse.shared_bytes, reverse.spills, reverse.scratch_bytes) == (800, 0, 0)
    assert 0 < reverse.registers < crowded.registers
    assert min(crowded.spills, crowded.scratch_bytes) > 0
    assert barrier in reverse.assembly
    assert barrier not in crowded.assembly

    with pytest.raises(InvalidRequest, match="ends too soon") as refusal:
        ks.compile("__global__ void f() {", kernels=["f"], arch=arch)
    assert refusal.value.code == "kernel_compile_error"
    with pytest.raises(InvalidRequest, match="misspelt"):
        ks.compile("__global__ void f() {}", kernels=["g"], arch=arch)

    explained = ks.explain("reduce", (65536, 4096), op="max", axes=0, arch=arch, assembly=True)
    assert explained.arch == arch
    assert [kernel.name for kernel in explained.kernels][-1] == "gpu/reduce/combine.hip"
    for kernel in explained.kernels:
        assert min(kernel.registers, kernel.grid, kernel.block, len(kernel.assembly)) > 0


def test_for_amd(with_rocm):
    check_target(with_rocm, "gfx942", "s_barrier")
    with pytest.raises(InvalidRequest, match=r"architecture|gfx999|target"):
        with_rocm.compile(SOURCE, arch="gfx999")


def test_for_nvidia(with_nvrtc):
    check_target(with_nvrtc, "sm_90", "bar.sync")
    with pytest.raises(InvalidRequest, match="cannot compile for sm_10"):
        with_nvrtc.compile(SOURCE, arch="sm_10")


def test_the_simulator_has_names_and_no_figures(cpu_ks):
    report = cpu_ks.compile(SOURCE, kernels=["reverse<int, 4>"])
    assert {kernel.name for kernel in report.kernels} == {"crowded", "reverse<int, 4>"}
    assert "assembly" not in report.model_dump_json()
    assert {kernel.registers for kernel in report.kernels} == {None}


def test_an_explanation_names_the_instance_that_runs(cpu_ks):
    ran = cpu_ks.run(RmsnormRequest(x=np.ones((64, 300), np.float32))).run.instance
    assert cpu_ks.explain("rmsnorm", (64, 300), gamma=False).instance == ran


def test_an_explanation_makes_the_tensors_that_training_needs(cpu_ks):
    (kernel,) = cpu_ks.explain("batchnorm", (9, 96), training=False).kernels[-1:]
    assert {"x", "y"} <= set(kernel.args)


def test_a_built_in_kernel_can_be_changed_and_evaluated(with_rocm):
    (kernel,) = with_rocm.explain("softmax", (9, 100), arch="gfx942").kernels
    program = Program(
        source=kernel.source,
        inputs={"x": Random((9, 100))},
        outputs={"y": Out((9, 100))},
        launches=[Launch("kernel", kernel.grid, kernel.block, kernel.args)],
    )
    report = with_rocm.evaluate(program, {"y": {"operation": "softmax", "x": {"ref": "x"}}})
    assert report.status == "passed", report.message
