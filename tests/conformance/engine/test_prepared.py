"""A prepared batch gives the bits of the same batch run once, whether or not it is replayed."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kernelserve import RemoteTensor, lazy
from kernelserve_api.operands import Operand
from kernelserve_api.requests.prepared import PrepareRequest
from kernelserve_kernels.devices.base import Recording
from tests.conformance.engine.checks import assert_same_bits

SHAPE = (4, 96)


def random_steps(batch, tensors, constants, seed):
    """Adds steps that read any earlier tensor, and gives some of their outputs."""
    rng, made = np.random.default_rng(seed), []
    for _ in range(rng.choice([1, 3, 12, 30])):
        a, b = (tensors[at] for at in rng.integers(len(tensors), size=2))
        match rng.integers(4):
            case 0:
                y = batch.layernorm(a, constants[rng.integers(2)])
            case 1:
                y = batch.map(lazy(a) + b)
            case 2:
                y = batch.map(a, "neg")
            case _:
                made.append(batch.reduce(a, "max", axes=1))
                continue
        tensors, made = [*tensors, y], [*made, y]
    return [made[at] for at in sorted({len(made) - 1, *rng.integers(len(made), size=3)})]


@pytest.mark.parametrize("seed", range(6))
def test_random_batches(node, seed):
    rng = np.random.default_rng(seed)
    gamma = rng.normal(size=SHAPE[1]).astype(np.float32)
    constants, batch = [gamma, node.put(-gamma)], node.batch()
    wanted = random_steps(batch, [batch.input(SHAPE), batch.input(SHAPE)], constants, seed)
    step = batch.prepare(*wanted, keep=wanted[: seed % 3])

    def check(call):
        arrays = list(np.random.default_rng(call).normal(size=(2, *SHAPE)).astype(np.float32))
        found = step(arrays[0], node.put(arrays[1]) if call % 4 == 3 else arrays[1])
        once = node.batch()
        expected = once.run(*random_steps(once, arrays, constants, seed))
        assert sum(isinstance(y, RemoteTensor) for y in found) == len(wanted[: seed % 3])
        return found, expected

    with ThreadPoolExecutor(3) as callers:
        results = [*map(check, range(6)), *callers.map(check, range(6, 12))]
    # Only now, when later calls have had their chance to spoil them.
    for found, expected in results:
        for y, right in zip(found, expected, strict=True):
            assert_same_bits(np.asarray(y), right)


def test_a_loop_is_recorded_once_and_then_submitted_as_one_step(engine, monkeypatch):
    steps = [
        {"operation": "map", "x": {"ref": f"{n - 1}.y" if n else "x"}, "steps": "neg"}
        for n in range(9)
    ]
    request = PrepareRequest(placeholders={"x": {"shape": SHAPE}}, steps=steps)
    batch, submit, submitted = engine.prepare_for_reuse(request, None), engine.device.submit, []
    monkeypatch.setattr(
        engine.device, "submit", lambda work: submitted.extend(work.steps) or submit(work)
    )
    for value in range(5):
        x = np.full(SHAPE, value, np.float32)
        assert_same_bits(batch.bind({"x": Operand(x)}, None).finish().fetched["8.y"], -x)
    first, recording, *later = submitted
    assert (type(first), type(recording), len(recording)) == (list, Recording, 9)
    assert [each is recording for each in later] == [True] * 3
