"""What newcomers try either works, or says what to do."""

import asyncio
import io
import pickle

import numpy as np
import pytest
import safetensors.numpy

from kernelserve import AsyncClient, InvalidRequest
from kernelserve_api.dtypes import DType
from tests.service.support import JSON, NPY, SAFETENSORS, assert_error, post

torch = pytest.importorskip("torch", reason="needs torch")

X = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize("dtype", DType)
def test_torch_fetches_a_remote_tensor(cpu_ks, dtype):
    expected = torch.from_numpy(X).to(getattr(torch, dtype))
    with cpu_ks.put(expected) as remote:
        for convert in (torch.as_tensor, torch.tensor, torch.from_dlpack):
            found = convert(remote)
            assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())


def test_torch_fetches_a_view(cpu_ks):
    with cpu_ks.put(X) as remote:
        assert torch.as_tensor(remote.T, dtype=torch.int8).tolist() == X.T.tolist()
        assert torch.as_tensor(remote[1, 2]).tolist() == 5
        assert torch.as_tensor(remote[:0]).shape == (0, 3)


def test_torch_is_told_what_to_call_for_what_has_no_values(cpu_ks):
    async def put():
        async with AsyncClient(cpu_ks.url) as ks, await ks.put(X) as remote:
            return remote

    remote = asyncio.run(put())
    for tensor, advice in [
        (remote, r"await tensor\.numpy\(\)"),
        (remote + 1, r"ks\.map\(expression\)"),
        (cpu_ks.batch().softmax(X), r"run\(\)"),
    ]:
        with pytest.raises(InvalidRequest, match=advice):
            torch.as_tensor(tensor)


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


PICKLES = [
    *(pickle.dumps(value, protocol) for protocol in range(6) for value in (X, {"x": X})),
    pickle.dumps(np.zeros(100_000)),
    saved(lambda file: torch.save(torch.ones(3), file)),
    saved(lambda file: torch.save(torch.ones(3), file, _use_new_zipfile_serialization=False)),
    saved(lambda file: np.savez(file, x=X)),
]


@pytest.mark.parametrize(
    "content_type",
    [None, "application/octet-stream", "application/python-pickle", JSON, NPY, SAFETENSORS],
)
def test_a_pickle_gets_advice(cpu_url, content_type):
    headers = {"content-type": content_type} if content_type else {}
    is_ours = content_type in (JSON, NPY, SAFETENSORS)
    refusal = (400, "unreadable_body") if is_ours else (415, "unsupported_format")
    for body in PICKLES:
        reply = post(f"{cpu_url}/v1/softmax", content=body, headers=headers)
        assert_error(reply, *refusal, "Pickles", "numpy.save", "safetensors.torch.save")


def test_a_pickle_gets_advice_from_the_inference_routes(cpu_url):
    reply = post(f"{cpu_url}/v2/models/softmax/infer", content=PICKLES[-5])
    assert_error(reply, 400, "unreadable_body", "Pickles", "numpy.save")


@pytest.mark.parametrize("protocol", range(2, 6))
def test_safetensors_that_starts_as_a_pickle_does_is_read(cpu_url, protocol):
    bodies = (
        safetensors.numpy.save({"x": X}, {"note": "." * count}) for count in range(0, 1500, 8)
    )
    body = next(body for body in bodies if body.startswith(bytes([0x80, protocol])))
    assert post(f"{cpu_url}/v1/softmax", content=body).status_code == 200
