"""The CPU device: its compiler, its threads and its memory."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from kernelserve_api.errors import DeviceError, InvalidRequest
from kernelserve_kernels.devices import machine, open_device
from kernelserve_kernels.devices.base import Dispatch
from kernelserve_kernels.jit.compilers.host import HostCompiler, find_toolchain
from tests.conformance.devices.kernels import build, fetch, launch, pack, put, run

STEP = """
struct Args { long long* values; long long digit; };
extern "C" void kernel(const Args* args, long long task) {
  args->values[task] = args->values[task] * 10 + args->digit;
}
"""
# Each task waits until `expected` parties have arrived, so they must all run at once.
MEET = """
#include <unistd.h>
struct Args { long long *arrived, *thread_ids, expected; };
extern "C" void kernel(const Args* args, long long task) {
  __atomic_add_fetch(args->arrived, 1, __ATOMIC_SEQ_CST);
  for (int tries = 0; tries < 20000; ++tries, usleep(1000))
    if (__atomic_load_n(args->arrived, __ATOMIC_SEQ_CST) >= args->expected) {
      args->thread_ids[task] = gettid();
      return;
    }
}
"""


@pytest.fixture(scope="module")
def cpu(cache_dir):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELSERVE_THREADS", "5")
        device = open_device("cpu", cache_dir)
    yield device
    device.close()


def test_all_threads_work_and_the_first_task_stays_on_its_caller(cpu):
    program = build(cpu, MEET)
    for tasks in (5, 1, 3):
        arrived, ids = put(cpu, np.zeros(1, np.int64)), put(cpu, np.zeros(tasks, np.int64))
        assert launch(cpu, program, tasks, 1, arrived, ids, tasks) > 0
        workers = fetch(cpu, ids, np.int64).tolist()
        assert len(set(workers) - {0}) == tasks
        assert workers[0] == threading.get_native_id()


def test_python_runs_while_a_kernel_does(cpu):
    arrived, ids = cpu.host_buffer(8).view(np.int64), put(cpu, np.zeros(1, np.int64))
    arrived[0] = 0
    with ThreadPoolExecutor(1) as caller:
        running = caller.submit(launch, cpu, build(cpu, MEET), 1, 1, arrived.ctypes.data, ids, 2)
        while not arrived[0] and not running.done():
            threading.Event().wait(0.001)
        arrived[0] = 2
    assert fetch(cpu, ids, np.int64)[0] != 0


def test_loading_keeps_programs_apart_and_leaks_nothing(cpu):
    def held():
        """The libraries that are mapped or open. Other tests' threads may open other files."""
        mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        found = {fields[4] for fields in mappings if "/memfd:kernelserve" in fields}  # inodes
        for link in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):
                found |= {link} if "memfd:kernelserve" in os.readlink(link) else set()
        return found

    binaries = [cpu.compiler.compile(STEP.replace("args->digit", digit)) for digit in "12"]
    before = held()
    values = put(cpu, np.zeros(1, np.int64))
    programs = [cpu.load(binary) for binary in binaries * 3]
    run(cpu, *[Dispatch(program, 1, 1, pack(values, 0)) for program in programs])
    assert fetch(cpu, values, np.int64)[0] == 121212
    assert len(held() - before) == len(programs)
    del programs
    assert held() <= before


def test_kernels_do_not_share_their_templates_variables(cpu):
    source = """
    template <class T> inline T& slot() { static T value = DIGIT; return value; }
    extern "C" void kernel(long long* const* values, long long) { **values = slot<int>()++; }
    """
    values = put(cpu, np.zeros(1, np.int64))
    programs = {digit: build(cpu, source.replace("DIGIT", str(digit))) for digit in (1, 7)}
    for digit, program in programs.items():
        launch(cpu, program, 1, 1, values)
        assert fetch(cpu, values, np.int64)[0] == digit


def test_only_aligned_data_is_borrowed_and_only_when_asked(cpu):
    data = cpu.host_buffer(100)
    data[:] = np.arange(100)
    assert cpu.borrow(data).address == data.ctypes.data
    assert put(cpu, data).address != data.ctypes.data
    assert cpu.borrow(data[2:]) is None
    shifted = put(cpu, data[2:])
    assert shifted.address % 16 == 0
    assert fetch(cpu, shifted)[3:5].tolist() == [5, 6]


def test_the_fingerprint_follows_flags_and_real_features(cpu):
    here = find_toolchain()
    elsewhere = replace(here, macros={**here.macros, "__ANOTHER_EXTENSION__": "1"})
    assert HostCompiler(elsewhere).fingerprint != HostCompiler(here).fingerprint
    assert HostCompiler(here, ["-O1"]).fingerprint != HostCompiler(here).fingerprint
    assert cpu.compiler.fingerprint.startswith(cpu.facts.target)


def test_zig_serves_where_there_is_no_compiler(monkeypatch):
    pytest.importorskip("ziglang", reason="the cpu extra is not installed")
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    device = open_device("cpu")
    assert "Clang" in device.describe()["compiler"]
    values = put(device, np.arange(3))
    launch(device, build(device, STEP), 3, 1, values, 7)
    assert fetch(device, values, np.int64).tolist() == [7, 17, 27]


def test_with_no_compiler_the_error_says_what_to_install(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(DeviceError, match=r"apt install g\+\+.*`cpu` extra"):
        open_device("cpu")


@pytest.mark.parametrize(
    ("name", "value"),
    [("CXX", "/no/such/compiler"), ("CXX", "false"), ("CXX", "true"), ("KERNELSERVE_THREADS", "0")],
)
def test_a_bad_setting_is_named_and_not_passed_over(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(DeviceError, match=name):
        open_device("cpu")


@pytest.mark.parametrize("spec", ["", "gpu", "sim", "sim:16", "cpu:0", "hip:x", "cuda:-1"])
def test_an_unknown_device_is_refused_with_the_choices(spec):
    with pytest.raises(InvalidRequest, match="sim:64"):
        open_device(spec)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (
            "0::/pod/app",
            {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}
            | {"pod/app/memory.max": "1048576", "pod/memory.max": "max"},
        ),
        (
            "4:memory:/hidden\n2:cpu,cpuacct:/hidden",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
            | {"memory/memory.limit_in_bytes": "1048576"},
        ),
    ],
)
def test_limits_come_from_affinity_and_control_groups(tmp_path, monkeypatch, groups, files):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**tree, "proc/self/cgroup": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.delenv("KERNELSERVE_THREADS", raising=False)
    assert machine.memory_bytes(tmp_path) == 1 << 20
    for allowed, expected in ((64, 3), (2, 2)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, count=allowed: range(count))
        assert machine.thread_count(tmp_path) == expected
