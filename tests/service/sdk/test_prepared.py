"""Prepared batches, as callers meet them."""

import asyncio
import re

import numpy as np
import pytest

from kernelserve import AsyncClient, Description, InvalidRequest, LimitExceeded, NotFound, lazy
from tests.service.support import assert_error, data, metric, post, request

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def adding(ks, constant):
    batch = ks.batch()
    return batch.prepare(batch.map(batch.input(X.shape) + lazy(constant)))


def test_an_input_is_any_kind_of_tensor_and_outputs_are_arranged_as_by_run(cpu_ks):
    batch = cpu_ks.batch()
    x, unused = batch.input(X.shape), batch.input((), "int8")
    assert (x.T.shape, unused.dtype) == ((3, 2), np.int8)
    step = batch.prepare(batch.map(x.T, "neg"), batch.describe(x))
    remote = cpu_ks.put(X)
    for given in (
        X,
        np.asfortranarray(X),
        remote,
        cpu_ks.put(X.T).T,
        (remote + X.max().item()) - 5,
    ):
        y, description = step(given, np.int8(0))
        assert (y.tolist(), type(description), description.max) == ((-X.T).tolist(), Description, 5)


def test_a_torch_input_gives_torch_outputs(cpu_ks):
    torch = pytest.importorskip("torch")
    step = adding(cpu_ks, X)
    assert [type(step(x)[0]) for x in (torch.ones(2, 3), X)] == [torch.Tensor, np.ndarray]


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([X.T], "is float32 [3, 2], but the batch was prepared for float32 [2, 3]"),
        ([X[0]], "is float32 [3], but"),
        ([X.astype("f8")], "is float64 [2, 3], but"),
        ([], "has 1 inputs, but was given 0"),
        ([X, X], "was given 2"),
        ([None], "expected an array"),
    ],
)
def test_a_wrong_input_is_refused(cpu_ks, inputs, cause):
    step = adding(cpu_ks, X)
    with pytest.raises(InvalidRequest, match=re.escape(cause)):
        step(*inputs)
    assert np.array_equal(step(X)[0], X + X)


def test_mistakes_show_before_any_call(cpu_ks):
    batch, other = cpu_ks.batch(), cpu_ks.batch()
    x, _ = batch.input(X.shape), other.input(X.shape)
    batch.reduce(x, "max", axes=5)
    for mistake, cause in [
        (batch.prepare, "step '0': axes"),
        (batch.run, "prepare it"),
        (lambda: batch.prepare(x), "is an input"),
        (lambda: other.map(x), "not an output of this batch"),
        (lambda: batch.input((-1, 3)), "negative length"),
        (lambda: batch.input((3,), "complex64"), "dtype"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            mistake()


def test_it_does_not_outlive_a_resident_tensor_or_keep_one_alive(cpu_ks):
    with cpu_ks.put(X) as remote:
        step = adding(cpu_ks, remote)
        assert np.array_equal(step(X)[0], X + X)
    with pytest.raises(NotFound, match="was freed"):
        step(X)


def test_it_is_awaited_too(cpu_url):
    async def main():
        async with AsyncClient(cpu_url) as ks:
            step = await adding(ks, X)
            return await asyncio.gather(*(step(X * n) for n in range(8)))

    assert np.array_equal(asyncio.run(main()), [[X * (n + 1)] for n in range(8)])


def test_it_is_prepared_again_as_it_first_was_after_an_eviction_or_a_restart(start_server):
    limits = {"max_prepared_batches": 2, "max_prepared_bytes": "1MiB", "max_inflight_bytes": "4MiB"}
    server, constant = start_server(**limits), X.copy()
    with server.client() as ks:
        steps = []
        for _ in range(3):
            constant += 1
            steps.append(adding(ks, constant))

        def check():
            assert np.array_equal([step(X)[0] for step in steps], [2 * X + n for n in (1, 2, 3)])

        check()
        assert metric(server, "prepared_batches") == 2
        with pytest.raises(LimitExceeded, match="--max-prepared-bytes"):
            adding(ks, np.zeros((1 << 16, 2, 3), np.float32))
        halves = [ks.put(np.full(3 << 18, value, np.float32)) for value in (1, 2)]
        batch = ks.batch()
        total = batch.reduce(batch.input(3 << 18) + batch.input(3 << 18), "max")
        assert batch.prepare(total)(*halves) == (3,)  # Resident inputs need none of the budget.
        server.stop()
        server = start_server(port=server.port)
        check()
        check()
    assert metric(server, "requests_total", route="/v1/prepared/{id}", status="204") == 3


def test_over_plain_http(server):
    url = f"{server.url}/v1/prepared/sums"
    call = {"inputs": {"a": [[1, 2], [3, 4]]}}
    assert_error(post(url, json=call), 404, "not_prepared", "sums")
    batch = {
        "placeholders": {"a": {"shape": [2, 2], "dtype": "float64"}},
        "steps": [{"operation": "reduce", "x": {"ref": "a"}, "op": "add", "axes": 0}],
    }
    assert request("PUT", url, json=batch).status_code == 204
    assert data(reply := post(url, json=call), "0.y") == [4, 6]
    assert reply.json()["run"]["instance"] == "prepared"
    for wrong, cause in [({}, "required"), ({"b": [1]}, "'b'"), ({"a": {"ref": "b"}}, "ref")]:
        assert_error(post(url, json={"inputs": wrong}), 422, "invalid_request", cause)
    assert_error(request("PUT", url, json=batch | call), 422, "invalid_request", "also the name")
    assert_error(request("PUT", f"{url}!", json=batch), 422, "invalid_request", "an id has")
