"""Expressions and named tuples from the SDK, through a real service."""

import operator

import numpy as np
import pytest

from kernelserve import (
    BatchRequest,
    Comparison,
    Description,
    InvalidRequest,
    NotFound,
    lazy,
)
from tests.service.support import JSON, assert_error, data, post, request

X, Y = np.random.default_rng(0).normal(size=(2, 6, 8)).astype(np.float32)


def same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def test_resident_tensors_and_arrays_meet_in_an_expression(connect, cpu_url):
    ks = connect(cpu_url)
    a, b = ks.put(X), ks.put(Y)
    same(ks.reduce(abs(a - b), "max"), np.abs(X - Y).max())
    same(ks.map(X - lazy(b)), X - Y)
    for tensor in a, b:
        request("DELETE", f"{cpu_url}/v1/tensors/{tensor.id}").raise_for_status()
    with pytest.raises(NotFound):
        ks.map(a - b)


def test_put_stores_an_expression_as_its_outline_says(cpu_ks):
    e = lazy(X) > Y[0]
    with cpu_ks.put(e) as stored:
        assert (stored.dtype, stored.shape) == (e.dtype, e.shape)
        same(stored.numpy(), np.greater(X, Y[0]))


def test_steps_read_expressions_of_placeholders(cpu_ks):
    batch = cpu_ks.batch()
    difference = batch.map(lazy(X) - Y)
    again = batch.map(difference - lazy(Y))
    (got,) = batch.run(again)
    assert (again.dtype, again.shape) == (got.dtype, got.shape)
    same(got, X - Y - Y)


def test_an_input_of_a_batch_may_be_an_expression(cpu_ks):
    steps = [{"operation": "map", "x": {"fn": "sub", "args": [{"ref": "a"}, Y]}}]
    result = cpu_ks.run(BatchRequest(inputs={"a": lazy(X) - Y}, steps=steps))
    same(result.outputs["0.y"], X - Y - Y)


def test_the_longest_chain_runs_from_every_body(cpu_ks, cpu_url):
    e = lazy(np.zeros(3))
    for _ in range(256):
        e = e + 1
    batch = cpu_ks.batch()
    assert cpu_ks.map(e).tolist() == batch.run(batch.map(e))[0].tolist() == [256] * 3

    def sent(length, blanks=0):
        x = '{"fn":"add","args":[' * length + "[0,0,0]" + ",1]}" * length
        body = f'{{"x":{x}{" " * blanks}}}'
        return post(f"{cpu_url}/v1/map", content=body, headers={"content-type": JSON})

    for blanks in 0, 2 << 20:  # A child process reads the larger body.
        assert data(sent(256, blanks)) == [256] * 3
        for length in 257, 5000:
            refusal = assert_error(sent(length, blanks), 422, "invalid_request", "256 functions")
            assert refusal["field"] == "x"


def test_the_service_checks_what_the_sdk_cannot_know(cpu_ks):
    with cpu_ks.put(X) as a, pytest.raises(InvalidRequest, match=r"x\.args\[0\]: sub") as caught:
        cpu_ks.map(abs(lazy({"id": a.id}) - X.T))
    assert (caught.value.status, caught.value.field) == (422, "x")


def test_torch_tensors_in_an_expression_give_torch_outputs(cpu_ks):
    torch = pytest.importorskip("torch")
    x, batch = torch.from_numpy(X), cpu_ks.batch()
    (chained,) = batch.run(batch.map(Y - lazy(batch.map(lazy(x) - Y))))
    assert torch.equal(chained, torch.from_numpy(Y - (X - Y)))
    assert torch.equal(cpu_ks.map(x - lazy(Y)), torch.from_numpy(X - Y))
    assert all(operate(x, lazy(Y)).dtype == bool for operate in (operator.lt, operator.eq))
    with cpu_ks.put(Y) as remote:
        for pair in (remote, x), (x, remote):
            with pytest.raises(TypeError):
                operator.mul(*pair)


def test_named_tuples(connect, cpu_url):
    ks = connect(cpu_url)
    description, comparison = ks.describe(X), ks.compare(X, X)
    assert (type(description), description.max) == (Description, X.max())
    assert (type(comparison), comparison.mismatches) == (Comparison, 0)


def test_a_batch_gives_named_tuples_back(cpu_ks):
    batch = cpu_ks.batch()
    described = batch.describe(X)
    whole, top = batch.run(described, described.max)
    assert type(whole) is type(batch.run()) is Description
    assert whole.max == top == X.max()
