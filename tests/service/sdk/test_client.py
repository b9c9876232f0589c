"""The SDK's calls, through a real service."""

import asyncio
import copy
import json
import pickle
import random
import weakref

import httpx
import numpy as np
import pytest

from kernelserve import (
    AsyncClient,
    BatchRequest,
    Client,
    InvalidRequest,
    LayernormRequest,
    LimitExceeded,
    NotFound,
    ReduceRequest,
    RemoteTensor,
    Unauthorized,
)

X = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32)
WIDE = X.astype(np.float64)
NORMED = (WIDE - WIDE.mean(1, keepdims=True)) / np.sqrt(WIDE.var(1, keepdims=True) + 1e-5)


def close(got, expected):
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=2e-5, atol=2e-5)


def test_outputs_come_in_their_order(connect, cpu_url):
    ks = connect(cpu_url)
    y, mean, inv_std, total = ks.layernorm(X / 2, residual=X / 2, stats=True)
    close(y, NORMED)
    close(mean, WIDE.mean(1))
    close(inv_std, (WIDE.var(1) + 1e-5) ** -0.5)
    close(total, WIDE)
    top, where = ks.reduce([[1, 5, 2], [7, 0, 7]], "max", 1, indices="flattened_indices")
    assert (top.dtype, top.tolist(), where.tolist()) == (np.float64, [5, 7], [1, 0])


def test_the_other_operations(cpu_ks):
    close(cpu_ks.rmsnorm(X, epsilon=1), WIDE / np.sqrt((WIDE**2).mean(1, keepdims=True) + 1))
    close(cpu_ks.groupnorm(X, 1), NORMED)
    close(cpu_ks.softmax(X, log=True), WIDE - np.log(np.exp(WIDE).sum(1, keepdims=True)))
    cos, sin = cpu_ks.map(X, "sincos")
    close(cos, np.cos(WIDE))
    close(sin, np.sin(WIDE))


def test_axes_and_epsilon_may_be_positional(cpu_ks):
    close(cpu_ks.layernorm(X, None, None, 0, 1), (WIDE - WIDE.mean(0)) / np.sqrt(WIDE.var(0) + 1))
    close(cpu_ks.rmsnorm(X, None, 0, 1), WIDE / np.sqrt((WIDE**2).mean(0) + 1))


def test_a_listed_instance_can_be_pinned_and_read_as_its_json(cpu_ks):
    for model, fields in ((ReduceRequest, {"op": "max"}), (LayernormRequest, {})):
        listed = cpu_ks.instances(model.operation)
        run = cpu_ks.run(model(x=X, instance=listed[0], **fields)).run
        assert run["instance"] == listed["instances"][0]["name"] == listed[0].name


def test_a_remote_tensor_can_be_copied_but_not_pickled(cpu_ks):
    with cpu_ks.put(X) as t:
        close(copy.deepcopy({"t": t.T})["t"].numpy(), X.T)
        with pytest.raises(InvalidRequest, match="cannot be pickled"):
            pickle.dumps(t)


def test_run_takes_a_model(cpu_ks):
    result = cpu_ks.run(ReduceRequest(x=X, op="max"))
    assert (result.outputs["y"].shape, result.outputs["y"], result.run.device) == (
        (),
        X.max(),
        "cpu",
    )
    result = cpu_ks.run(BatchRequest(**BatchRequest.example))
    assert (list(result.outputs), list(result.runs)) == (["m.y"], ["n", "m"])


def test_refusals_from_either_end(cpu_ks):
    with pytest.raises(InvalidRequest, match="did you mean 'axes'") as local:
        cpu_ks.reduce(X, "max", axis=1)
    with pytest.raises(InvalidRequest, match="axis 2") as remote:
        cpu_ks.reduce(X, "max", axes=2)
    assert (local.value.status, remote.value.status, remote.value.field) == (None, 422, "axes")


def test_the_service_refuses_a_large_upload_by_name(start_server):
    server = start_server(token="secret", max_body_bytes=1 << 20)
    large = np.zeros(1 << 23)

    async def put(token, http):
        async with AsyncClient(server.url, token, http_client=http) as ks:
            await ks.softmax(large)

    for token, kind in (("secret", LimitExceeded), ("wrong", Unauthorized)):
        for is_stock in (False, True):
            http = httpx.Client(timeout=60) if is_stock else None
            with Client(server.url, token, http_client=http) as ks, pytest.raises(kind):
                ks.softmax(large)
            with pytest.raises(kind):
                asyncio.run(put(token, httpx.AsyncClient(timeout=60) if is_stock else None))


def test_the_life_of_a_remote_tensor(cpu_ks):
    with cpu_ks.put(X) as t:
        assert (t.shape, t.dtype, t.nbytes, len(t)) == (X.shape, X.dtype, X.nbytes, 6)
        y, mean, _ = cpu_ks.layernorm(t, stats=True, keep=["y"])
        assert (type(y), type(mean)) == (RemoteTensor, np.ndarray)
        close(np.asarray(y), NORMED)
        with pytest.raises(InvalidRequest, match="float64"):
            cpu_ks.layernorm({"id": t.id, "dtype": "float64"})
        summary = t[1].summary()
        assert (summary.max, summary.dtype) == (X[1].max(), np.float32)
        y.free()
        y.free()
    assert "float32, shape=(8, 6)" in repr(t.T)
    for gone in (t, y):
        with pytest.raises(NotFound):
            gone.numpy()


def random_view(rng, shape):
    """The same step for an array and for a remote tensor."""
    rank = len(shape)
    kind = rng.choice(["index", "index", "transpose", "reshape", "pad", "broadcast"])
    if kind == "transpose":
        order = rng.sample(range(rank), rank)
        return (lambda t: t.T if order[:1] == [0] else t.transpose(*order),) * 2
    if kind == "reshape":
        lengths = rng.sample(shape, rank) if rng.random() < 0.7 else [-1]
        return (lambda t: t.reshape(lengths),) * 2
    if kind == "pad" and rank:
        widths = rng.choice([1, (0, 2), [(rng.randrange(2), 1) for _ in shape]])
        return lambda a: np.pad(a, widths, constant_values=7), lambda t: t.pad(widths, 7)
    if kind == "broadcast":
        target = (2, *(3 if length == 1 else length for length in shape))
        return lambda a: np.broadcast_to(a, target), lambda t: t.broadcast_to(target)

    def bound():
        return rng.choice([None, None, rng.randint(-9, 9)])

    index = [
        rng.randrange(-length, length)
        if length and rng.random() < 0.3
        else slice(bound(), bound(), rng.choice([None, 2, -1, -3, 10**30]))
        for length in shape
    ]
    start = rng.randint(0, rank)
    index[start : rng.randint(start, rank)] = [...]
    if rng.random() < 0.4:
        index.insert(rng.randint(0, len(index)), None)
    return (lambda t: t[tuple(index)],) * 2


def test_views_are_spelled_as_in_numpy(cpu_ks):
    rng = random.Random(0)
    with cpu_ks.put(X.reshape(2, 3, 8)) as stored:
        for _ in range(150):
            array, remote = X.reshape(2, 3, 8), stored
            for _ in range(rng.randint(1, 3)):
                on_array, on_remote = random_view(rng, array.shape)
                array, remote = on_array(array), on_remote(remote)
                assert remote.shape == array.shape
            np.testing.assert_array_equal(remote.numpy(), array, strict=True)


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda t: t[6], "index 6 is out of range"),
        (lambda t: t[0, 0, 0], "too many"),
        (lambda t: t[[0, 1]], "integers, slices"),
        (lambda t: t[::0], "step"),
        (lambda t: t[..., 0, ...], "one ellipsis"),
        (lambda t: t.transpose(0, 0), "repeated"),
        (lambda t: t.reshape(5, -1), "48 elements"),
        (lambda t: t.pad([1, 2, 3]), "widths"),
        (lambda t: t.pad(-1), "negative"),
        (lambda t: t.pad(1, 1e60), "out of range for float32"),
        (lambda t: t.broadcast_to((6, 9)), r"\[6, 8\] to \[6, 9\]"),
    ],
)
def test_a_wrong_view_is_refused_at_once(cpu_ks, view, message):
    with cpu_ks.put(X) as t, pytest.raises(InvalidRequest, match=message) as refusal:
        view(t)
    assert refusal.value.status is None


def test_a_profile_names_no_tensor_that_is_neither_made_nor_refused(cpu_url):
    sent = []
    hooks = {"request": [lambda request: sent.append(json.loads(request.read()))]}
    with httpx.Client(event_hooks=hooks) as http, Client(cpu_url, http_client=http) as ks:
        ks.explain("layernorm", (4, 8), beta=False)
    assert sent[0]["fields"] == {"gamma": True, "beta": False}


def test_a_batch_is_one_round_trip_that_sends_each_array_once(cpu_url):
    events = []
    x = np.tile(X, (1000, 1))
    with Client(cpu_url, progress=events.append) as ks:
        batch = ks.batch()
        normed = batch.layernorm(x, keep=True)
        both = batch.reduce(normed.T[::2, :6], "max", axes=0, indices=1)
        (top, where), kept, least = batch.run(both, normed, batch.reduce(x, "min"))
        (upload,) = {event.total for event in events if event.direction == "upload"}
        close(kept[:6].numpy(), NORMED)
    close(top, NORMED[:, ::2].max(1))
    assert (where.tolist(), least) == (NORMED[:, ::2].argmax(1).tolist(), X.min())
    assert x.nbytes < upload < 1.1 * x.nbytes
    assert list(batch.runs) == ["0", "1", "2"]


@pytest.mark.parametrize(
    "form",
    [lambda x: x.T, lambda x: x[::2], lambda x: x[1:], lambda x: x.view(">i4"), memoryview],
    ids=["transposed", "strided", "sliced anew", "byte-swapped", "a buffer"],
)
def test_a_batch_sends_an_array_once_whatever_its_layout(cpu_url, form):
    events, x = [], np.arange(1 << 16, dtype=np.int32).reshape(256, 256)
    with Client(cpu_url, progress=events.append) as ks:
        batch = ks.batch()
        sums = batch.run([batch.reduce(form(x), "sum", axes=0) for _ in range(3)])[0]
    np.testing.assert_array_equal(sums, [np.sum(form(x), 0)] * 3)
    assert events[0].total < 1.1 * form(x).nbytes


def test_a_batch_tells_apart_arrays_that_start_at_one_address(cpu_ks):
    x = np.arange(16, dtype=np.int32).reshape(4, 4)
    batch, forms = cpu_ks.batch(), [x, x.T, x[:2], x.view(">i4")]
    sums = [batch.reduce(form, "sum", axes=0) for form in forms]
    # Each of these would be freed, and its address used again, if the batch held only its copy.
    sums += [batch.reduce((x + n).T, "sum", axes=0) for n in range(8)]
    forms += [(x + n).T for n in range(8)]
    for total, form in zip(batch.run(*sums), forms, strict=True):
        np.testing.assert_array_equal(total, form.sum(0))
    for wrong in (np.ma.masked_equal(x, 3), x.view(np.complex64)):
        with pytest.raises(InvalidRequest) as refusal:
            batch.reduce(wrong, "sum")
        assert (refusal.value.field, refusal.value.step) == ("x", "12")


def test_placeholders_know_their_shapes_and_hold_nothing_after_use(cpu_ks):
    x = X.copy()
    alive = weakref.ref(x)
    batch = cpu_ks.batch()
    last = batch.layernorm(x, stats=True)[1]
    for _ in range(2000):
        last = batch.softmax(last)
    assert batch.reduce(last[None, ::2], "max", 1, keepdims=True).shape == (1, 1)
    assert last.shape == (6,)
    del x, batch, last
    assert alive() is None


def test_batch_mistakes(cpu_ks):
    batch, other = cpu_ks.batch(), cpu_ks.batch()
    with pytest.raises(InvalidRequest, match="at least one step"):
        batch.run()
    mine, foreign = batch.layernorm(X), other.layernorm(-X)
    for mistake, message in [
        (lambda: batch.softmax(foreign), "not an output of this batch"),
        (lambda: batch.run(foreign), "not an output of this batch"),
        (lambda: batch.run(mine[0]), "view"),
        (lambda: batch.run(mine * 2), "make it one with batch.map"),
        (lambda: cpu_ks.softmax(mine), "outside a batch"),
        (lambda: np.asarray(mine), "no values"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            mistake()
    close(*batch.run(keep=None), NORMED)
    batch.reduce(mine, "add", axes=5)
    with pytest.raises(InvalidRequest) as refusal:
        batch.run()
    assert (refusal.value.step, refusal.value.field) == ("1", "axes")


def test_the_async_client_mirrors_the_other(cpu_url):
    async def main():
        async with AsyncClient(cpu_url) as ks:
            async with await ks.put(X) as t:
                batch = ks.batch()
                (kept,) = await batch.run(batch.layernorm(t), keep=True)
                close(await kept.T.numpy(), NORMED.T)
                assert (await t.summary()).min == X.min()
                rows = await asyncio.gather(*(ks.layernorm(row) for row in t))
                close(np.array(rows), NORMED)
            with pytest.raises(NotFound):
                await t.numpy()

    asyncio.run(main())


def test_instances_and_a_streamed_profile(connect, cpu_url):
    ks = connect(cpu_url)
    assert {instance.operation for instance in ks.instances("reduce")} == {"reduce"}
    default = ks.run(ReduceRequest(x=X, op="max")).run.instance
    seen = []
    profile = ks.profile(
        "reduce", X.shape, X.dtype, op="max", instances=[default], progress=seen.append
    )
    assert [(event.instance, event.done, event.total) for event in seen] == [(default, 1, 1)]
    assert [(result.instance, result.ok) for result in profile.results] == [(default, True)]
    assert ks.device()
    assert ks.cache()


def test_torch_tensors_give_torch_tensors(cpu_ks):
    torch = pytest.importorskip("torch", reason="torch is in the bench extra")
    x = torch.from_numpy(X).to(torch.bfloat16).T
    top, where = cpu_ks.reduce(x, "max", axes=1, indices=1)
    assert (top.dtype, where.dtype) == (torch.bfloat16, torch.int32)
    assert torch.equal(top, x.amax(1))
    batch = cpu_ks.batch()
    whole, _ = batch.run(batch.reduce(batch.reduce(x, "max", 1), "max"), batch.reduce(x, "max", 1))
    assert torch.equal(whole, x.max())
    with pytest.raises(InvalidRequest, match="meta"):
        cpu_ks.softmax(torch.ones(2, device="meta"))
