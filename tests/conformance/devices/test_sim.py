"""The simulator computes what a GPU would, and stops what would be undefined on one."""

import ctypes

import numpy as np
import pytest

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.devices import open_device
from tests.conformance.devices.kernels import build, fetch, launch, put

CASES = {
    "sum": """
        unsigned total = words[blockIdx.x * blockDim.x + thread];
        for (int mask = n / 2; mask; mask /= 2) total += __shfl_xor(total, mask);
        if (thread % n == 0) shared[thread / n] = total;
        __syncthreads();
        if (thread == 0) {
          for (unsigned wave = 1; wave < blockDim.x / n; ++wave) total += shared[wave];
          out[blockIdx.x] = total;
        }""",
    "votes": """
        const int in_block = __syncthreads_or(thread == n);
        out[thread] = __any(thread == n) + 2 * __all(thread != n) + 4 * in_block;""",
    "count": "atomicAdd(out, gridDim.x);",
    "count_together": """
        shared[thread] = 0;
        if (n != 1) __syncthreads();
        atomicAdd(shared + thread % 3, thread);
        if (n != 2) __syncthreads();
        out[thread] = shared[thread];""",
    "count_wide": "atomicAdd((unsigned long long*)((char*)out + n), 1ull << 31);",
    "read": "out[0] = bytes[n];",
    "write": "bytes[n] = 1;",
    "read_vector": "const Vector& from = *(const Vector*)(bytes + n); *(Vector*)out = from;",
    "write_vector": "*(Vector*)(bytes + n) = Vector{{1, 2, 3, 4}};",
    "copy": "__builtin_memcpy(out, bytes, n);",
    "clear": "__builtin_memset(bytes, 0, n);",
    "read_shared": "out[0] = shared[n];",
    "divide": "out[0] = 100 / n;",
    "divergent_shuffle": "if (thread < n) out[thread] = __shfl_xor(thread, 1);",
    "far_shuffle": "out[thread] = __shfl_xor(thread, n);",
    "divergent_barrier": "if (thread < n) __syncthreads();",
    "two_barriers": """
        if (thread < n) __syncthreads();
        else __syncthreads();""",
    "read_after_write": "shared[thread] = thread; out[thread] = shared[(thread + n) % 128];",
    "write_after_read": """
        shared[thread] = thread;
        __syncthreads();
        out[thread] = shared[(thread + n) % 128];
        if (thread >= 64) shared[(thread + 2 * n) % 128] = 0;""",
}
SOURCE = """
struct Args { long long which; unsigned char* bytes; unsigned* out; long long n; };
struct alignas(16) Vector { unsigned items[4]; };
extern "C" __global__ void __launch_bounds__(1024) kernel(Args args) {
  __shared__ unsigned shared[128];
  const auto [which, bytes, out, n] = args;
  const unsigned thread = threadIdx.x, *words = (const unsigned*)bytes;
  CASES
}
""".replace(
    "CASES", "\n".join(f"if (which == {at}) {{ {body} }}" for at, body in enumerate(CASES.values()))
)


class Sim:
    def __init__(self, device):
        self.device, self.wave = device, device.facts.wave_size
        self.program = build(device, SOURCE)

    def __call__(self, case, n=0, *, x=None, blocks=1, threads=1, outputs=128):
        x = put(self.device, np.arange(37, dtype=np.uint8) if x is None else x)
        out = self.device.allocate(4 * outputs)
        launch(self.device, self.program, blocks, threads, list(CASES).index(case), x, out, n)
        return fetch(self.device, out, np.uint32)


@pytest.fixture(scope="module", params=["sim:64", "sim:32", "sim:64 zig"])
def sim(request, cache_dir):
    spec, _, zig = request.param.partition(" ")
    with pytest.MonkeyPatch.context() as patch:
        if zig:
            pytest.importorskip("ziglang", reason="the cpu extra is not installed")
            patch.delenv("CXX", raising=False)
            patch.setattr("shutil.which", lambda name: None)
        device = open_device(spec, cache_dir)
    yield Sim(device)
    device.close()


@pytest.mark.parametrize("threads", [64, 192, 1024])
def test_shuffles_and_barriers_sum_blocks(sim, threads):
    x = np.random.default_rng(0).integers(0, 1000, (37, threads), dtype=np.uint32)
    got = sim("sum", sim.wave, x=x, blocks=37, threads=threads, outputs=37)
    np.testing.assert_array_equal(got, x.sum(axis=1))


def test_votes_span_a_wave_or_the_block(sim):
    in_wave = np.arange(128) // sim.wave == 70 // sim.wave
    np.testing.assert_array_equal(sim("votes", 70, threads=128), np.where(in_wave, 5, 6))
    np.testing.assert_array_equal(sim("votes", 999, threads=128), 2)


def test_every_thread_of_every_block_runs_once(sim):
    poison = -1
    assert sim("count", blocks=500, threads=70)[0] == poison + 500 * 500 * 70


def test_atomic_additions_do_not_race_with_each_other(sim):
    sums = [sum(range(first, 128, 3)) for first in range(3)]
    assert sim("count_together", threads=128)[:4].tolist() == [*sums, 0]


def test_a_wide_atomic_addition_carries(sim):
    poison = -1
    assert sim("count_wide", blocks=5, threads=7).view(np.int64)[0] == poison + (35 << 31)


def test_output_and_shared_memory_start_poisoned(sim):
    sim("read_after_write", 0, threads=128)
    got = sim("read_shared", 5)
    assert np.isnan(got.view(np.float32)).all()


def test_a_launch_finds_its_shared_memory_while_another_kernel_loads(sim, monkeypatch):
    """glibc's table of a thread's data grows by 15 libraries, and it loses sight of the last."""
    prepare_type, programs = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int), []

    @prepare_type
    def prepare_and_load(wave_size):
        address = prepare_type(prepare)(wave_size)
        sim.device.load(sim.program.binary)
        return address

    for _ in range(32):
        programs.append(program := sim.device.load(sim.program.binary))
        prepare = program.prepare
        program.prepare = ctypes.cast(prepare_and_load, ctypes.c_void_p).value
        monkeypatch.setattr(sim, "program", program)
        assert sim("read_after_write", 0, threads=128).tolist() == list(range(128))


@pytest.mark.parametrize(
    ("case", "n"), [("read", 0), ("write", 36), ("read_vector", 16), ("copy", 37), ("clear", 37)]
)
def test_accesses_up_to_the_last_byte_are_allowed(sim, case, n):
    assert sim(case, n).size == 128


@pytest.mark.parametrize(
    ("case", "n", "message"),
    [
        ("read", 37, "out-of-bounds read of 1 bytes at offset 37 of a buffer of 37 bytes"),
        ("read", -1, "out-of-bounds read of 1 bytes at offset -1 of a buffer of 37 bytes"),
        ("write", 37, "out-of-bounds write of 1 bytes at offset 37"),
        ("write", -1, "out-of-bounds write of 1 bytes at offset -1"),
        ("write", 1 << 50, "out-of-bounds write"),
        ("read_vector", 32, "out-of-bounds read"),
        ("write_vector", 32, "out-of-bounds write"),
        ("copy", 38, "out-of-bounds read"),
        ("clear", 38, "out-of-bounds write"),
        ("read_shared", 200, "out-of-bounds read .* of shared memory"),
        ("read_vector", 4, "misaligned access on line .* 4 past a multiple of 16"),
        ("write_vector", 8, "misaligned access.* 8 past a multiple of 16"),
        ("divide", 0, "division by zero"),
        ("divergent_shuffle", 16, "divergent shuffle .* thread 16 has returned"),
        ("divergent_barrier", 5, "divergent barrier .* thread 5 has returned"),
        ("divergent_barrier", 64, "divergent barrier .* thread 64 has returned"),
        ("two_barriers", 64, "divergent barrier .* thread 64 is at the barrier"),
        ("far_shuffle", 64, "reads lane 64"),
        ("read_after_write", 64, "race in shared memory"),
        ("write_after_read", 32, "race in shared memory"),
        ("count_together", 1, "the atomic addition of byte .* follows another thread's write"),
        ("count_together", 2, "the atomic addition of byte .* follows another thread's read"),
        ("count_wide", 4, "misaligned access.* 4 past a multiple of 8"),
        ("count_wide", 512, "out-of-bounds write of 8 bytes at offset 512"),
    ],
)
def test_undefined_behaviour_is_an_error_and_the_device_survives(sim, case, n, message):
    with pytest.raises(DeviceError, match=message):
        sim(case, n, threads=128)
    assert sim.device.fault is None
    assert sim("read", 36)[0] == 36


def test_a_buffer_that_the_arguments_do_not_name_is_out_of_bounds(sim):
    named, other = sim.device.allocate(64), sim.device.allocate(64)
    distance = other.address - named.address
    with pytest.raises(DeviceError, match="out-of-bounds write"):
        launch(sim.device, sim.program, 1, 1, list(CASES).index("write"), named, 0, distance)


def test_freed_memory_is_out_of_bounds(sim):
    address = sim.device.allocate(64).address
    with pytest.raises(DeviceError, match="out-of-bounds write"):
        launch(sim.device, sim.program, 1, 1, list(CASES).index("write"), address, 0, 0)


@pytest.mark.parametrize(
    ("blocks", "threads", "words", "message"),
    [(1, 1, 3, "has 32 bytes.* has 24"), (1, 1025, 4, "no GPU"), (1 << 24, 256, 4, "no GPU")],
)
def test_impossible_launches_are_refused(sim, blocks, threads, words, message):
    with pytest.raises(DeviceError, match=message):
        launch(sim.device, sim.program, blocks, threads, *[0] * words)
