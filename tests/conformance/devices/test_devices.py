"""What every device promises. `tests/system/hip` runs this file again on its stand-in GPUs."""

import gc
import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from kernelserve_api.errors import DeviceError, OutOfMemory
from kernelserve_kernels.devices import open_device
from kernelserve_kernels.devices.base import Dispatch, Recording, Submission
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.jit.cache import KernelCache
from tests.conformance.devices.kernels import fetch, pack, put, run

APPEND_DIGIT = Kernel.of(str(Path(__file__).with_name("append_digit.hip")))


@pytest.fixture(scope="module")
def opened(device, cache_dir):
    opened = open_device(device, cache_dir)
    yield opened
    opened.close()
    assert opened.fault is None


@pytest.fixture(scope="module")
def cache(opened, cache_dir):
    return KernelCache(cache_dir, opened.compiler, opened.load)


def test_facts_are_filled_in(opened, device):
    facts = opened.facts
    assert facts.name in (device, f"{device}:0")
    assert facts.model.isprintable()
    assert facts.wave_size in (4, 8, 16, 32, 64)
    assert facts.compute_units >= 1
    assert 1 << 16 < facts.cache_bytes < facts.memory_bytes


@pytest.mark.parametrize("nbytes", [0, 1, 1000, (4 << 20) + 1, (13 << 20) + 5])
@pytest.mark.parametrize("source", ["own", "host buffer", "read-only"])
def test_bytes_survive_a_round_trip(opened, nbytes, source):
    expected = np.frombuffer(np.random.default_rng(nbytes).bytes(nbytes), np.uint8)
    data = expected if source == "read-only" else expected.copy()
    if source == "host buffer":
        buffer = opened.host_buffer(nbytes + 3)
        assert buffer.ctypes.data % 64 == 0
        data = np.frombuffer(memoryview(buffer)[3:], np.uint8)
        data[:] = expected
    memory = put(opened, data)
    if data.flags.writeable:
        data[:] = 0
    assert (memory.nbytes, memory.address % 16) == (nbytes, 0)
    assert np.array_equal(fetch(opened, memory), expected)
    third = nbytes // 3
    part = SimpleNamespace(address=memory.address + third, nbytes=third)
    assert np.array_equal(fetch(opened, part), expected[third : 2 * third])
    with pytest.raises(DeviceError, match="outside"):
        opened.submit(Submission(uploads=[(memory, np.zeros(nbytes + 1, np.uint8))]))


@pytest.mark.parametrize("seed", range(3))
def test_the_uploads_of_a_submission_do_not_spoil_each_other(opened, seed):
    rng = np.random.default_rng(seed)
    sizes = (2 ** rng.uniform(0, 17, 40)).astype(int).tolist()
    arrays = [np.frombuffer(rng.bytes(size), np.uint8) for size in sizes]
    memory = list(map(opened.allocate, sizes))
    done = opened.submit(Submission(list(zip(memory, arrays, strict=True)), (), memory)).wait()
    assert list(map(bytes, done.downloads)) == list(map(bytes, arrays))


def test_calls_run_in_order_and_each_block_once_for_many_callers(opened, cache):
    program, _ = cache.program(APPEND_DIGIT)

    def check(blocks):
        values = put(opened, np.zeros(blocks + 1, np.int64))
        time_ms = run(
            opened, *[Dispatch(program, blocks, 1, pack(values, digit)) for digit in (1, 2, 3)]
        )
        assert fetch(opened, values, np.int64).tolist() == [123] * blocks + [0]
        assert (time_ms > 0) == (blocks > 0)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(check, [0, 1, 2, 3, 7, 1000] * 20))


def test_a_long_batch_runs_whole(opened, cache):
    program, _ = cache.program(APPEND_DIGIT)
    values = put(opened, np.zeros(2000, np.int64))
    run(opened, *[Dispatch(program, 1, 1, pack(values.address + 8 * at, at)) for at in range(2000)])
    assert fetch(opened, values, np.int64).tolist() == list(range(2000))


def test_a_submission_uploads_runs_and_downloads_in_order_and_times_each_step(opened, cache):
    program, _ = cache.program(APPEND_DIGIT)
    values = opened.allocate(8 * 50)
    steps = [[Dispatch(program, 1, 1, pack(values.address + 8 * at, 7))] for at in range(50)]
    steps[20] = []
    sevens = Submission([(values, np.arange(50).view(np.uint8))], steps, [values])
    step_ms, (result,) = opened.submit(sevens).wait()
    assert result.view(np.int64).tolist() == [at if at == 20 else at * 10 + 7 for at in range(50)]
    assert [ms > 0 for ms in step_ms] == list(map(bool, steps))


def test_kernels_run_in_the_order_of_submission_whichever_is_awaited_first(opened, cache):
    program, _ = cache.program(APPEND_DIGIT)
    values, digits = put(opened, np.zeros(1, np.int64)), range(1, opened.lanes + 1)
    steps = ([Dispatch(program, 1, 1, pack(values, digit))] for digit in digits)
    tickets = [opened.submit(Submission(steps=[step])) for step in steps]
    for ticket in reversed(tickets):
        ticket.wait()
    assert str(fetch(opened, values, np.int64)[0]) == "".join(map(str, digits))


def test_a_recording_runs_nothing_at_first_and_all_each_time(opened, cache):
    program, _ = cache.program(APPEND_DIGIT)
    values = put(opened, np.zeros(2, np.int64))
    step = [Dispatch(program, blocks, 1, pack(values, blocks + 1)) for blocks in (2, 0, 1)]
    recording = opened.record(step)
    assert type(recording) is (list if opened.facts.name.startswith("sim") else Recording)
    step_ms, _ = opened.submit(Submission(steps=[recording] * 3)).wait()
    assert fetch(opened, values, np.int64).tolist() == [323232, 333]
    assert [ms > 0 for ms in step_ms] == [True] * 3


def test_registered_memory_is_a_source_and_a_landing(opened):
    for seed in range(3):  # Each may be mapped where the last one was.
        pages = opened.register(np.frombuffer(mmap.mmap(-1, 1 << 20), np.uint8))
        pages[:] = np.random.default_rng(seed).integers(0, 256, 1 << 20)
        source, landing, memory = pages[3:5003], pages[7001:12001], opened.allocate(5000)
        work = Submission([(memory, source)], [], [memory, memory], {1: landing})
        _, (apart, landed) = opened.submit(work).wait()
        assert landed is landing
        assert apart.tobytes() == landing.tobytes() == source.tobytes()


def test_memory_is_counted_and_reused(opened):
    gc.collect()  # or what earlier tests left could come back in the middle
    before = opened.describe()["memory_used_bytes"]
    memory = opened.allocate(3_000_000)
    address = memory.address
    assert opened.describe()["memory_used_bytes"] >= before + 3_000_000
    del memory
    assert opened.describe()["memory_used_bytes"] <= before
    assert opened.describe()["memory_pooled_bytes"] >= 3_000_000
    assert opened.allocate(3_000_000).address == address


@pytest.mark.parametrize("nbytes", [1 << 46, 1 << 70])
def test_too_much_memory_is_refused_and_the_device_works_on(opened, nbytes):
    for allocate in (opened.allocate, opened.host_buffer):
        with pytest.raises(OutOfMemory, match="cannot allocate"):
            allocate(nbytes)
    assert fetch(opened, put(opened, np.arange(3)), np.int64).tolist() == [0, 1, 2]


def test_a_compile_error_carries_the_log(opened):
    with pytest.raises(DeviceError, match=r"(?s)kernel\.\w+[:(]2\b.*undeclared_thing") as caught:
        opened.compiler.compile("\nint x = undeclared_thing;")
    assert caught.value.code == "compile_failed"


def test_a_binary_that_is_not_a_kernel_is_an_error(opened):
    with pytest.raises(DeviceError):
        opened.load(bytes(4096))


def test_a_closed_device_leaves_its_buffers_valid(device, cache_dir):
    opened = open_device(device, cache_dir)
    result = fetch(opened, put(opened, np.arange(100_000)), np.int64)
    opened.close()
    opened.close()
    assert opened.describe()["memory_pooled_bytes"] == 0
    assert result[-1] == 99_999
