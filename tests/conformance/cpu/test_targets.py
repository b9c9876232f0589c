"""The same sources on each instruction set and compiler, not only this machine's default."""

import importlib.util
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.normalizations import Norm
from kernelserve_kernels.jit.compilers.host import HostCompiler, find_toolchain
from tests.conformance.cpu.checks import normalize, random, reduce, swish
from tests.conformance.cpu.machines import Emulated, Native

IS_X86 = platform.machine() == "x86_64"
AVX2 = ("-march=x86-64-v3",)


def zig():
    if not (spec := importlib.util.find_spec("ziglang")):
        pytest.skip("ziglang is not installed")
    return (str(Path(spec.origin).with_name("zig")), "cc")


def compiler_for(flags):
    if flags and not IS_X86:
        pytest.skip("this is for an x86-64 host")
    toolchain = find_toolchain()
    if flags == AVX2 and "__AVX512F__" not in toolchain.macros:
        pytest.skip("this is for a host with AVX-512, whose native kernels leave AVX2 untested")
    return HostCompiler(toolchain, ("-O2", *flags))


class WidestLanes(HostCompiler):
    """AVX-512's 16 lanes, which the compiler builds from narrower vectors."""

    def compile(self, source, *options):
        assert "VECTOR_BYTES = 16;" in source
        return super().compile(source.replace("VECTOR_BYTES = 16;", "VECTOR_BYTES = 64;"), *options)


class AlsoForAvx512(HostCompiler):
    """Each kernel must assemble for AVX-512 too, even where nothing can run it."""

    def compile(self, source, *options):
        command = (*self._toolchain.command, "-std=c++17", "-O1", "-march=x86-64-v4", "-x", "c++")
        subprocess.run((*command, "-c", "-", "-o", "/dev/null"), input=source.encode(), check=True)
        return super().compile(source, *options)


@pytest.fixture(params=["sse2", "avx2", "16 lanes", "zig", "gcc 11", "neon"])
def machine(request, cache_dir, tmp_path, monkeypatch):
    if request.param == "zig":
        monkeypatch.setenv("CXX", shlex.join(zig()))
        return Native(HostCompiler(find_toolchain()), cache_dir)
    if request.param == "gcc 11":  # the compiler of Ubuntu 22.04 and RHEL 9
        monkeypatch.setenv("CXX", shutil.which("g++-11") or pytest.skip("needs Debian's g++-11"))
        return Native(HostCompiler(find_toolchain()), cache_dir)
    if not IS_X86:
        pytest.skip("this is for an x86-64 host")
    if request.param == "neon":
        tools = [shutil.which(name) for name in ("aarch64-linux-gnu-g++", "qemu-aarch64")]
        if not all(tools):
            pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
        return Emulated(*tools, tmp_path)
    if request.param == "avx2":
        return Native(compiler_for(AVX2), cache_dir)
    if request.param == "sse2":
        return Native(AlsoForAvx512(find_toolchain(), ("-O2", "-march=x86-64")), cache_dir)
    return Native(WidestLanes(find_toolchain(), ("-O0", "-march=x86-64")), cache_dir)


def test_every_kernel(machine):
    affine = {"gamma": random((1, 4099), "bfloat16"), "beta": random((1, 4099), "float64")}
    normalize(machine, random((3, 4099), "float16", 9), (1,), "cpu_split_streaming", **affine)
    x = random((19, 37), "bfloat16")
    normalize(machine, x, (1,), "cpu_packed", Norm.SOFTMAX)
    normalize(machine, random((19, 32)), (1,), "cpu_packed_streaming", out_dtype="float64")
    normalize(machine, random((131, 19), "float64"), (0,), norm=Norm.RMS, out_dtype="float16")
    normalize(machine, random((19, 5, 3), "float16"), (1,), norm=Norm.LOG_SOFTMAX)
    normalize(machine, random((2, 1543, 3), "float64", 9), (1,))
    by_row_and_column = {"gamma": random((1, 301, 1), "bfloat16"), "beta": random((1, 1, 11))}
    normalize(machine, random((2, 301, 11)), (1,), **by_row_and_column)
    reduce(machine, np.rint(random((19, 70, 3), "float64")), (1,), op="MAX", indices=True)
    reduce(machine, random((19, 70, 2), "bfloat16"), (1,), op="AVG")
    reduce(machine, np.rint(random((19, 5, 7, 3))), (1, 3), op="MAX", indices=True)
    normalize(
        machine, random((17, 9, 3), "bfloat16"), (0, 2), stats=False, gamma=random((17, 1, 3))
    )
    swish(machine, random((37, 19), "bfloat16")[:, ::2])
    for length in (3, 19, 250):
        reduce(machine, random((37, length), "float16"), (1,), op="MIN", indices=True)
    reduce(machine, random((3, 70001), "int8"), (1,), "cpu_rows_split", op="NORM1")
    reduce(machine, random((7, 3001), "float32"), (1,), "cpu_interleaved", op="NORM2")
    reduce(machine, random((9001, 3), "float64") * 1e200, (0,), op="NORM2")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "flags", [(), AVX2, ("-march=x86-64",)], ids=["native", "avx2", "portable"]
)
def test_every_16_bit_value_and_every_tie_converts_exactly(cache_dir, flags, dtype):
    machine = Native(compiler_for(flags), cache_dir)
    values = np.arange(1 << 16, dtype=np.uint16).view(DType(dtype).numpy)
    with np.errstate(all="ignore"):
        wide = values.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        tricky = np.concatenate([wide, ties, *(np.nextafter(ties, to) for to in (-np.inf, np.inf))])
        rounded = tricky.astype(values.dtype).astype(np.float32)
    tricky[np.isnan(tricky)] = np.uint32(0x7FFFFFFF).view(np.float32)  # rounding would carry

    widened = reduce(machine, values, (), op="MAX", out_dtype="float32")["y"]
    narrowed = reduce(machine, tricky, (), op="MAX", out_dtype=dtype)["y"]
    np.testing.assert_array_equal(widened, wide)
    np.testing.assert_array_equal(narrowed.astype(np.float32), rounded)

    # A row of zeros normalizes to beta. Streamed rows meet their vectors at different offsets.
    beta = np.random.default_rng(0).permutation(tricky)[None, :]
    with np.errstate(all="ignore"):
        expected = (beta[0] + 0).astype(values.dtype).astype(np.float32)
    zeros = np.zeros((3, beta.size), np.float32)
    y = normalize(machine, zeros, (1,), "cpu_rows_streaming", beta=beta, out_dtype=dtype)["y"]
    np.testing.assert_array_equal(y[0].astype(np.float32), expected)
    assert (y.view(np.uint16) == y[0].view(np.uint16)).all()
