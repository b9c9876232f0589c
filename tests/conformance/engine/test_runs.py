"""Batches, summaries, and how runs use memory and threads."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kernelserve import InvalidRequest, MapRequest
from kernelserve_api.operands import Operand
from kernelserve_api.requests import BatchRequest
from kernelserve_api.views import parse_view
from kernelserve_kernels.engine import Engine, builder, graph
from kernelserve_kernels.engine.graph import IDLE_BYTES
from tests.conformance.devices.kernels import fetch
from tests.conformance.engine.checks import assert_same_bits
from tests.service.support import post

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def negate(name, source, **tensor):
    return {"name": name, "operation": "map", "x": {"ref": source, **tensor}, "steps": ["neg"]}


def test_steps_read_inputs_and_earlier_outputs_through_views(cpu_ks):
    with cpu_ks.put(X) as resident:
        result = cpu_ks.run(
            BatchRequest(
                inputs={"a": resident.T, "unused": X},
                steps=[
                    negate("first", "a", view=[{"slice": [{"start": 1}]}]),
                    negate("second", "first.y", view=[{"permute": [1, 0]}]),
                    negate("third", "first.y"),
                ],
                outputs=["second.y", "third.y"],
                keep=["first.y"],
            )
        )
    assert list(result.runs) == ["first", "second", "third"]
    assert_same_bits(result.outputs["second.y"], X[:, 1:])
    assert_same_bits(result.outputs["third.y"], X.T[1:])
    assert_same_bits(result.outputs["first.y"].numpy(), -X.T[1:])


def test_a_bad_step_is_named_before_any_step_is_compiled(engine):
    bad = {"name": "bad", "operation": "reduce", "x": {"ref": "good.y"}, "op": "add", "axes": 2}
    with pytest.raises(InvalidRequest, match=r"step 'bad'.*axis 2") as refusal:
        engine.prepare(BatchRequest(inputs={"a": X}, steps=[negate("good", "a"), bad]))
    assert (refusal.value.step, refusal.value.field) == ("bad", "axes")
    assert not any(engine.cache.counts.values())


def test_a_resident_tensor_must_be_what_the_request_says(cpu_ks, cpu_url):
    with cpu_ks.put(X) as tensor:
        x = {"id": tensor.id, "dtype": "float64", "shape": [3, 4]}
        reply = post(f"{cpu_url}/v1/reduce", json={"x": x, "op": "add"})
    assert (reply.status_code, reply.json()["field"]) == (422, "x")
    assert "float64, but the tensor's is float32" in reply.json()["error"]


def test_intermediates_are_freed_as_soon_as_they_are_dead(engine, monkeypatch):
    x = np.ones(IDLE_BYTES // 2, np.float32)
    steps = [negate(f"s{n}", f"s{n - 1}.y" if n else "a") for n in range(20)]
    run = engine.prepare(BatchRequest(inputs={"a": x}, steps=steps))
    used, submit = [], engine.device.submit

    def measured(submission):
        used.append(engine.device.describe()["memory_used_bytes"])
        return submit(submission)

    monkeypatch.setattr(engine.device, "submit", measured)
    (y,) = run.finish().fetched.values()
    assert_same_bits(y, x)
    assert run.graph.peak_bytes == 2 * x.nbytes
    assert x.nbytes < max(used) < 3 * x.nbytes


@pytest.mark.parametrize("idle_bytes", [0, 4096, IDLE_BYTES])
def test_random_batches_equal_their_steps_run_one_by_one(
    device, cache_dir, monkeypatch, idle_bytes
):
    """However the batch is sliced, and whichever tensors share memory."""
    monkeypatch.setattr(graph, "IDLE_BYTES", idle_bytes)
    engine, rng = Engine.open(device, cache_dir), np.random.default_rng(idle_bytes)
    for _ in range(10):
        inputs = {f"in{n}": rng.random(256 * (1 + n % 2), np.float32) for n in range(4)}
        known, steps = dict(inputs), []
        for name in map(str, range(24)):
            source = rng.choice(list(known))
            width = int(rng.choice([0, 0, 256]))
            steps.append(negate(name, source, view=[{"pad": {"widths": [[0, width]]}}]))
            known[f"{name}.y"] = -np.pad(known[source], (0, width))
        wanted = rng.choice(list(known)[4:], 3, replace=False).tolist()
        outcome = engine.prepare(BatchRequest(inputs=inputs, steps=steps, outputs=wanted)).finish()
        assert list(outcome.runs) == [step["name"] for step in steps]
        for name in wanted:
            assert_same_bits(outcome.fetched[name], known[name])
    engine.close()


@pytest.mark.parametrize("view", [[], [{"reshape": [-1]}]])
def test_a_kept_tensor_never_shares_the_memory_of_its_request(engine, view):
    body = engine.device.host_buffer(4096).view(np.float32)
    body[:] = 1
    kept = engine.prepare_copy(Operand(body, parse_view(view)), keep=True).finish().kept["x"]
    body[:] = 2
    assert (fetch(engine.device, kept.memory, np.float32) == 1).all()


def test_a_batch_compiles_each_of_its_kernels_once(start_server, tmp_path):
    """Its reply, of many small outputs and a large one, also takes both ways to the socket."""
    large, small = np.arange(50_000, dtype=np.float32), np.arange(100 * 300.0).reshape(100, 300)
    with start_server(cache_dir=tmp_path).client() as ks:
        batch = ks.batch()
        outputs = batch.run(*[batch.map(x, ["neg"]) for x in (large, *small)])
    assert_same_bits(outputs[0], -large)
    assert_same_bits(np.stack(outputs[1:]), -small)
    assert [run.cache for run in batch.runs.values()] == ["compiled"] * 2 + ["memory"] * 99


def test_a_run_is_cold_until_its_kernels_are_loaded(engine):
    run = engine.prepare(MapRequest(x=X, steps=["neg"]))
    assert run.programs.hold(run.graph.kernels)
    assert run.finish().runs["map"]["cache"] != "memory"
    again = engine.prepare(MapRequest(x=X + 1, steps=["neg"]))
    assert not again.programs.hold(again.graph.kernels)
    assert again.graph is run.graph
    assert again.finish().runs["map"]["cache"] == "memory"


def test_threads_share_a_bounded_cache_of_plans(engine, monkeypatch):
    monkeypatch.setattr(builder, "CACHE_BYTES", 32 << 10)
    engine = Engine(engine.device, None)

    def is_right(number):
        x = np.full(1 + number % 9, number, np.float32)
        y = engine.prepare(MapRequest(x=x, steps=["neg"])).finish().fetched["y"]
        return np.array_equal(y, -x)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(is_right, range(500)))
    assert 1 < len(engine.graph_cache.routines) < 9
    assert 1 < len(engine.graph_cache.graphs) < 9


def test_a_summary_skips_nan_and_shows_the_edges(node):
    x = np.arange(1000, dtype=np.float32).reshape(10, 100)
    x[0, 1] = x[5, 5] = np.nan
    with node.put(x) as tensor:
        summary, short = tensor.summary(), tensor[0, 1:2].summary()
    assert (summary.dtype, summary.shape) == ("float32", (10, 100))
    assert (summary.min, summary.max, summary.nan_count) == (0, 999, 2)
    assert summary.mean == pytest.approx(np.nanmean(x, dtype=float), rel=1e-12)
    assert "{0, nan, 2, ..., 997, 998, 999, }" in summary.text
    assert short.nan_count == 1
    assert all(map(math.isnan, (short.min, short.max, short.mean)))


def test_summaries_of_integers_indices_and_nothing(cpu_ks):
    wide = cpu_ks.put(np.array([2**62 + 1, -5])).summary()
    assert (wide.min, wide.max, wide.nan_count) == (-5, 2**62 + 1, 0)
    indices = cpu_ks.put(np.array([[3, -700], [9, 4]], np.int16)).T.summary()
    assert (indices.min, indices.max, indices.mean) == (-700, 9, -171)
    assert "{3, 9, -700, 4, }" in indices.text
    empty = cpu_ks.put(X[:0]).summary()
    assert (empty.shape, empty.min, empty.mean) == ((0, 4), None, None)
