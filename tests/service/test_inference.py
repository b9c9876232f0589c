"""The Open Inference Protocol, through the stock Triton client, and as other clients speak it."""

import json

import ml_dtypes
import numpy as np
import pytest

from kernelserve_api.requests import OPERATIONS
from kernelserve_service.http.inference import HEADER_LENGTH
from tests.service.support import assert_error, get, post

triton = pytest.importorskip("tritonclient.http", reason="needs tritonclient[http]")
utils = pytest.importorskip("tritonclient.utils")

X = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)
DY = X[::-1].copy()


@pytest.fixture(scope="module")
def client(cpu_url):
    with triton.InferenceServerClient(cpu_url.removeprefix("http://")) as client:
        yield client


def tensor(name, array, *, datatype=None, binary=True):
    datatype = datatype or utils.np_to_triton_dtype(array.dtype)
    made = triton.InferInput(name, list(array.shape), datatype)
    return made.set_data_from_numpy(array, binary_data=binary)


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert not client.is_model_ready("conv")
    assert not client.is_model_ready("reduce", "2")
    for name, model in OPERATIONS.items():
        assert client.is_model_ready(name, "1")
        inputs = client.get_model_metadata(name)["inputs"]
        unlisted = ("scale", "smooth_scale") if name in ("layernorm", "rmsnorm") else ()
        assert (*(described["name"] for described in inputs), *unlisted) == model.tensor_fields
        assert client.get_model_config(name)["name"] == name


def standardized(x, axes, centred=True):
    x = x.astype(np.float64)
    x = x - x.mean(axes, keepdims=True) * centred
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-5)


def softmax(x):
    return np.exp(x, dtype=float) / np.exp(x, dtype=float).sum(-1, keepdims=True)


CALLS = {
    "layernorm": ({"axes": "1,2"}, standardized(X, (1, 2))),
    "rmsnorm": ({"epsilon": 1e-5}, standardized(X, -1, centred=False)),
    "groupnorm": ({"groups": 2}, standardized(X.reshape(2, 2, 6), -1).reshape(X.shape)),
    "softmax": ({"log": True}, np.log(softmax(X))),
    "reduce": ({"op": "max", "axes": 0}, X.max(0)),
    "map": ({"steps": "abs,sqrt"}, np.sqrt(np.abs(X, dtype=float))),
    "describe": ({"axes": 2}, X.std(2, dtype=float)),
    "logsumexp": ({"axes": 2}, np.log(np.exp(X, dtype=float).sum(2))),
    "compare": ({"atol": 0.5}, (np.abs(X) > 0.5).sum()),
    "histogram": ({"bins": 4, "range": "-1,1"}, np.histogram(X, 4, (-1, 1))[0]),
    "quantile": ({"q": "0.25,0.5", "axes": 2}, np.quantile(X, (0.25, 0.5), 2)),
    "quantize": ({"out_dtype": "int8"}, np.rint(127 * X / np.abs(X).max(2, keepdims=True))),
    "layernorm_backward": ({}, (DY * standardized(X, -1)).sum((0, 1))),
    "rmsnorm_backward": ({}, (DY * standardized(X, -1, centred=False)).sum((0, 1))),
    "groupnorm_backward": ({"groups": 4}, (DY * standardized(X, -1)).sum((0, 2))),
    "softmax_backward": ({"log": True}, DY - softmax(X) * DY.sum(-1, keepdims=True)),
    "batchnorm": ({"training": True}, standardized(X, (0, 2))),
    "batchnorm_backward": ({"channel_axis": -1}, (DY * standardized(X, (0, 1))).sum((0, 1))),
}
CHECKED = {"describe": "std", "compare": "mismatches", "histogram": "counts"}
CHECKED |= {f"{norm}norm_backward": "dgamma" for norm in ("layer", "rms", "group", "batch")}
CHECKED |= {"softmax_backward": "dx"}
INPUTS = {"x": X, "dy": DY, "expected": np.zeros_like(X)}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("binary", [True, False])
def test_every_operation(client, operation, binary):
    assert operation in CALLS, "add a call of this operation to the table above"
    parameters, expected = CALLS[operation]
    model = OPERATIONS[operation]
    required = [name for name in model.tensor_fields if model.model_fields[name].is_required()]
    output = CHECKED.get(operation, "y")
    result = client.infer(
        operation,
        [tensor(name, INPUTS[name], binary=binary) for name in required],
        outputs=[triton.InferRequestedOutput(output, binary_data=binary)],
        parameters=parameters,
        request_id="r1",
    )
    np.testing.assert_allclose(result.as_numpy(output), expected, rtol=2e-5, atol=2e-5)
    reply = result.get_response()
    listed = {each["name"]: each for each in client.get_model_metadata(operation)["outputs"]}
    assert listed[output]["datatype"] == reply["outputs"][0]["datatype"]
    assert (reply["id"], reply["model_name"]) == ("r1", operation)
    assert ("data" in reply["outputs"][0]) is not binary


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "uint8", "int32", "int64"])
def test_data_types_and_several_outputs(client, dtype):
    x = np.array([[1, 5, 2], [7, 0, 7]], dtype)
    parameters = {"op": "max", "axes": -1, "indices": "FLATTENED_INDICES"}
    result = client.infer("reduce", [tensor("x", x)], parameters=parameters, model_version="1")
    assert result.as_numpy("y").dtype == dtype
    assert result.as_numpy("y").tolist() == [5, 7]
    assert result.as_numpy("indices").tolist() == [1, 0]


def test_a_norm_takes_every_input_that_it_lists_and_can_quantize(client):
    x = X[0, 0]
    metadata = client.get_model_metadata("layernorm")
    inputs = [tensor(each["name"], x) for each in metadata["inputs"]]
    outputs = [triton.InferRequestedOutput(each["name"]) for each in metadata["outputs"]]
    assert np.array_equal(client.infer("layernorm", inputs, outputs=outputs).as_numpy("sum"), 2 * x)

    inputs = [tensor("x", np.float32([-3, 3])), tensor("scale", np.float32([0.25]).reshape(()))]
    result = client.infer("rmsnorm", inputs, parameters={"quantize": "int8"})
    assert (result.as_numpy("y").tolist(), result.as_numpy("scale")) == ([-4, 4], 0.25)


def test_the_running_statistics_are_both_inputs_and_outputs(client):
    zeros = np.zeros(4, np.float32)
    inputs = [tensor("x", X), tensor("running_mean", zeros), tensor("running_var", zeros)]
    outputs = [triton.InferRequestedOutput(name) for name in ("mean", "running_var")]
    result = client.infer("batchnorm", inputs, outputs=outputs, parameters={"momentum": 1})
    np.testing.assert_allclose(result.as_numpy("mean"), X.mean((0, 2)), atol=1e-5)
    np.testing.assert_allclose(result.as_numpy("running_var"), X.var((0, 2), ddof=1), rtol=4e-5)


def test_a_dy_of_the_wrong_shape_is_a_422_that_names_both(client):
    with pytest.raises(utils.InferenceServerException, match=r"\[4, 3\].*\[2, 4, 3\]") as refusal:
        client.infer("softmax_backward", [tensor("x", X), tensor("dy", DY[0])])
    assert refusal.value.status() == "422"


def test_bfloat16(client):
    x = X.astype(ml_dtypes.bfloat16)
    given = x if utils.triton_to_np_dtype("BF16") == x.dtype else x.astype(np.float32)
    inputs = [tensor("x", given, datatype="BF16")]
    result = client.infer("reduce", inputs, parameters={"op": "max", "axes": 0})
    assert result.get_output("y")["datatype"] == "BF16"
    assert np.array_equal(result.as_numpy("y"), given.max(0))


@pytest.mark.parametrize("algorithm", [None, "gzip", "deflate"])
def test_large_compressed_and_mixed_inputs(client, algorithm):
    x = np.random.default_rng(1).normal(size=(400, 333)).astype(np.float32)
    gamma, beta = np.full(333, 2, np.float16), np.ones(333, np.float32)
    result = client.infer(
        "layernorm",
        [tensor("gamma", gamma), tensor("beta", beta, binary=False), tensor("x", x)],
        parameters={"stats": True},
        outputs=[triton.InferRequestedOutput("mean", False), triton.InferRequestedOutput("y")],
        request_compression_algorithm=algorithm,
        response_compression_algorithm=algorithm,
        priority=1,
        timeout=10**6,
    )
    assert [output["name"] for output in result.get_response()["outputs"]] == ["mean", "y"]
    np.testing.assert_allclose(result.as_numpy("y"), 2 * standardized(x, -1) + 1, atol=2e-4)
    np.testing.assert_allclose(result.as_numpy("mean"), x.mean(-1, dtype=float), atol=1e-5)


def test_scalars_and_empty_tensors(client):
    inputs = [tensor("x", np.empty((0, 3), np.float32))]
    assert client.infer("reduce", inputs, parameters={"op": "sum"}).as_numpy("y") == 0
    assert client.infer("layernorm", inputs).as_numpy("y").shape == (0, 3)


def test_the_client_shows_the_error(client):
    with pytest.raises(utils.InferenceServerException, match="axes"):
        client.infer("reduce", [tensor("x", X)], parameters={"op": "sum", "axes": 7})


INPUT = {"name": "x", "shape": [2], "datatype": "FP32", "data": [1, 2]}
SIZED = {"name": "x", "shape": [2], "datatype": "FP32", "parameters": {"binary_data_size": 8}}


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"inputs": [INPUT, INPUT]}, "twice"),
        ({"inputs": [INPUT | {"name": "INPUT0"}]}, "INPUT0"),
        ({"inputs": [INPUT | {"datatype": "BYTES"}]}, "BYTES"),
        ({"inputs": [INPUT | {"shape": [3]}]}, "shape"),
        ({"inputs": [INPUT | {"data": None}]}, "data"),
        ({"inputs": [INPUT], "outputs": [{"name": "sum"}]}, "sum"),
        (
            {"inputs": [INPUT], "outputs": [{"name": "mean"}], "parameters": {"stats": False}},
            "mean",
        ),
        (
            {"inputs": [INPUT], "outputs": [{"name": "y", "parameters": {"classification": 2}}]},
            "cl",
        ),
        ({"inputs": [INPUT], "parameters": {"keep": True}}, "keep"),
        ({"inputs": [INPUT], "parameters": {"gamma": [1, 1]}}, "gamma"),
    ],
)
def test_mistakes(cpu_url, fields, word):
    reply = post(f"{cpu_url}/v2/models/layernorm/infer", json=fields)
    assert_error(reply, 422, "invalid_request", word)


@pytest.mark.parametrize(("size", "length"), [(7, None), (9, None), (8, "9999"), (8, "-1")])
def test_binary_data_that_does_not_add_up(cpu_url, size, length):
    header = json.dumps({"inputs": [SIZED]}).encode()
    reply = post(
        f"{cpu_url}/v2/models/layernorm/infer",
        content=header + bytes(size),
        headers={"inference-header-content-length": length or str(len(header))},
    )
    assert_error(reply, 400, "unreadable_body")


def test_what_other_clients_expect(cpu_url):
    assert get(f"{cpu_url}/v2/health/live").json() == {"live": True}
    assert get(f"{cpu_url}/v2/health/ready").json() == {"ready": True}
    assert get(f"{cpu_url}/v2/models/map/ready").json() == {"name": "map", "ready": True}
    fields = {"inputs": [INPUT], "parameters": {"op": "sum", "axes": [0]}}
    reply = post(f"{cpu_url}/v2/models/reduce/infer", json=fields).json()
    assert reply["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [], "data": [3]}]


def infer(url, model, fields, raw=b""):
    """The outputs of a request whose JSON is followed by `raw`."""
    header = json.dumps(fields, separators=",:").encode()
    sized = {"content-type": "application/octet-stream", HEADER_LENGTH: str(len(header))}
    headers = sized if raw else {"content-type": "application/json"}
    reply = post(f"{url}/v2/models/{model}/infer", content=header + raw, headers=headers)
    assert reply.status_code == 200, reply.text
    length = int(reply.headers.get(HEADER_LENGTH, len(reply.content)))
    result = triton.InferResult.from_response_body(reply.content, header_length=length)
    return {out["name"]: result.as_numpy(out["name"]) for out in result.get_response()["outputs"]}


@pytest.mark.parametrize("binary", [False, True])
def test_what_kserve_0_21_sends(cpu_url, binary):
    x = np.array([[1, 5, 2], [7, 0, 7]], np.float32)
    given = {"name": "x", "shape": [2, 3], "datatype": "FP32", "parameters": {"content_type": "np"}}
    if binary:
        given["parameters"]["binary_data_size"] = 24
    else:
        given["data"] = x.ravel().tolist()
    fields = {
        "id": "r1",
        "model_name": "reduce",
        "inputs": [given],
        "outputs": [{"name": "indices", "parameters": {"binary_data": binary}}, {"name": "y"}],
        "parameters": {"content_type": "np", "op": "max", "axes": 1},
    }
    outputs = infer(cpu_url, "reduce", fields, x.tobytes() * binary)
    assert {name: y.tolist() for name, y in outputs.items()} == {"indices": [1, 0], "y": [5, 7]}


def as_perf_analyzer(url, model, names):
    """It sends inputs in the order of their names, and asks for every output that is listed."""
    listed = sorted(out["name"] for out in get(f"{url}/v2/models/{model}").json()["outputs"])
    sized = {"datatype": "FP32", "shape": [4], "parameters": {"binary_data_size": 16}}
    return {
        "id": "",
        "inputs": [{"name": name, **sized} for name in sorted(names)],
        "outputs": [{"name": name, "parameters": {"binary_data": True}} for name in listed],
    }


def test_what_perf_analyzer_sends(cpu_url):
    beta, gamma, residual, x = inputs = X[0].T[[0, 1, 2, 0]]
    fields = as_perf_analyzer(cpu_url, "layernorm", ["x", "gamma", "beta", "residual"])
    outputs = infer(cpu_url, "layernorm", fields, inputs.tobytes())
    total = x.astype(float) + residual
    expected = {
        "inv_std": (total.var() + 1e-5) ** -0.5,
        "mean": total.mean(),
        "sum": total,
        "y": standardized(total, -1) * gamma + beta,
    }
    assert list(outputs) == list(expected)
    for name, y in outputs.items():
        np.testing.assert_allclose(y, expected[name], rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("model", "parameters", "names"),
    [
        ("layernorm", {}, ["inv_std", "mean", "y"]),
        ("layernorm", {"stats": False}, ["y"]),
        ("rmsnorm", {}, ["inv_std", "y"]),
        ("softmax", {}, ["y"]),
        ("reduce", {"op": "max"}, ["indices", "y"]),
        ("reduce", {"op": "sum"}, ["y"]),
        ("map", {"steps": "abs"}, ["y"]),
    ],
)
def test_asking_for_every_listed_output_gives_those_that_exist(cpu_url, model, parameters, names):
    fields = as_perf_analyzer(cpu_url, model, ["x"]) | {"parameters": parameters}
    assert list(infer(cpu_url, model, fields, bytes(16))) == names
