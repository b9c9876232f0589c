"""What planning costs the event loop and the host's memory."""

import gc
import threading
import tracemalloc
import weakref
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from kernelserve import BatchRequest, LimitExceeded
from kernelserve_api.requests import ProfileRequest
from kernelserve_kernels.engine import Engine, builder
from kernelserve_service.node import planning
from kernelserve_service.node.job import CallerGone, Job
from tests.unit.paper import Caller, PaperDevice, forever, until

SHAPE = [3] + [2] * 11
X = np.ones(SHAPE, np.float32)


def tangled(seed):
    """A view that no strides describe: each pair of transforms adds a stage."""
    orders = (np.random.default_rng([seed, at]).permutation(12).tolist() for at in range(32))
    return [each for order in orders for each in ({"permute": order}, {"reshape": SHAPE})]


def batch(steps, step, inputs=None):
    common = {"operation": "layernorm", "x": {"ref": "x"}}
    return BatchRequest(inputs={"x": X} | (inputs or {}), steps=[common | step(n) for n in steps])


def viewing(seed):
    return {"x": {"ref": "x", "view": tangled(seed)}}


def powers(first):
    return [{"fn": "pow", "exponent": first + at / 64} for at in range(64)]


def nested(first):
    x = {"ref": "x"}
    for at in range(256):
        x = {"fn": "pow", "args": [x, first + at / 256]}
    return x


COSTLY = {
    "steps": lambda: batch(range(100), lambda n: {"name": f"{n:0100}", "stats": True}),
    "plans": lambda: batch(range(50), lambda n: {"epsilon": n + 1}),
    "views": lambda: batch(range(3), viewing),
    "chains": lambda: batch(range(10), lambda n: {"post": powers(n)}),
    "one chain": lambda: batch(range(10), lambda n: {"post": powers(0)}),
    "expressions": lambda: batch(range(3), lambda n: {"x": nested(n)}),
    "inputs": lambda: batch([0], lambda n: {}, {str(n): np.ones(1) for n in range(1000)}),
}


@pytest.mark.parametrize("request_of", COSTLY.values(), ids=COSTLY)
def test_a_graph_knows_the_memory_that_it_takes(request_of):
    first, engine = (Engine(PaperDevice(1, 1 << 30), None) for _ in range(2))
    first.prepare(request_of())  # Whatever is made only once is not the graph's.
    tracemalloc.start()
    try:
        graph = engine.prepare(request_of()).graph
        gc.collect()
        taken, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert taken <= graph.nbytes <= 4 * taken


def test_the_caches_are_bounded_by_their_bytes(monkeypatch):
    monkeypatch.setattr(builder, "CACHE_BYTES", 1 << 20)
    engine = Engine(PaperDevice(1, 1 << 30), None)
    for seed in range(12):
        engine.prepare(batch([seed], viewing))
    for cache in (engine.graph_cache.graphs, engine.graph_cache.routines):
        assert 1 << 19 < sum(each.nbytes for each in cache.values()) <= 1 << 20


@pytest.fixture
def slow_planner(monkeypatch):
    """Each checkpoint comes a millisecond after the last."""
    monkeypatch.setattr(planning, "time", SimpleNamespace(thread_time=count(1, 1e-3).__next__))


@pytest.mark.parametrize(("views", "threads"), [(0, 1), (1, 2), (8, 3)])
def test_planning_moves_on_as_it_grows(on_node, slow_planner, views, threads):
    request = batch(range(views or 1), viewing if views else lambda n: {})
    attempts = []

    async def test(node, device):
        def prepare(checkpoint):
            attempts.append(threading.current_thread())
            return node.engine.prepare(request, checkpoint=checkpoint)

        job = Job(SimpleNamespace(has_left=False, departure=forever))
        assert len((await node.scheduler.plan(job, prepare)).graph.steps) == len(request.steps)

    on_node(test)
    assert len(set(attempts)) == len(attempts) == threads
    assert attempts[0] is threading.main_thread()


def test_planning_stops_when_its_caller_leaves(on_node, slow_planner):
    async def test(node, device):
        class Impatient:
            departure = staticmethod(forever)
            has_left = property(lambda _: len(node.engine.graph_cache.routines) > 0)

        with pytest.raises(CallerGone):
            await node.scheduler.plan(
                Job(Impatient()), partial(node.engine.prepare, COSTLY["views"]())
            )
        assert len(node.engine.graph_cache.routines) == 1

    on_node(test)


def test_a_plan_is_refused_as_soon_as_it_is_too_large(on_node):
    async def test(node, device):
        with pytest.raises(LimitExceeded, match="--max-plan-bytes"):
            await Caller(node, COSTLY["plans"]()).reply
        assert len(node.engine.graph_cache.routines) < 10

    on_node(test, max_plan_bytes=32 << 10)


def test_a_tangled_view_makes_a_job_long_though_its_bytes_are_few():
    device = PaperDevice(1, 1 << 30)
    device.slice_effort = 100 * X.nbytes
    engine = Engine(device, None)
    assert not engine.prepare(batch([0], lambda n: {})).is_long
    assert engine.prepare(batch([0], viewing)).is_long


def test_a_profile_s_plans_are_limited_too(on_node):
    async def test(node, device):
        request = ProfileRequest(operation="reduce", shape=(300, 2000), fields={"op": "max"})
        with pytest.raises(LimitExceeded, match="--max-plan-bytes"):
            await Caller(node, request).reply

    on_node(test, max_plan_bytes=16 << 10)


@pytest.mark.usefixtures("no_collector")
def test_starting_again_leaves_no_tensor_for_the_garbage_collector(on_node, slow_planner):
    async def test(node, device):
        request = batch(range(8), viewing, {"own": np.ones(1)})
        watched = weakref.ref(request.inputs["own"].source)
        await node.scheduler.prepare(
            Job(SimpleNamespace(has_left=False, departure=forever)), request
        )
        del request
        await until(lambda: watched() is None)

    on_node(test)
