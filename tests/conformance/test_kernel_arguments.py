"""A launch whose fields differ from its kernel's `Args` is refused by each real compiler."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from kernelserve import DeviceError
from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Kernel, Plan, Trailing
from kernelserve_kernels.jit.compilers import hiprtc
from kernelserve_kernels.jit.compilers.host import HostCompiler, find_toolchain
from kernelserve_kernels.jit.compilers.nvrtc import NvrtcCompiler
from kernelserve_kernels.jit.compilers.sim import sim_compiler
from kernelserve_kernels.jit.source import render
from tests.conformance.cpu.test_targets import zig

FACTS = Facts("sim:64", "test", "any", 64, 4, 1 << 20, 1 << 30)
SOURCE = str(Path(__file__).with_name("arguments.hip"))
X = Descriptor.contiguous("x", DType.FLOAT32, (8,))
AXIS = {"length": 8, "stride": 1}
RIGHT = {
    "x": X,
    "rows": 2,
    "columns": 4,
    "scale": {"alpha": 1.0, "beta": 0.0},
    "seeds": [1, 2],
    "axes": Trailing([AXIS, AXIS]),
}


def only(*names):
    return {name: RIGHT[name] for name in names}


MISTAKES = {
    "a swapped pair": (
        only("x", "columns", "rows", "scale", "seeds", "axes"),
        "passes columns after x, but",
    ),
    "a swapped pair in a struct": (
        RIGHT | {"scale": {"beta": 0.0, "alpha": 1.0}},
        "passes scale.beta after columns, but",
    ),
    "an int for a double": (
        RIGHT | {"scale": {"alpha": 1, "beta": 0.0}},
        "passes scale.alpha as an 8-byte integer, but",
    ),
    "an int for a pointer": (RIGHT | {"x": 0}, "passes x as an 8-byte integer, but"),
    "a float for an int": (RIGHT | {"rows": 2.0}, "passes rows as an 8-byte f64, but"),
    "a pointer for an array": (RIGHT | {"seeds": X}, "passes seeds as an 8-byte pointer, but"),
    "no first field": (only("rows", "columns", "scale", "seeds", "axes"), "passes rows first, but"),
    "no middle field": (
        only("x", "columns", "scale", "seeds", "axes"),
        "passes columns after x, but",
    ),
    "no last field": (only("x", "rows", "columns", "scale", "seeds"), "ends with seeds[1], but"),
    "a short array": (RIGHT | {"seeds": [1]}, "passes axes[0].length after seeds[0], but"),
    "a short trailing element": (
        RIGHT | {"axes": Trailing([{"length": 8}])},
        "ends with axes[0].length, but",
    ),
    "an extra field": (RIGHT | {"scale": RIGHT["scale"] | {"gamma": 0.0}}, "gamma"),
}


def launch(**fields):
    plan = Plan(FACTS)
    plan.launch(Kernel.of(SOURCE), 1, **fields)
    return plan.launches[0]


@pytest.fixture(params=["default", "gcc 11", "zig", "simulator", "nvrtc", "hiprtc"])
def compiler(request, monkeypatch):
    match request.param:
        case "gcc 11":
            monkeypatch.setenv("CXX", shutil.which("g++-11") or pytest.skip("needs g++-11"))
        case "zig":
            monkeypatch.setenv("CXX", shlex.join(zig()))
        case "simulator":
            return sim_compiler(find_toolchain())
        case "nvrtc":
            try:
                return NvrtcCompiler("sm_90")
            except DeviceError as error:
                pytest.skip(str(error))
        case "hiprtc":
            rocm = os.environ.get("KERNELSERVE_TEST_ROCM") or pytest.skip("needs ROCm")
            pytest.importorskip("rocm")
            # Only the compiler's child process can be pointed at ROCm this late.
            monkeypatch.setenv("ROCM_PATH", rocm)
            monkeypatch.setenv("LD_LIBRARY_PATH", f"{rocm}/lib", prepend=os.pathsep)
            monkeypatch.setattr(hiprtc, "rocm_version", lambda: "in a test")
            return hiprtc.HiprtcCompiler("gfx942")
    return HostCompiler(find_toolchain())


def test_the_right_fields_compile(compiler):
    assert compiler.compile(render(launch(**RIGHT).kernel))


@pytest.mark.parametrize(("fields", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_the_compiler_s_first_error(compiler, fields, message):
    with pytest.raises(DeviceError) as refusal:
        compiler.compile(render(launch(**fields).kernel))
    assert message in next(line for line in str(refusal.value).splitlines() if "error:" in line)


def test_fields_become_words_in_order():
    assert launch(**RIGHT).words == (X, 2, 4, 1.0, 0.0, 1, 2, 8, 1, 8, 1)


def test_values_null_pointers_and_trailing_lengths_need_no_new_kernel():
    other = RIGHT | {"x": None, "rows": 2**40, "axes": Trailing([AXIS] * 3)}
    assert launch(**other).kernel == launch(**RIGHT).kernel


def test_a_mistake_cannot_reuse_the_right_kernel_from_the_cache():
    kernels = {launch(**fields).kernel for fields, _ in MISTAKES.values()}
    assert len(kernels | {launch(**RIGHT).kernel}) == len(MISTAKES) + 1


def test_a_value_that_is_no_word_is_refused_by_name():
    with pytest.raises(TypeError, match=r"scale\.alpha cannot be a tuple"):
        launch(scale={"alpha": (1.0,)})
