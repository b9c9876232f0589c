"""Which work may run on the event loop, and when it has hung."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

from kernelserve import BatchRequest, MapRequest, ReduceRequest
from kernelserve_api.requests.uploads import UploadRequest
from kernelserve_service.node import uploads
from kernelserve_service.node.job import Job
from kernelserve_service.node.worker import DeviceWorker, Load
from tests.service.support import KIB, MIB, broadcast
from tests.unit.paper import Caller, PaperDevice, forever


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def worker(clock):
    worker = DeviceWorker(lanes=3, timeout_s=10, clock=lambda: clock.now)
    yield worker
    worker.close()


def taking(clock, seconds, then=lambda: None):
    def work():
        clock.now += seconds
        return then()

    return work


def test_only_small_work_that_has_proved_quick_runs_in_place(worker, clock):
    assert not worker.should_run_in_place(Load(KIB))
    for size in [KIB, 64 * MIB] * 20:
        worker.run(taking(clock, 1e-4), Load(size))
    assert worker.should_run_in_place(Load(KIB))
    assert not worker.should_run_in_place(Load(KIB, is_exclusive=True))
    assert not worker.should_run_in_place(Load(MIB))
    assert not worker.should_run_in_place(Load(64 * MIB))

    gate = threading.Event()
    worker.submit(gate.wait, Load(MIB))
    passes_the_queue = worker.should_run_in_place(Load(KIB))
    gate.set()
    assert not passes_the_queue


@pytest.mark.parametrize(("seconds", "in_place"), [(0.004, True), (0.006, False)])
def test_a_caller_that_is_alone_copies_for_longer_in_place(worker, clock, seconds, in_place):
    load = Load(128 * MIB, is_alone=True)
    for _ in range(20):
        worker.run(taking(clock, seconds), load)
    assert worker.should_run_in_place(load) is in_place
    assert not worker.should_run_in_place(load._replace(is_alone=False))
    assert not worker.should_run_in_place(load._replace(is_large=True))


@pytest.fixture
def on_the_loop(monkeypatch):
    """For each submission to a paper MI300X, on which no time passes: whether the loop made it."""
    noted, submit = [], PaperDevice.submit

    def noting(device, submission):
        noted.append(threading.current_thread() is threading.main_thread())
        device.permits.release()
        return submit(device, submission)

    monkeypatch.setattr(PaperDevice, "slice_effort", 304 * 256 * MIB)
    monkeypatch.setattr(PaperDevice, "submit", noting)
    return noted


def test_a_fast_device_reads_more_in_place_once_that_very_work_has_proved_quick(
    on_node, on_the_loop
):
    def summing(*shape):
        return ReduceRequest(x=broadcast(*shape), op="sum", axes=-1)

    async def test(node, device):
        for request in [summing(4 * KIB, 4 * KIB)] * 20 + [summing(4 * KIB, 4 * KIB + 4)]:
            await Caller(node, request).reply
        assert on_the_loop[-2:] == [True, False]
        on_the_loop.clear()
        for _ in range(20):
            await Caller(node, summing(4 * KIB, 64 * KIB)).reply
        assert on_the_loop == [False] * 20

    on_node(test)


@pytest.mark.parametrize(("nbytes", "in_place"), [(KIB, True), (9 * MIB, False)])
def test_a_fast_device_copies_no_more_in_place(on_node, on_the_loop, nbytes, in_place):
    x = np.zeros(nbytes, np.uint8)

    async def test(node, device):
        for _ in range(20):
            await Caller(node, MapRequest(x=x, steps="neg")).reply
        assert on_the_loop[-1] is in_place

        job = Job(SimpleNamespace(has_left=False, departure=forever))
        with node.scheduler.hosting(job):
            begun = await uploads.begin(node, job, UploadRequest(shape=(20, nbytes), dtype=x.dtype))
            for part in range(20):
                await uploads.write(node, job, node.store.upload(begun.id), part * nbytes, x)
        node.store.free(begun.id)
        assert on_the_loop[-1] is in_place

    on_node(test)


@pytest.mark.parametrize(("turns", "in_place"), [(1, True), (20, False)])
def test_a_caller_that_is_alone_has_only_a_job_of_one_turn_run_in_place(
    on_node, on_the_loop, turns, in_place
):
    # No step can use another's memory, so each starts a section.
    inputs = [broadcast(9 * MIB // 4 + KIB * at) for at in range(turns)]
    steps = [
        {"operation": "map", "name": f"s{at}", "x": x, "steps": "neg"}
        for at, x in enumerate(inputs)
    ]

    async def test(node, device):
        for _ in range(8):
            on_the_loop.clear()
            caller = Caller(node, BatchRequest(steps=steps, outputs=[f"s{turns - 1}.y"]))
            caller.job.is_alone = True
            await caller.reply
        assert on_the_loop == [in_place] * turns

    on_node(test)


def test_one_slow_job_sends_its_size_back_to_the_thread(worker, clock):
    for seconds in [*[1e-4] * 20, 0.01]:
        worker.run(taking(clock, seconds), Load(KIB))
    assert not worker.should_run_in_place(Load(KIB))


@pytest.mark.parametrize(
    ("steps", "seconds", "in_place"),
    [(1, 0.002, False), (100, 0.002, True), (100, 0.005, False), (129, 0, False)],
)
def test_a_batch_is_allowed_the_time_of_its_launches(worker, clock, steps, seconds, in_place):
    for _ in range(20):
        worker.run(taking(clock, seconds), Load(KIB, steps))
    assert worker.should_run_in_place(Load(KIB, steps)) is in_place


@pytest.mark.parametrize(
    ("seconds", "gib", "is_hung"), [(9, 0, False), (11, 1, True), (39, 4, False), (41, 4, True)]
)
def test_the_time_allowed_grows_with_the_work(worker, clock, seconds, gib, is_hung):
    assert worker.run(taking(clock, seconds, lambda: worker.is_hung), Load(gib << 30)) is is_hung
    assert not worker.is_hung


class Turn:
    """Work that has started on a lane, and lasts until `end`."""

    has_ended = False

    def __init__(self, worker, gib=0):
        started, self._ending = threading.Event(), threading.Event()
        self._future = worker.submit(
            lambda: (started.set(), self._ending.wait(30)), Load(gib << 30)
        )
        assert started.wait(30)

    def end(self):
        self.has_ended = True
        self._ending.set()
        self._future.result()


@pytest.mark.parametrize("long_one_is_older", [True, False])
def test_waiting_behind_a_long_job_is_no_hang(worker, clock, long_one_is_older):
    turns = [Turn(worker, gib) for gib in ([4, 0] if long_one_is_older else [0, 4])]
    long, short = turns if long_one_is_older else reversed(turns)
    clock.now = 39
    assert not worker.is_hung
    long.end()
    assert not worker.is_hung
    clock.now = 50
    assert worker.is_hung
    short.end()


def test_copies_that_pass_a_hung_kernel_do_not_hide_it(worker, clock):
    stuck = Turn(worker)
    for clock.now in range(12):
        Turn(worker).end()
    assert worker.is_hung
    stuck.end()


def test_exclusive_work_has_the_device_to_itself(worker):
    order, measuring = [], threading.Event()
    before = Turn(worker)

    def measure():
        measuring.set()
        order.append(("measured", before.has_ended))

    measured = worker.submit(measure, Load(0, is_exclusive=True))
    measuring.wait(0.05)  # time to start too early, if it could
    before.end()
    measured.result()
    assert order == [("measured", True)]
