"""Every element type, by every way in and out of a server."""

import base64
import json
import weakref

import numpy as np
import pytest

from kernelserve import Client, InvalidRequest, format_array
from kernelserve_api.dlpack import from_dlpack
from kernelserve_api.dtypes import DType
from kernelserve_api.pytorch import from_torch, to_torch
from tests.service.support import post


def sample(dtype):
    """Any finite values, over the type's whole range."""
    x = np.frombuffer(np.random.default_rng(0).bytes(60 * dtype.itemsize), dtype.numpy).copy()
    if dtype is DType.BOOL:
        return x.view(np.int8) < 0
    with np.errstate(invalid="ignore"):
        x[~np.isfinite(x)] = 1
    return x


def same(got, wanted):
    assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


def in_torch(x):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    return torch.frombuffer(bytearray(x.tobytes()), dtype=getattr(torch, x.dtype.name))


class Foreign:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


@pytest.fixture(scope="module")
def ks(server):
    with Client(server.url) as client:
        yield client


@pytest.mark.parametrize("dtype", DType)
def test_every_form_stores_the_same_bytes(ks, dtype):
    x = sample(dtype)
    forms = [
        x,
        {"dtype": dtype, "data": x.tolist()},
        {"dtype": dtype, "data": list(x)},
        {"dtype": dtype, "shape": x.shape, "base64": base64.b64encode(x.tobytes()).decode()},
    ]
    for form in forms:
        with ks.put(form) as stored:
            same(stored.numpy(), x)


@pytest.mark.parametrize("dtype", DType)
def test_torch_both_ways(dtype):
    tensor = in_torch(x := sample(dtype))
    for part, wanted in [(tensor, x), (tensor[::2], x[::2]), (tensor[3], x[3:4].reshape(()))]:
        same(array := from_torch(part), wanted)
        back = to_torch(array)
        assert (back.dtype, back.data_ptr()) == (part.dtype, part.data_ptr())


@pytest.mark.parametrize("exporter", [Foreign, OldForeign])
@pytest.mark.parametrize("dtype", DType)
def test_dlpack_gives_a_view_that_keeps_its_memory_alive(dtype, exporter):
    tensor = in_torch(x := sample(dtype))[::3]
    address, storage = tensor.data_ptr(), weakref.ref(tensor.untyped_storage())
    array = from_dlpack(exporter(tensor))
    del tensor
    assert storage() is not None
    assert array.ctypes.data == address
    same(array, x[::3])


@pytest.mark.parametrize("dtype", DType)
def test_printed_values_read_back(dtype):
    x = sample(dtype)
    words = format_array("x", x).partition("{")[2].split(", ")[:-1]
    values = [float(word) if dtype.is_float else json.loads(word.lower()) for word in words]
    same(np.array(values, dtype.numpy), x)


@pytest.mark.parametrize(
    ("dtype", "value", "too_large"),
    [(DType.BOOL, True, 2), (DType.UINT64, 2**64 - 1, 2**64), (DType.FLOAT8_E4M3FNUZ, -240, 448)],
)
def test_padding_holds_the_whole_range_and_no_more(ks, dtype, value, too_large):
    x = sample(dtype)
    with ks.put(x) as stored:
        wanted = np.concatenate([np.array([value] * 2, dtype.numpy), x[::-1]])
        same(stored[::-1].pad([(2, 0)], value).numpy(), wanted)
        with pytest.raises(InvalidRequest, match=f"out of range for {dtype}"):
            stored.pad([(2, 0)], too_large).numpy()


@pytest.mark.parametrize(
    ("datatype", "data"),
    [("BOOL", [True, False]), ("UINT64", [2**64 - 1, 0]), ("FP8_E4M3FN", [-448, 0.001953125])],
)
def test_open_inference_names_and_spells_them(server, datatype, data):
    x = {"name": "x", "shape": [2], "datatype": datatype, "data": data}
    parameters = {"out_dtype": "float8_e4m3fn"} if "FP8" in datatype else {}
    body = {"inputs": [x], "parameters": parameters}
    reply = post(f"{server.url}/v2/models/map/infer", json=body)
    (y,) = reply.json()["outputs"]
    assert y == x | {"name": "y"}
    assert isinstance(y["data"][0], bool) == (datatype == "BOOL")
