"""`put` sends a tensor that is above the body limit in parts."""

import asyncio
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies
from hypothesis.extra import numpy as arrays

from kernelserve import AsyncClient, Client, InvalidRequest, LimitExceeded, OutOfMemory, Unavailable
from kernelserve._client import janitor, senders, uploads
from tests.held import Held
from tests.servers import Server
from tests.service.sdk.scripted import refuse, stored
from tests.service.support import (
    KIB,
    MIB,
    Wire,
    assert_error,
    eventually,
    get,
    head,
    metric,
    npy,
    post,
    request,
)

BODY_LIMIT, QUOTA, PATIENCE_S = 256 * KIB, 32 * MIB, 100
X = np.random.default_rng(0).normal(size=(7, 50, 700)).astype(np.float32)  # nearly four bodies


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    return Held(tmp_path_factory.mktemp("held"))


@pytest.fixture(scope="module")
def running(held, cache_dir, tmp_path_factory):
    limits = {"max_body_bytes": BODY_LIMIT, "max_resident_bytes": QUOTA}
    limits |= {"max_inflight_bytes": 16 * MIB, "body_timeout_s": PATIENCE_S}
    path = tmp_path_factory.mktemp("socket") / "ks"
    with Server(
        prefix=held.prefix, device="cpu", cache_dir=cache_dir, unix_socket=path, **limits
    ) as server:
        server.unix_url = f"unix://{path}"
        yield server


@pytest.fixture
def service(running, monkeypatch):
    """Each test must leave nothing there. Closing a client waits for its janitor."""
    monkeypatch.setattr(janitor, "PATIENCE_S", 60)
    monkeypatch.setattr(senders, "_JANITOR_TIMEOUT_S", 60)
    yield running
    assert metric(running, "resident_tensors") == metric(running, "resident_bytes") == 0


@pytest.fixture
def small_parts(monkeypatch):
    """So that X goes in parts from the start, as a tensor above 64 MiB does."""
    monkeypatch.setattr(uploads, "PART_BYTES", 2 * BODY_LIMIT)


def taken(server, tensor):
    """Its values, by plain HTTP. It is then freed."""
    reply = get(
        url := f"{server.url}/v1/tensors/{tensor.id}",
        headers={"accept": "application/x-safetensors"},
    )
    assert request("DELETE", url).status_code == 204
    return reply.content[-tensor.nbytes :]


def test_a_tensor_that_is_refused_whole_goes_in_parts(service, connect):
    tensor = connect(service.url).put(X)
    assert (tensor.shape, tensor.dtype) == (X.shape, X.dtype)
    assert taken(service, tensor) == X.tobytes()


def test_progress_counts_the_whole_tensor(service, connect, small_parts):
    seen = []
    taken(service, connect(service.url, progress=seen.append).put(X))
    sent = [each for each in seen if each.direction == "upload"]
    assert {each.total for each in sent} == {X.nbytes}
    done = [each.done for each in sent]
    assert len(done) >= 4
    assert done == sorted(set(done))
    assert seen[-1] == ("upload", X.nbytes, X.nbytes)


@pytest.mark.parametrize(
    "x",
    [
        X.T,
        X[::-1, :, ::2],
        X.astype(">f8"),
        X.astype(ml_dtypes.bfloat16),
        np.broadcast_to(X[0] > 0, (20, 50, 700)),
        X[:2].tolist(),
    ],
    ids=["transposed", "strided", "big-endian", "bfloat16", "broadcast", "lists"],
)
def test_any_layout_arrives_in_row_major_order(service, small_parts, x):
    expected = np.asarray(x, np.asarray(x).dtype.newbyteorder("="))
    with service.client() as ks:
        assert taken(service, ks.put(x)) == expected.tobytes()


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(arrays.array_shapes(max_dims=4), strategies.integers(1, 40), strategies.data())
def test_the_parts_are_views_that_tile_the_tensor(shape, most, data):
    order = data.draw(strategies.permutations(range(len(shape))))
    x = np.arange(2 * np.prod(shape))[:: data.draw(strategies.sampled_from([1, -2]))]
    x, found = x[: np.prod(shape)].reshape(shape).transpose(order), []
    while len(found) < x.size:
        part = uploads._part(x, len(found), most)
        assert 0 < part.size <= most
        assert np.shares_memory(part, x)
        found += part.ravel().tolist()
    assert found == x.ravel().tolist()


def test_a_torch_tensor_goes_in_parts_over_the_unix_socket(service, small_parts, no_collector):
    torch = pytest.importorskip("torch", reason="needs torch")
    x = torch.from_numpy(X).permute(2, 0, 1).requires_grad_()
    with Client(service.unix_url) as ks, pytest.warns(UserWarning, match="gradient") as warned:
        assert taken(service, ks.put(x)) == X.transpose(2, 0, 1).tobytes()
    assert [each.filename for each in warned] == [__file__]


def test_no_second_copy_is_made_and_the_request_budget_does_not_bound_it(service, small_parts):
    x = np.arange(24 * MIB // 4, dtype=np.int32).reshape(2048, -1).T
    with service.client() as ks:
        tracemalloc.start()
        tensor = ks.put(x)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        with tensor:
            assert ks.reduce(tensor, "add", axes=0).tolist() == x.sum(0).tolist()
    assert peak < x.nbytes / 8


def test_one_above_the_quota_is_refused_before_any_of_it_is_sent(service):
    seen = []
    with service.client(progress=seen.append) as ks, pytest.raises(OutOfMemory, match="quota"):
        ks.put(np.broadcast_to(np.float32(1), (1 << 20, 1 << 20)))
    assert seen == []


def test_what_cannot_go_in_parts_is_refused_as_before(service, small_parts):
    with service.client() as ks:
        with pytest.raises(LimitExceeded, match="--max-body-bytes"):
            ks.put({"fn": "abs", "args": [X]})
        with pytest.raises(InvalidRequest, match=r"^x: .*complex64"):
            ks.put(X.astype(np.complex64))


def test_an_interrupted_upload_is_freed(service, connect, small_parts):
    def interrupt(transfer):
        if transfer.done > X.nbytes / 2:
            raise ZeroDivisionError

    ks = connect(service.url, progress=interrupt)
    with pytest.raises(ZeroDivisionError):
        ks.put(X)
    ks.close()


@pytest.mark.parametrize("share", [0.5, 1])
def test_a_cancelled_upload_is_freed(service, small_parts, share):
    def cancel(transfer):
        if transfer.done >= X.nbytes * share:
            asyncio.current_task().cancel()

    async def upload():
        async with AsyncClient(service.url, progress=cancel) as ks:
            await asyncio.create_task(ks.put(X))

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(upload())


@pytest.fixture
def relay(serve, service):
    """A proxy that passes each request on, and loses the replies for which `is_lost` says so."""

    def start(is_lost):
        def forward(peer):
            url = service.url + peer.target
            reply = request(peer.method, url, headers=peer.headers, content=peer.body())
            if peer.method == "PATCH" and is_lost(len(proxy.requests)):
                peer.hang_up()
            peer.send(reply.status_code, reply.content)

        return (proxy := serve(forward, abandon=forward))

    return start


def test_a_part_whose_reply_was_lost_is_sent_again(service, relay, small_parts):
    with Client((proxy := relay(lambda count: count % 2 == 0)).url) as ks:
        assert taken(service, ks.put(X)) == X.tobytes()
    assert [each.method for each in proxy.requests] == ["POST", *["PATCH"] * 8]


def test_an_upload_that_fails_is_freed(service, relay, small_parts):
    with Client(relay(lambda count: count > 2).url) as ks, pytest.raises(Unavailable):
        ks.put(X)


@pytest.mark.parametrize("limit", [100 * KIB, 60], ids=["lower", "below any part"])
def test_parts_shrink_for_a_proxy_with_its_own_limit(service, serve, limit):
    def forward(peer):
        if len(body := peer.body()) > limit:
            return peer.send(413, b"<h1>Request Entity Too Large</h1>")
        reply = request(peer.method, service.url + peer.target, headers=peer.headers, content=body)
        return peer.send(reply.status_code, reply.content)

    with Client(serve(forward, abandon=forward).url) as ks:
        if limit > KIB:
            assert taken(service, ks.put(X)) == X.tobytes()
        else:
            with pytest.raises(LimitExceeded, match="Entity Too Large"):
                ks.put(X)


def test_a_stalled_part_does_not_keep_a_freed_upload_on_the_device(service):
    upload = post(f"{service.url}/v1/uploads", json={"shape": [QUOTA], "dtype": "int8"}).json()
    assert metric(service, "device_memory_used_bytes") >= QUOTA
    body = npy(np.zeros(8, "int8"))
    start = head(f"/v1/uploads/{upload['id']}?offset=0", len(body), expect="100-continue")
    with Wire(service, start.replace(b"POST", b"PATCH")) as wire:
        assert wire.reply().status_code == 100
        request("DELETE", f"{service.url}/v1/tensors/{upload['id']}")
        eventually(lambda: metric(service, "device_memory_used_bytes") < QUOTA)
        wire.send(body)
        assert_error(wire.reply(), 404, "not_found", "was freed")


def test_an_earlier_service_gets_the_tensor_whole(serve, small_parts):
    earlier = serve(refuse(404, "not_found"), stored("a"))
    with Client(earlier.url) as ks:
        assert ks.put(X).id == "on-a"
    assert [each.target for each in earlier.requests] == ["/v1/uploads", "/v1/tensors"]


class TestOverHttp:
    @pytest.fixture(autouse=True)
    def upload(self, service):
        self.url = service.url
        outline = {"shape": [2, 3], "dtype": "int8"}
        self.id = post(f"{self.url}/v1/uploads", json=outline).json()["id"]
        self.tensor = f"{self.url}/v1/tensors/{self.id}"
        yield
        request("DELETE", self.tensor)

    def send(self, offset, *values, dtype="int8"):
        url = f"{self.url}/v1/uploads/{self.id}?offset={offset}"
        return request("PATCH", url, content=npy(np.array(values, dtype)))

    def test_it_counts_from_the_start_but_cannot_be_read_until_the_end(self):
        assert get(f"{self.url}/v1/tensors").json()["bytes"] == 6
        assert self.send(0, 1, 2, 3, 4, 5).status_code == 204
        x = {"id": self.id, "view": [{"slice": [0]}]}
        for reply in (
            get(self.tensor),
            get(f"{self.tensor}/summary"),
            post(f"{self.url}/v1/tensors", json={"x": x}),
            post(f"{self.url}/v1/softmax", json={"x": {"fn": "abs", "args": [x]}}),
            post(f"{self.url}/v1/batch", json={"steps": [{"operation": "map", "x": x}]}),
        ):
            assert_error(reply, 422, "invalid_request", "still being uploaded", "5 of its 6")
        assert self.send(5, 6).status_code == 204
        assert get(self.tensor).json()["data"] == [1, 2, 3, 4, 5, 6]

    def test_what_has_come_never_changes(self):
        for offset, *values in [(0, 1, 2), (0, 9), (1, 9, 3, 4, 5, 6), (0, 9, 9), (6,)]:
            assert self.send(offset, *values).status_code == 204
        assert get(self.tensor).json()["data"] == [1, 2, 3, 4, 5, 6]

    def test_a_part_that_does_not_fit_is_refused(self):
        url = f"{self.url}/v1/uploads/{self.id}"
        for reply, words in [
            (self.send(1, 1), "the next part starts at 0"),
            (self.send(-1, 1), "offset"),
            (self.send(0, *range(7)), "pass the upload's 6"),
            (self.send(0, 1, dtype="uint8"), "the upload is int8"),
            (request("PATCH", url, json={"x": {"id": self.id}, "offset": 0}), "holds its values"),
        ]:
            assert_error(reply, 422, "invalid_request", words)

    def test_an_ordinary_tensor_takes_no_parts(self):
        self.id = post(f"{self.url}/v1/tensors", content=npy(np.ones(1, "int8"))).json()["id"]
        assert_error(self.send(0, 2), 422, "invalid_request", "not an upload")
        request("DELETE", f"{self.url}/v1/tensors/{self.id}")

    def test_it_is_dropped_if_its_caller_falls_silent(self, held):
        for offset in range(2):
            held.clock.advance(PATIENCE_S - 1)
            assert self.send(offset, 1).status_code == 204
        held.clock.advance(PATIENCE_S)
        assert_error(self.send(2, 1), 404, "not_found", "its next part was late")

    def test_it_waits_for_a_slow_part_and_not_at_all_once_it_is_complete(self, held):
        with ThreadPoolExecutor() as threads:
            with held.device.held() as is_waiting:
                reply = threads.submit(self.send, 0, *range(6))
                eventually(is_waiting)
                held.clock.advance(PATIENCE_S)
                assert_error(get(self.tensor), 422, "invalid_request", "0 of its 6")
            assert reply.result().status_code == 204
        held.clock.advance(PATIENCE_S)
        assert get(self.tensor).json()["data"] == list(range(6))
