"""Kernels as people write them run on the simulator, and compile under hiprtc and NVRTC."""

import re
import struct
from functools import cache
from io import BytesIO
from math import erf
from os import environ
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.devices.native import Library
from kernelserve_kernels.devices.simulator import Simulator, support_binaries
from kernelserve_kernels.jit.compilers.host import find_toolchain
from kernelserve_kernels.jit.compilers.process import RTC_CHILD, CompilerCommand
from kernelserve_kernels.jit.custom.dialect import Adapted, include_folders, simulator_flags, unit

SOURCES = {file.stem: file.read_text() for file in Path(__file__).with_name("dialect").iterdir()}
DEFINES = {"cuda": {"N": "128", "T": "double", "a": "1", "b": "2", "H": "3", "bits": "4"}}
KERNELS = {
    "cuda": [
        *(f"rows::softmax<{name}, N>" for name in ("T", "__half", "__nv_bfloat16")),
        *("pairs<half2, half>", "pairs<__nv_bfloat162, __nv_bfloat16>"),
        *("widen", "narrow", "neighbours"),
    ],
    "hip": ["layernorm", "transpose", "shuffles", "histogram", "count_launches"],
    "bare": ["kernel", "roomy<12000>", "roomy<12001>"],
    "faults": re.findall(r"^KERNEL\((\w+)", SOURCES["faults"], re.MULTILINE),
}
INCLUDES = [f"-I{folder}" for folder in include_folders()]
RANDOM = np.random.default_rng(0)


def build(toolchain, source, defines=(), kernels=()):
    text = unit(Adapted.of(source, simulated=True), dict(defines), kernels)
    flags = [*simulator_flags(toolchain), *INCLUDES]
    return CompilerCommand("the compiler", toolchain.command).build(text, flags, lambda: True)


@cache
def toolchain_named(name):
    with pytest.MonkeyPatch.context() as patch:
        if name == "zig":
            pytest.importorskip("ziglang", reason="the cpu extra is not installed")
            patch.delenv("CXX", raising=False)
            patch.setattr("shutil.which", lambda name: None)
        return find_toolchain()


@cache
def binary_of(source, compiler):
    return build(
        toolchain_named(compiler), SOURCES[source], DEFINES.get(source, ()), KERNELS[source]
    )


def three(extent):
    return (*np.atleast_1d(extent).tolist(), 1, 1)[:3]


class Sim:
    def __init__(self, wave, compiler, cache_dir):
        self.wave, self.compiler = wave, compiler
        self.simulator = Simulator(wave, 2, support_binaries(cache_dir))
        self.library = cache(lambda source: Library(binary_of(source, compiler)))

    def __call__(self, kernel, grid, block, shared=0, **arguments):
        """An array is passed by its address, and a NumPy scalar or bytes by value."""
        source = next(source for source, kernels in KERNELS.items() if kernel in kernels)
        buffers = {
            name: (value.ctypes.data, value.nbytes)
            for name, value in arguments.items()
            if isinstance(value, np.ndarray)
        }
        parameters = [
            struct.pack("P", buffers[name][0]) if name in buffers else bytes(memoryview(value))
            for name, value in arguments.items()
        ]
        if kernel == "kernel":  # Its one parameter is a struct.
            parameters = [b"".join(parameters)]
        library, entry = self.library(source), KERNELS[source].index(kernel)
        self.simulator.run(library, entry, three(grid), three(block), shared, parameters, buffers)


@pytest.fixture(scope="module", params=["64 system", "32 system", "64 zig"])
def sim(request, cache_dir):
    wave, compiler = request.param.split()
    return Sim(int(wave), compiler, cache_dir)


@pytest.mark.parametrize(
    ("name", "dtype"), [("T", np.float64), ("__half", np.float16), ("__nv_bfloat16", bfloat16)]
)
def test_softmax(sim, name, dtype):
    x, y = RANDOM.normal(0, 3, (3, 1000)).astype(dtype), np.zeros((3, 1000), np.float32)
    sim(f"rows::softmax<{name}, N>", 3, 128, 8000, x=x, y=y, length=np.int64(1000))
    exact = np.exp(x.astype(np.float64))
    assert_allclose(y, exact / exact.sum(axis=1, keepdims=True), rtol=3e-6)


def test_layernorm(sim):
    x = RANDOM.normal(5, 2, (3, 4 * sim.wave)).astype(np.float32)
    y = np.zeros(x.shape, bfloat16)
    sim("layernorm", 3, sim.wave, x[0].nbytes, x=x, y=y, by=struct.pack("fd", 0.25, 9))
    centred = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
    exact = centred / np.sqrt(centred.var(axis=1, keepdims=True) + 0.25)
    assert_allclose(y.astype(float), exact * np.resize([2, 0.5], x.shape) + 9, rtol=2**-8)


def test_every_half_widens_exactly(sim):
    bits, out = np.arange(1 << 16, dtype=np.uint16), np.zeros((1 << 16, 2), np.float32)
    sim("widen", 256, 256, h=bits, bf=bits, out=out)
    exact = np.stack([bits.view(dtype).astype(np.float32) for dtype in (np.float16, bfloat16)], 1)
    assert_array_equal(out, exact)
    assert_array_equal(np.signbit(out), np.signbit(exact))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("dtype", "digits"), [(np.float16, 11), (bfloat16, 8)])
def test_every_half_and_every_tie_narrows_to_nearest_even(sim, dtype, digits):
    bits = np.arange(1 << 16, dtype=np.uint16)
    value, after = bits.view(dtype).astype(float), (bits + 1).view(dtype).astype(float)
    # The last tie is halfway to the power of two that overflows.
    beyond = np.where(np.isinf(after), value / (1 - 2.0**-digits), after)
    tie, even = (value + beyond) / 2, np.where(bits % 2, after, value)
    x = np.stack([value, tie * (1 - 2**-40), tie, tie * (1 + 2**-40)])
    out = {
        np.float16: np.zeros((*x.shape, 2), np.float16),
        bfloat16: np.zeros((*x.shape, 2), bfloat16),
    }
    sim("narrow", 1024, 256, x=x, h=out[np.float16], bf=out[bfloat16])
    from_float, from_double = np.moveaxis(out[dtype].astype(float), -1, 0)
    assert_array_equal(from_float, x.astype(np.float32).astype(dtype).astype(float))
    exact = np.stack([value, value, even, after])
    assert_array_equal(from_double, np.where(np.isnan(x), np.nan, exact))


@pytest.mark.parametrize(
    ("types", "dtype"), [("half2, half", np.float16), ("__nv_bfloat162, __nv_bfloat16", bfloat16)]
)
def test_pairs_of_halves(sim, types, dtype):
    x = RANDOM.normal(0, 3, (64, 2)).astype(dtype)
    out, total = np.zeros((64, 5, 2), dtype), np.zeros(2, dtype)
    sim(f"pairs<{types}>", 1, 64, x=x, out=out, total=total)
    p, lane = x.astype(float), np.arange(64)
    q, last = p[lane ^ 1], np.stack([p[lane // 8 * 8 + 3, 0], np.sqrt(abs(p[:, 1]))], 1)
    exact = np.stack([p + q, p * q, p * q + p, np.maximum(p, -q), last], 1)
    assert_array_equal(out.astype(float), exact.astype(dtype).astype(float))
    assert total.tolist() == [32, 32]


def test_lanes_share_memory_and_vote(sim):
    out, thread = np.zeros((100, 4), np.int32), np.arange(100)
    sim("neighbours", 1, 100, out=out)
    together = thread[:, None] // sim.wave == thread // sim.wave
    votes = together[:, 70] + 2 * ~together[:, 70:].any(axis=1)
    counts, sums = together[:, ::3].sum(axis=1), together @ thread
    assert_array_equal(out.T, [(thread ^ 1) ** 2 + 7, counts, votes, sums])


def test_shuffles_in_branches_and_in_a_partial_wave(sim):
    out, thread = np.zeros((80, 5), np.int64), np.arange(80)
    sim("shuffles", 1, 80, out=out)
    own, lane, poison = (1 << 40) + thread, thread % sim.wave, -1
    down = np.where(lane + 5 >= sim.wave, own, np.where(thread + 5 < 80, own + 5, poison))
    scan, odd = own.reshape(-1, 16).cumsum(axis=1).ravel(), np.where(thread % 2, own ^ 2, own)
    assert_array_equal(out.T, [scan, down, odd, own - lane, np.full(80, 20)])


def test_a_grid_of_three_dimensions_transposes(sim):
    x, y = RANDOM.normal(size=(2, 20, 37)).astype(np.float16), np.zeros((2, 37, 20), np.float16)
    sim("transpose", (3, 2, 2), (16, 16), x=x, y=y, rows=np.int32(20), columns=np.int32(37))
    assert_array_equal(y, x.transpose(0, 2, 1))


def test_atomics(sim):
    x = RANDOM.integers(-999, 999, 50 * 96, np.int32)
    counts, ints = np.zeros(16, np.int32), np.zeros(5, np.int32)
    floats, total = np.zeros(2, np.float32), np.zeros(1)
    sim("histogram", 50, 96, x=x, counts=counts, floats=floats, total=total, ints=ints)
    assert_array_equal(counts, np.bincount(x & 15))
    assert [*floats, *total, *ints] == [x.sum(), x.max(), x.sum() / 2, x.max(), x.min(), 9, 1, 1]


def test_globals_last_between_launches_and_printf_prints(sim, capfd):
    out = np.zeros(1, np.uint32)
    for count in (1, 2):
        sim("count_launches", 1, 1, out=out)
        assert out[0] == count
        assert capfd.readouterr().out == f"launch {count} of wave {sim.wave}: 0.50 done\n"


def test_a_source_with_no_include_has_the_runtime(sim):
    x, out = RANDOM.uniform(0.1, 4, 32).astype(np.float32), np.zeros((32, 14), np.float32)
    sim("kernel", 1, 32, x=x, out=out)
    x = x.astype(float)
    exact = [np.exp(x), np.log(x), np.tanh(x), list(map(erf, x)), np.full(32, 2**0.5), 1 / x]
    exact += [x * x + 1, np.minimum(x, 1), x, np.minimum(x, 1), -x, np.rint(x), 3 * x]
    assert_allclose(out.T, [*exact, np.bitwise_count(np.arange(32)) + 36], rtol=3e-7)


def test_all_the_shared_memory_of_a_gpu_is_there(sim):
    out = np.array([8191], np.float32)
    sim("roomy<12001>", 1, 2, 64 << 10, out=out)
    assert out[0] == 6
    with pytest.raises(DeviceError, match="65536 bytes of dynamic shared memory"):
        sim("roomy<12001>", 1, 2, (64 << 10) + 1, out=out)


@pytest.mark.parametrize(
    ("kernel", "n", "message"),
    [
        ("overrun", 1, "LINE: .* write of 4 bytes at offset 512 of tensor `y` .* thread 127 "),
        ("in_header", 1, "LINE: out-of-bounds read of 2 bytes at offset -2 of tensor `x`"),
        ("atomic", 128, "LINE: out-of-bounds write .* of tensor `y` of 512 bytes"),
        ("misaligned", 1, "LINE: misaligned access: the address is 4 past a multiple of 16"),
        ("array", -1, r"LINE: out-of-bounds index -1 of an array of type 'float ?\[8\]'"),
        ("dynamic", 4, "LINE: .* at offset 16 of dynamic shared memory of 16 bytes"),
        ("race", 64, r"LINE: race .* read \(thread 0\) with no barrier, in thread 64 "),
        ("lockstep", 0, r"LINE: race .* write \(thread 0\) .* __syncwarp\(\), in thread 1 "),
        ("writers", 0, r"LINE: race .* write \(thread 0\) .* in thread 1 "),
        ("barrier", 5, "thread 0 is at the barrier on LINE, but thread 5 has returned"),
        ("trap", 3, "LINE: trap, in thread 3 of block 0"),
        ("asserts", 9, r"LINE: failed assert\(threadIdx.x < n\), in thread 9 "),
        ("divides", 0, "LINE: integer division by zero"),
        ("recurses", 1000, "stack overflow"),
        ("scalar", 0, r"LINE: race .* read .* write \(thread 0\) .* in thread 1 "),
        ("copies", 126, "LINE: out-of-bounds write of 12 bytes at offset 504 of tensor `y`"),
        ("wide", 128, "LINE: a shuffle's width"),
    ],
)
def test_a_fault_says_what_happened_and_where(sim, kernel, n, message):
    line = SOURCES["faults"].partition(f"KERNEL({kernel})")[0].count("\n") + 1
    x, y = np.zeros((2, 1024), np.float32)[:, 256:384]
    with pytest.raises(DeviceError, match=message.replace("LINE", f"line {line}")):
        sim(kernel, 1, 128, 16, x=x, y=y, n=np.int32(n))


def test_only_kernels_and_our_own_functions_are_exported(sim):
    symbols = ELFFile(BytesIO(binary_of("cuda", sim.compiler))).get_section_by_name(".dynsym")
    exported = [
        symbol.name
        for symbol in symbols.iter_symbols()
        if symbol["st_info"]["type"] == "STT_FUNC" and symbol["st_shndx"] != "SHN_UNDEF"
    ]
    kernels = [name for name in exported if not name.startswith("ks_")]
    assert len(kernels) == len(KERNELS["cuda"]), kernels


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("__device__ int absent(); __global__ void f(int* x) { *x = absent(); }", "absent"),
        ("\nconstexpr int WAVE = warpSize;", "kernel.hip:2:.*constant_on_the_simulator"),
        ('__global__ void f() { asm volatile("bar.sync 0;"); }', "cannot run a GPU's inline"),
        ("__global__ void f(int* x) { volatile int a[20000]; *x = a[*x]; }", "frame size"),
        ("#include <cooperative_groups.h>", "cooperative groups are not available"),
    ],
)
def test_what_the_simulator_cannot_do_does_not_compile(source, message):
    with pytest.raises(DeviceError, match=f"(?s){message}"):
        build(find_toolchain(), source)


def vendor_command(vendor):
    """A compiler and its flags."""
    if vendor == "nvrtc":
        finder = pytest.importorskip("cuda.pathfinder", reason="the cuda extra is not installed")
        library = finder.load_nvidia_dynamic_lib("nvrtc").abs_path
        flags = ["--gpu-architecture=sm_90", "-default-device", "--no-cache"]
        return CompilerCommand(vendor, (*RTC_CHILD, "nvrtc", library)), flags
    variable, target = {
        "rocm6": ("KERNELSERVE_TEST_ROCM", "gfx942"),
        "rocm7": ("KERNELSERVE_TEST_ROCM7", "gfx950"),
    }[vendor]
    if not (folder := environ.get(variable)):
        pytest.skip(f"{variable} names no ROCm: `scripts/install-rocm` installs one")
    command = (*RTC_CHILD, "hiprtc", f"{folder}/lib/libhiprtc.so")
    variables = {"LD_LIBRARY_PATH": f"{folder}/lib", "AMD_COMGR_CACHE": "0"}
    return CompilerCommand(vendor, command, variables), [f"--offload-arch={target}", "-O1"]


@pytest.mark.parametrize("vendor", ["nvrtc", "rocm6", "rocm7"])
@pytest.mark.parametrize("sources", [("hip", "cuda"), ("bare",)], ids="+".join)
def test_each_vendor_compiles_both_spellings(vendor, sources):
    command, flags = vendor_command(vendor)
    defines = DEFINES.get(sources[-1], {})
    text = unit(Adapted.of("".join(map(SOURCES.get, sources)), simulated=False), defines, ())
    binary = command.build(text, [*flags, "-std=c++17", *INCLUDES], lambda: True)
    for kernel in (kernel for source in sources for kernel in KERNELS[source]):
        assert re.search(r"(\w+)(<|$)", kernel)[1].encode() in binary


def test_nvrtc_without_its_headers_says_what_to_install():
    command, flags = vendor_command("nvrtc")
    text = unit(Adapted.of("#include <hip/hip_bf16.h>", simulated=False), {}, ())
    with pytest.raises(DeviceError, match="pip install nvidia-cuda-runtime"):
        command.build(text, [*flags, INCLUDES[0]], lambda: True)
