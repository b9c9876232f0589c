"""A compiler that hangs, is not wanted, outlives its service, or makes only part of a binary."""

import io
import os
import select
import struct
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from elftools.elf.elffile import ELFFile

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.jit.cache import KernelCache
from kernelserve_kernels.jit.compilers import CompileAbandoned, elf, hiprtc, process
from kernelserve_kernels.jit.compilers.host import HostCompiler, find_toolchain
from kernelserve_kernels.jit.compilers.nvrtc import NvrtcCompiler
from kernelserve_kernels.jit.compilers.process import CompilerCommand
from kernelserve_kernels.jit.compilers.sim import sim_compiler
from kernelserve_kernels.jit.disk import DiskCache

GPU_KERNEL = Kernel.of("timing/gate.hip")


@pytest.fixture
def endless(tmp_path):
    """`g++` only drives the programs that do the work. This one's holds a pipe while it lives."""
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as worker:

        def next_output():
            return select.select([worker], [], [], 30)[0] and worker.read(100)

        yield SimpleNamespace(
            command=("sh", "-c", f"sh -c 'echo $$; exec sleep 100' > {pipe} & wait"),
            worker_id=lambda: int(next_output()),
            has_ended=lambda: next_output() == b"",
        )


def once_started(is_wanted):
    """The first question comes before the compiler starts."""
    answers = [is_wanted, lambda: True]
    return lambda: answers.pop()()


def test_a_compiler_that_runs_out_of_time_takes_its_children_with_it(endless, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(process, "time", clock)

    def let_time_pass():
        clock.monotonic = lambda: 300
        return endless.worker_id()

    with pytest.raises(DeviceError, match="did not finish in 300 s"):
        CompilerCommand("sh", endless.command).build("", (), once_started(let_time_pass))
    assert endless.has_ended()


def test_a_compiler_yields_the_cpu_from_its_first_instruction(monkeypatch):
    set_priority = os.setpriority

    def late(*arguments):
        time.sleep(0.2)
        set_priority(*arguments)

    monkeypatch.setattr(os, "setpriority", late)
    assert int(CompilerCommand("nice", ("nice",)).ask()) == min(os.nice(0) + 10, 19)


def test_a_compiler_that_is_not_wanted_takes_its_children_with_it(endless):
    is_wanted = once_started(lambda: not endless.worker_id())
    with pytest.raises(CompileAbandoned):
        CompilerCommand("sh", endless.command).build("", (), is_wanted)
    assert endless.has_ended()


def test_a_compiler_ends_with_a_service_that_is_killed(endless, tmp_path):
    script = f"import {process.__name__} as p; p.CompilerCommand('sh', {endless.command}).ask()"
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=variables) as service:
        assert endless.worker_id()
        service.kill()
    assert endless.has_ended()


def test_the_wait_for_another_process_s_compile_ends_when_the_kernel_is_not_wanted(tmp_path):
    disk, answers = DiskCache(tmp_path), [False, True, True]
    with disk.lock("ab1"), pytest.raises(CompileAbandoned), disk.lock("ab2", answers.pop):
        pytest.fail("two holders of one lock")


@pytest.fixture(params=["host", "simulator", "nvrtc", "hiprtc"])
def subject(request, monkeypatch, tmp_path):
    """A real compiler, and a small kernel for it."""
    match request.param:
        case "host":
            (source := tmp_path / "kernel.cpp").write_text('extern "C" void kernel() {}')
            return HostCompiler(find_toolchain()), Kernel.of(str(source))
        case "simulator":
            return sim_compiler(find_toolchain()), GPU_KERNEL
        case "nvrtc":
            pytest.importorskip("cuda.bindings", reason="the cuda extra is not installed")
            return NvrtcCompiler("sm_90"), GPU_KERNEL
    rocm = os.environ.get("KERNELSERVE_TEST_ROCM") or pytest.skip("needs ROCm")
    pytest.importorskip("rocm")
    monkeypatch.setenv("ROCM_PATH", rocm)
    monkeypatch.setattr(hiprtc, "rocm_version", lambda: "in a test")
    return hiprtc.HiprtcCompiler("gfx942"), GPU_KERNEL


def test_every_compiler_can_be_given_up(subject):
    with pytest.raises(CompileAbandoned):
        subject[0].compile("int x;", lambda: False)


def test_part_of_a_binary_is_never_cached_or_loaded(subject, tmp_path, monkeypatch):
    compiler, kernel = subject
    disk, loaded = DiskCache(tmp_path), []
    cache = KernelCache(tmp_path, compiler, loaded.append)
    with monkeypatch.context() as patch:
        start = process._background_process
        cut = ("sh", "-c", '"$@" && truncate -s 1000 "$TMPDIR/kernel.so"', "sh")
        patch.setattr(process, "_background_process", lambda c, *rest: start((*cut, *c), *rest))
        with pytest.raises(DeviceError, match="1000 bytes of output are not a whole") as caught:
            cache.program(kernel)
    assert (caught.value.code, loaded, disk.usage()) == ("compile_failed", [], (0, 0))

    binary, _ = cache.binary(kernel)
    assert not any(elf.is_whole(binary[:size]) for size in range(len(binary)))

    (entry,) = disk.entries()
    disk.write(entry.key, binary[:1000], "", entry.about)  # with a valid checksum
    assert [cache.binary(kernel)[1] for _ in "12"] == ["compiled", "disk"]


@pytest.mark.parametrize("script", ["true", ': > "$2"', 'head -c 9999 /dev/zero > "$2"'])
def test_success_with_no_binary_is_a_failure(script):
    with pytest.raises(DeviceError, match="not a whole binary") as caught:
        CompilerCommand("sh", ("sh", "-c", script)).build("", (), lambda: True)
    assert caught.value.code == "compile_failed"


def test_a_binary_with_no_table_at_its_end_must_still_hold_its_segments():
    stripped = bytearray(HostCompiler(find_toolchain()).compile("int x = 1;"))
    struct.pack_into("<Q", stripped, 40, 0)  # e_shoff
    struct.pack_into("<H", stripped, 60, 0)  # e_shnum
    end = max(s["p_offset"] + s["p_filesz"] for s in ELFFile(io.BytesIO(stripped)).iter_segments())
    assert [elf.is_whole(stripped[:size]) for size in (end - 1, end)] == [False, True]
