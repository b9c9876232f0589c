"""Users' code. test_typing.py checks it with strict mypy, and runs it to see that types are true.

Strict mypy also reports a `type: ignore` that is not needed, so each marks a mistake that it finds.
"""

from collections.abc import Callable
from typing import Any, assert_type

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import kernelserve.torch as kt
from kernelserve import (
    AsyncClient,
    AsyncRemoteTensor,
    Client,
    Comparison,
    Description,
    Expression,
    Launch,
    Out,
    Placeholder,
    Program,
    ReduceRequest,
    ReduceTensorIndices,
    RemoteTensor,
    Result,
    lazy,
)

Array = NDArray[Any]
Remote = RemoteTensor

x = np.ones((2, 4), np.float32)
row = np.ones(4, np.float32)
t = torch.ones(2, 4)


def arrays(ks: Client) -> None:
    assert_type(ks.layernorm(x), Array)
    assert_type(ks.layernorm(x=[[1.0, 2.0]], axes=-1, fast=True), Array)
    assert_type(ks.layernorm(x, row, row, stats=False, residual=None, keep=False), Array)
    assert_type(ks.layernorm(x, stats=None, keep=None, fast=None), Array)
    assert_type(ks.reduce(x, "max", indices=None, keepdims=None, alpha=None), Array)
    assert_type(ks.layernorm(x, residual=x), tuple[Array, Array])
    assert_type(ks.layernorm(x, quantize=np.dtype("int8")), tuple[Array, Array])
    assert_type(ks.layernorm(x, stats=True), tuple[Array, Array, Array])
    assert_type(
        ks.layernorm(x, stats=True, residual=x, quantize={"out_dtype": "int8"}),
        tuple[Array, Array, Array, Array, Array],
    )
    assert_type(ks.rmsnorm(x, stats=True), tuple[Array, Array])
    assert_type(ks.groupnorm(x, 2), Array)
    assert_type(ks.softmax(x, post=["sqrt"]), Array)
    assert_type(ks.reduce(x, "max", indices="no_indices"), Array)
    assert_type(ks.reduce(x, "max", indices="flattened_indices"), tuple[Array, Array])
    assert_type(
        ks.reduce(x, "max", indices=ReduceTensorIndices.FLATTENED_INDICES), tuple[Array, Array]
    )
    assert_type(ks.map(x), Array)
    assert_type(ks.map(x, ["cos", {"fn": "pow", "base": 2}]), Array)
    assert_type(ks.map(x, "sincos"), tuple[Array, Array])
    assert_type(ks.histogram(x, 4), tuple[Array, Array])
    assert_type(ks.quantize(x, "int8"), tuple[Array, Array])
    assert_type(ks.batchnorm(x), Array)
    assert_type(ks.batchnorm(x, None, None, row, row), tuple[Array, Array, Array])
    assert_type(ks.batchnorm(x, running_mean=row, running_var=row, training=False), Array)
    assert_type(ks.layernorm_backward(x, x), tuple[Array, Array, Array])


def torch_tensors(ks: Client) -> None:
    assert_type(ks.layernorm(t), Tensor)
    assert_type(ks.layernorm(x, t[0]), Array)
    assert_type(ks.softmax(torch.nn.Parameter(t, requires_grad=False)), Tensor)
    assert_type(ks.rmsnorm(t, residual=x), tuple[Tensor, Tensor])
    assert_type(kt.softmax(ks, t), Tensor)
    assert_type(kt.layernorm(ks, t), Tensor)
    assert_type(kt.rmsnorm(ks, t, stats=True, residual=t), tuple[Tensor, Tensor, Tensor])
    assert_type(kt.batchnorm(ks, t, None, None, torch.zeros(4), torch.ones(4)), Tensor)


def remote_tensors(ks: Client) -> None:
    a = assert_type(ks.put(t), Remote)
    assert_type(a.T[0].numpy(), Array)
    assert_type(ks.layernorm(a), Array)
    assert_type(ks.layernorm(t, keep=True), Remote)
    assert_type(ks.layernorm(a, stats=True, keep=True), tuple[Remote, Remote, Remote])
    assert_type(ks.tensors()["tensors"][0]["bytes"], int)


def expressions(ks: Client) -> None:
    a = ks.put(x)
    assert_type(ks.reduce(assert_type(abs(a - 2 * a) > 1, Expression), "max"), Array)
    assert_type(ks.map(-lazy(t).astype("float64") + x), Tensor)
    assert_type(ks.map(lazy(x) * t), Tensor)
    assert_type(ks.map(a + lazy(t)), Tensor)
    assert_type(ks.map(lazy(t) + 1, keep=True), Remote)


def named_tuples(ks: Client) -> None:
    found = assert_type(ks.describe(x), Description)
    assert_type(found.mean, Array)
    assert_type(ks.histogram(x, 4, (found.min, found.max)), tuple[Array, Array])
    assert_type(ks.describe(t).std, Tensor)
    kept = assert_type(ks.describe(x, keep=True), Description[Remote])
    assert_type(kept.merge(found), Description)
    assert_type(ks.compare(t, x), Comparison[Tensor])
    assert_type(ks.compare(x, x).ok, bool)


def batches(ks: Client) -> None:
    batch = ks.batch()
    y = assert_type(batch.layernorm(x), Placeholder)
    of_torch, kept = batch.softmax(batch.softmax(t)[0] * 2), batch.softmax(y, keep=True)
    top, where = pair = batch.reduce(y, "max", indices=1)
    found = batch.describe(y)
    assert_type(found.mean, Placeholder)
    assert_type(batch.run(y), tuple[Array])
    assert_type(batch.run(where, of_torch, kept), tuple[Array, Tensor, Remote])
    assert_type(batch.run(pair, found), tuple[tuple[Array, Array], Description])
    assert_type(batch.run(top, of_torch, keep=True), tuple[Remote, Remote])
    assert_type(batch.run(*[batch.softmax(each) for each in x]), tuple[Array, ...])


def prepared_batches(ks: Client) -> None:
    batch = ks.batch()
    y = batch.layernorm(batch.input((2, 4)))
    step = batch.prepare(y)
    assert_type(step(x), tuple[Array])
    annotated: Callable[[Array], tuple[Array]] = step
    assert_type(annotated(x), tuple[Array])
    assert_type(step(t), tuple[Tensor, ...])
    assert_type(batch.prepare(y, batch.compare(y, x))(ks.put(x)), tuple[Array, Comparison])
    assert_type(batch.prepare(y, keep=True)(x), tuple[Remote])


def models(ks: Client) -> None:
    assert_type(ks.run(ReduceRequest(x=x, op="max", axes=1)), Result)
    launch = Launch("fill", grid=1, block=4, args=["y"])
    assert_type(Program(source="", outputs={"y": Out((4,))}, launches=[launch]), Program)


async def awaited(ks: AsyncClient) -> None:
    a = assert_type(await ks.put(x), AsyncRemoteTensor)
    assert_type(await ks.layernorm(a), Array)
    assert_type(await ks.rmsnorm(t, stats=True), tuple[Tensor, Tensor])
    assert_type(await ks.describe(a, keep=True), Description[AsyncRemoteTensor])
    batch = ks.batch()
    y, kept = batch.softmax(a), batch.softmax(a, keep=True)
    assert_type(await batch.run(y, kept), tuple[Array, AsyncRemoteTensor])
    step = await batch.prepare(batch.softmax(batch.input((2, 4))))
    assert_type(await step(x), tuple[Array])


def known_only_when_run(ks: Client, flag: bool, residual: Array | None) -> None:
    assert_type(ks.layernorm(x, stats=flag), Any)
    assert_type(ks.histogram(x, 4, keep=["counts"]), tuple[Any, Any])
    assert_type(ks.layernorm(x, residual=residual), Array | tuple[Array, Array])


def mistakes(ks: Client) -> None:
    ks.layernorm(x, stat=True)  # type: ignore[call-overload]
    ks.softmax(x, axes="last", keep=True)  # type: ignore[arg-type]
    ks.softmax(x).free()  # type: ignore[attr-defined]
    _y, _mean = ks.layernorm(x, stats=True)  # type: ignore[misc]


RUNNABLE = [
    arrays, torch_tensors, remote_tensors, expressions, named_tuples, batches, prepared_batches,
    models, awaited,
]  # fmt: skip
