"""The speed tests and the burn-in, on GPUs that are only described and on a service that errs."""

import re
from dataclasses import asdict, replace
from itertools import cycle, islice
from types import SimpleNamespace

import pytest

from kernelserve import Client, RemoteTensor
from kernelserve_api.operands import Resident
from kernelserve_cli.check import burn_in, speed
from kernelserve_cli.check.probe import Probe
from kernelserve_cli.check.target import Target
from kernelserve_cli.fleet import Member
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.run import DeviceTensor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_service.settings import Settings

GIB = 1 << 30


@pytest.mark.parametrize(
    "facts",
    [
        Facts("cuda:0", "H100", "sm_90", 32, 132, 50 << 20, 79 * GIB),
        Facts("hip:0", "MI355X", "gfx950", 64, 256, 4 << 20, 288 * GIB),
        Facts("hip:0", "Radeon", "gfx1100", 32, 32, 2 << 20, 8 * GIB, units_per_processor=2),
    ],
    ids=lambda facts: facts.model,
)
def test_a_call_is_long_waits_once_and_keeps_within_the_default_limits(facts):
    quota, store, exercises = facts.memory_bytes // 2, {}, []
    count, tiles = burn_in.sizes(Target(None, asdict(facts), True, False), quota)
    nbytes = tiles * burn_in.TILE_BYTES
    for at, (operation, dtype) in enumerate(islice(cycle(burn_in.KINDS), count)):
        shape = (nbytes // dtype.itemsize // speed.ROW_LENGTH, speed.ROW_LENGTH)
        store |= {f"{name}{at}": DeviceTensor(None, dtype, shape) for name in "xy"}
        pair = (RemoteTensor(None, Resident(f"{name}{at}", dtype, shape)) for name in "xy")
        exercises.append(burn_in.Exercise(operation, *pair))
    request = burn_in.batch_of(list(islice(cycle(exercises), burn_in.RESULTS_PER_CALL)))
    device = SimpleNamespace(facts=facts, compiler=None, load=None, slice_effort=1)
    graph, limits = Engine(device, None).prepare(request, store.get).graph, Settings()

    assert nbytes > 16 * facts.cache_bytes
    assert quota / 3 < 2 * count * nbytes <= quota * 3 / 4
    assert len(graph.sections) == 1
    assert graph.held_bytes < 1.1 * nbytes < limits.max_inflight_bytes / 2
    assert 128 * nbytes <= graph.work_bytes <= limits.max_work_bytes


@pytest.fixture
def probe(cpu_url):
    with Client(cpu_url) as client:
        target = Target.of(client)
        target = replace(target, facts={**target.facts, "memory_bytes": 256 << 20})
        with Probe(target, "load") as probe:
            yield probe


@pytest.mark.parametrize(
    ("row", "fault"),
    [(0, "1 of 253,952 elements are wrong"), (70, "in 1 of its elements, the worst at [70, 9]")],
)
def test_a_first_result_is_checked_in_every_tile(row, fault, probe, monkeypatch):
    run = probe.run

    def spoilt(operation, **fields):
        result = run(operation, **fields)
        with result.outputs["y"] as right:
            y = right.numpy().copy()
        y[row, 9] += 0.01
        result.outputs["y"] = probe.client.put(y)
        return result

    monkeypatch.setattr(probe, "run", spoilt)
    next(burn_in.prepare(probe))
    assert fault in probe.findings.faults[0]


@pytest.mark.parametrize("direction", speed.TRANSFERS)
def test_a_gpu_s_transfers_take_the_time_that_the_node_gives(
    direction, probe, cpu_url, monkeypatch
):
    with_hook = speed._with_hook

    def retimed(stack, member, hook):
        def in_2_ms(reply):
            timing = reply.headers["server-timing"]
            reply.headers["server-timing"] = re.sub(r"(?<=transfer;dur=)[\d.]+", "2", timing)
            hook(reply)

        return with_hook(stack, member, in_2_ms)

    monkeypatch.setattr(speed, "_with_hook", retimed)
    probe.target.facts["name"] = "hip:0"
    rate = speed.TESTS[direction](probe, Member("hip:0", "one", cpu_url, ""))
    assert rate == pytest.approx((4 << 20) / 2e-3 / 1e9)
    assert (probe.findings.checks, probe.findings.faults) == (5, [])
