"""Which work may run on the event loop."""

import threading
from types import SimpleNamespace

import pytest

from kernelserve_service.node import worker as module
from tests.service.support import KIB, MIB


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def worker(clock):
    worker = module.DeviceWorker(timeout_s=10)
    yield worker
    worker.close()


def taking(clock, seconds, then=lambda: None):
    def work():
        clock.now += seconds
        return then()

    return work


def test_only_small_work_that_has_proved_quick_runs_in_place(worker, clock):
    assert not worker.should_run_in_place(KIB)
    for size in [KIB, 64 * MIB] * 20:
        worker.run(taking(clock, 1e-4), size)
    assert worker.should_run_in_place(KIB)
    assert not worker.should_run_in_place(MIB)
    assert not worker.should_run_in_place(64 * MIB)

    gate = threading.Event()
    worker.submit(gate.wait, MIB)
    passes_the_queue = worker.should_run_in_place(KIB)
    gate.set()
    assert not passes_the_queue


def test_one_slow_job_sends_its_size_back_to_the_thread(worker, clock):
    for seconds in [*[1e-4] * 20, 0.01]:
        worker.run(taking(clock, seconds), KIB)
    assert not worker.should_run_in_place(KIB)


@pytest.mark.parametrize(
    ("seconds", "gib", "is_hung"), [(9, 0, False), (11, 1, True), (39, 4, False), (41, 4, True)]
)
def test_the_time_allowed_grows_with_the_work(worker, clock, seconds, gib, is_hung):
    assert worker.run(taking(clock, seconds, lambda: worker.is_hung), gib << 30) is is_hung
    assert not worker.is_hung
