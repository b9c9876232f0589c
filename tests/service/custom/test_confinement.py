"""A caller's source reaches no file, socket or process. Each target here is the test's own."""

import os
import platform
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kernelserve import DeviceError, EvaluateRequest, InvalidRequest, Launch, Out, Program
from kernelserve_kernels.confinement import environment
from kernelserve_kernels.devices.native import Library
from tests.servers import Server, ServerFailed, needs_landlock
from tests.service.support import assert_serves, children, eventually, is_running

pytestmark = needs_landlock

MARKER = "harmless_marker_4711"
INCLUDE = '#include "MARKER"\n__global__ void f() {}'
INCBIN = r'__global__ void f() { __asm__ volatile(".incbin \"MARKER\""); }'
TOKEN = "a-token-of-this-test"

# The simulator runs native code. This makes the system call that its input describes: an argument
# of -1000 stands for the address of `text`.
SYSTEM_CALLS = """
#pragma GCC visibility push(default)
extern "C" long syscall(long, ...);
extern "C" char* getenv(const char*);
extern "C" int* __errno_location();
#pragma GCC visibility pop

__attribute__((no_sanitize("thread", "kernel-address"))) int last_error() {
  return *__errno_location();
}

__global__ void call(const long* words, const char* text, long* result) {
  long w[7];
  for (int at = 0; at < 7; ++at) w[at] = words[at] == -1000 ? long(text) : words[at];
  result[0] = syscall(w[0], w[1], w[2], w[3], w[4], w[5], w[6]);
  result[1] = last_error();
  result[2] = getenv(text) != nullptr;
}
"""
TEXT, HERE = -1000, -100  # the second is AT_FDCWD
NUMBERS = {  # on x86-64
    "write": 1,
    "mmap": 9,
    "socket": 41,
    "fork": 57,
    "execve": 59,
    "kill": 62,
    "ptrace": 101,
    "openat": 257,
    "unlinkat": 263,
    "fchmodat": 268,
}


@pytest.fixture
def marker(tmp_path):
    (path := tmp_path / "marker.txt").write_text(MARKER)
    return path


@pytest.fixture(scope="module")
def guarded(cache_dir):
    flags = {"device": "cpu", "cache_dir": cache_dir, "allow_kernels": True}
    with Server(env={"KERNELSERVE_TOKEN": TOKEN}, **flags) as server:
        yield server


@pytest.fixture(scope="module")
def call(guarded):
    """Gives a system call's result, its error, and whether `text` names a variable."""
    if platform.machine() != "x86_64":
        pytest.skip("the calls' numbers are x86-64's")

    def run(name, *arguments, text=""):
        words = np.array([NUMBERS[name], *arguments, *[0] * (6 - len(arguments))])
        program = Program(
            source=SYSTEM_CALLS,
            inputs={"words": words, "text": np.frombuffer(f"{text}\0".encode(), np.uint8)},
            outputs={"result": Out((3,), "int64")},
            launches=[Launch("call", grid=1, block=1, args=["words", "text", "result"])],
        )
        return ks.launch(program).tolist()

    with guarded.client(token=TOKEN) as ks:
        yield run


def test_the_probe_can_make_a_call_that_is_allowed(call, capsys):
    written, _, is_set = call("write", 1, TEXT, 4, text="PATH")
    assert (written, is_set, capsys.readouterr().out) == (4, 1, "PATH")


@pytest.mark.parametrize(
    "arguments",
    [
        ("openat", HERE, TEXT, os.O_RDONLY),
        ("openat", HERE, TEXT, os.O_WRONLY | os.O_TRUNC),
        ("unlinkat", HERE, TEXT),
        ("fchmodat", HERE, TEXT, 0),
        ("execve", TEXT),
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_kernel_cannot_touch_a_file(call, marker, arguments):
    marker.chmod(0o755)
    result, error, _ = call(*arguments, text=marker)
    assert (result, os.strerror(error)) in {
        (-1, "Permission denied"),
        (-1, "Operation not permitted"),
    }
    assert (marker.read_text(), marker.stat().st_mode & 0o777) == (MARKER, 0o755)


def test_a_kernel_has_no_socket_child_or_signal_and_not_the_token(call, guarded):
    refused = [-1, 1, 0]  # with EPERM
    assert call("socket", socket.AF_INET, socket.SOCK_STREAM, text="KERNELSERVE_TOKEN") == refused
    assert call("fork") == refused
    assert call("kill", guarded.process.pid, 0) == refused
    assert call("ptrace", 0) == refused


def test_a_kernel_cannot_see_the_service_s_memory_or_take_the_host_s(call, guarded):
    assert call("openat", HERE, TEXT, text=f"/proc/{guarded.process.pid}/mem")[0] == -1
    private_pages = (3, 0x22, -1)  # readable and writable, private and anonymous, of no file
    assert os.strerror(call("mmap", 0, 64 << 30, *private_pages)[1]) == "Cannot allocate memory"


def assert_unread(ks, arch, marker, *sources):
    for source in sources:
        with pytest.raises(InvalidRequest, match=r"marker\.txt") as refusal:
            ks.compile(source.replace("MARKER", str(marker)), arch=arch)
        assert refusal.value.code == "kernel_compile_error"
        assert MARKER not in refusal.value.message


def test_the_host_s_compiler_cannot_read_a_file(cpu_ks, marker):
    assert_unread(cpu_ks, None, marker, INCLUDE, INCBIN)


def test_nvrtc_cannot_read_a_file(with_nvrtc, marker):
    assert_unread(with_nvrtc, "sm_90", marker, INCLUDE)


def test_hiprtc_cannot_read_a_file(with_rocm, marker):
    assert_unread(with_rocm, "gfx942", marker, INCLUDE, INCBIN)


AS_A_COMPILER = """
from kernelserve_kernels.jit.custom.child import Job, confine
confine(Job("", [], [], "", sys.path, [], False, 1 << 30, 0, 0), os.getcwd(), set())
"""
AS_A_GPU_S_WORKER = """
from kernelserve_kernels.sandbox.on_gpu import confined
with confined(os.getcwd()):
    pass
"""


@pytest.fixture
def in_child(tmp_path, monkeypatch):
    """Runs a script as the service would start it. `PYTHONPATH` ends in an empty entry."""
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", "") + os.pathsep)
    (scratch := tmp_path / "scratch").mkdir()

    def run(script, variables=()):
        variables = environment() | {"OPENBLAS_NUM_THREADS": "1"} | dict(variables)
        command = [sys.executable, "-P", "-c", f"import fcntl, os, resource, socket, sys\n{script}"]
        return subprocess.check_output(command, env=variables, cwd=scratch, text=True).split()

    return run


@pytest.mark.parametrize("confinement", [AS_A_COMPILER, AS_A_GPU_S_WORKER], ids=["compiler", "gpu"])
def test_a_process_that_a_source_has_taken_over_is_still_confined(in_child, confinement, marker):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = [
            f"open({str(marker)!r})",
            f"open({str(marker.with_name('new'))!r}, 'w')",
            f"socket.socket().connect({listener.getsockname()})",
        ]
        if confinement is AS_A_GPU_S_WORKER:
            attempts += [
                f"os.chmod({str(marker)!r}, 0)",
                "os.fchmod(os.open('own', os.O_CREAT), 0)",
                "os.fork() or os._exit(0)",
                "os.kill(os.getppid(), 0)",
                "fcntl.fcntl(1, fcntl.F_SETOWN, os.getppid())",
                "resource.prlimit(os.getppid(), resource.RLIMIT_CORE)",
            ]
        attempt = "try: {}\nexcept PermissionError: print('refused')\n".format
        assert in_child(confinement + "".join(map(attempt, attempts))) == ["refused"] * len(
            attempts
        )


def test_a_gpu_s_worker_has_what_a_driver_needs(in_child, rocm_of):
    """It starts threads, and ROCm compiles kernels of its own."""
    script = """
from concurrent.futures import ThreadPoolExecutor
from kernelserve_kernels.jit.compilers.rtc_child import Rtc
"""
    script += AS_A_GPU_S_WORKER
    script += """
compiler = Rtc("hiprtc", "libhiprtc.so")
compiler.create(b"__global__ void f() {}")
code, _ = ThreadPoolExecutor().submit(compiler.compile, ["--offload-arch=gfx942"], []).result()
print(code[1:4].decode())
"""
    assert in_child(script, rocm_of(6)) == ["ELF"]


def test_a_library_cannot_fill_the_file_that_it_is_loaded_from():
    def append():
        descriptors = Path("/proc/self/fd").iterdir()
        (file,) = set(filter(is_in_memory, descriptors)) - before
        os.write(int(file.name), b"more")

    def is_in_memory(descriptor):
        return descriptor.exists() and "memfd" in str(descriptor.readlink())

    before = set(filter(is_in_memory, Path("/proc/self/fd").iterdir()))
    with pytest.raises(DeviceError, match="not permitted"):
        Library(b"never loaded", first=append)


def test_zig_compiles_under_confinement_too(start_server, marker):
    folder = Path(pytest.importorskip("ziglang", reason="needs the cpu extra").__file__).parent
    ks = start_server(allow_kernels=True, env={"CXX": f"{folder / 'zig'} cc"}).client()
    source = "__global__ void f(float* y) { *y = expf(*y); }"
    launches = [Launch("f", 1, 1, ["y"])]
    y = ks.launch(Program(source=source, outputs={"y": Out((), fill=1)}, launches=launches))
    assert y == np.float32(np.e)
    assert_unread(ks, None, marker, INCLUDE, INCBIN)


def test_a_kernel_gets_only_the_tensors_that_it_is_passed(cpu_ks):
    """It looks through all the memory that it shares with the service, past the simulator."""
    source = """
        __attribute__((no_sanitize("thread", "kernel-address"), noinline))
        int count(const int* from, int n) {
          int found = 0;
          for (int at = 0; at < n; ++at) found += from[at] == 4711;
          return found;
        }
        __global__ void search(const int* x, int* y) { *y = count(x - 1024, y - x + 2048); }"""
    secret = np.full(50, 4711, np.int32)
    program = Program(
        source=source,
        inputs={"x": secret[:3], "withheld": cpu_ks.put(secret)},
        outputs={"y": Out((), "int32")},
        launches=[Launch("search", grid=1, block=1, args=["x", "y"])],
    )
    assert cpu_ks.launch(program) == 3


def test_a_write_that_escapes_the_simulator_meets_a_guard(cpu_ks):
    source = """
        __attribute__((no_sanitize("thread", "kernel-address"), noinline))
        void poke(short* at) { *at = -1; }  // which is the first poison
        __global__ void f(short* y) { y[0] = y[1] = y[2] = 1, poke(y + 3); }"""
    launches = [Launch("f", grid=1, block=1, args=["y"])]
    program = Program(source=source, outputs={"y": Out((3,), "int16")}, launches=launches)
    report = cpu_ks.evaluate(program, {"y": 1})
    assert report.results[0].problems == ["out_of_bounds"]
    assert report.message == "element 3 of y was written, and y has 3, in trial 2"


def test_a_host_that_cannot_confine_refuses_to_start(start_server):
    without_landlock = (
        "import os, sys; from kernelserve_kernels.confinement.calls import Filter;"
        "Filter().refuse(['landlock_create_ruleset']); os.execv(sys.argv[1], sys.argv[1:])"
    )
    prefix = (sys.executable, "-c", without_landlock)
    with pytest.raises(ServerFailed, match=r"error: no worker for callers' kernels .*Landlock"):
        start_server(allow_kernels=True, prefix=prefix)
    server = start_server(prefix=prefix)
    assert_serves(server)
    assert server.client().explain("softmax", (4, 64)).kernels


def test_workers_that_die_are_replaced_and_none_outlives_the_service(start_server):
    server = start_server(allow_kernels=True)
    workers = children(server.process.pid, b"sandbox.child")
    for worker in workers:
        os.kill(worker, signal.SIGKILL)
    eventually(lambda: not any(map(is_running, workers)))
    assert server.client().evaluate(EvaluateRequest(**EvaluateRequest.example)).status == "passed"

    workers = children(server.process.pid, b"sandbox.child")
    assert workers
    server.process.kill()
    eventually(lambda: not any(map(is_running, workers)))
