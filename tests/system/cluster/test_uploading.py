"""Behind the balancer, all the parts of a tensor must reach one replica."""

import numpy as np
import pytest

from kernelserve import Client
from kernelserve._client import uploads

X = np.arange(100_000, dtype=np.int32)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", X.nbytes // 5)


def test_the_parts_go_to_the_replica_that_is_named_or_near(cluster):
    for name in cluster.names:
        with (
            Client(cluster.url, cluster.token, replica=name) as pinned,
            cluster.client() as ks,
            pinned.put(X) as first,
            ks.put(-X, near=first) as second,
        ):
            assert first.replica == second.replica == name
            assert pinned.tensors()["bytes"] == 2 * X.nbytes
            assert np.array_equal(first, X)
            assert np.array_equal(second, -X)


def test_an_upload_starts_again_when_its_replica_ends(cluster):
    ended = []

    def end_the_replica(transfer):
        if transfer.done > X.nbytes / 2 and not ended:
            ended.extend(n for n in cluster.names if cluster.get("/v1/tensors", n).json()["count"])
            cluster.replicas[ended[0]].process.kill()
            cluster.replicas[ended[0]].wait()

    with Client(cluster.url, cluster.token, progress=end_the_replica) as ks, ks.put(X) as tensor:
        assert len(ended) == 1
        assert tensor.replica != ended[0]
        assert np.array_equal(tensor, X)
