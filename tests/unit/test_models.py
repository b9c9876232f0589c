"""The request models: what they accept, what they refuse, and what their schemas say."""

import array
import asyncio
import copy
import json
import pickle
import random
from contextlib import closing

import jsonschema_rs
import ml_dtypes
import numpy as np
import pytest

from kernelserve import (
    BatchRequest,
    IndicesType,
    InvalidRequest,
    KernelServeError,
    LayernormInstance,
    LayernormRequest,
    LimitExceeded,
    MapRequest,
    NanPropagation,
    ReduceRequest,
    ReduceTensorOp,
    format_array,
)
from kernelserve_api.formats.media import Format
from kernelserve_api.formats.replies import write_tensor
from kernelserve_api.formats.requests import read_request, write_request
from kernelserve_api.requests import OPERATIONS, ProfileRequest, PutRequest

MODELS = [*OPERATIONS.values(), BatchRequest, ProfileRequest, PutRequest]
INSTANCE = {
    "block_size": 256,
    "m_thread_cluster_size": 8,
    "k_thread_cluster_size": 32,
    "m_thread_slice_size": 1,
    "k_thread_slice_size": 8,
    "xy_src_vector_dim": 1,
    "x_src_vector_size": 4,
    "gamma_src_vector_dim": 1,
    "gamma_src_vector_size": 4,
    "beta_src_vector_dim": 1,
    "beta_src_vector_size": 4,
    "y_dst_vector_size": 4,
}
VIEW = [
    {"slice": [{"start": 0, "stop": 4, "step": -2}, 3, None]},
    {"permute": [1, 0]},
    {"merge": [0, 1]},
    {"unmerge": {"axis": 0, "shape": [2, 3]}},
    {"reshape": [-1, 6]},
    {"pad": {"widths": [[0, 0], [1, 2]], "value": "-Infinity"}},
    {"broadcast": [8, 2, 6]},
]
CAST = {"fn": "cast", "args": [{"id": "a"}], "dtype": "int8"}
SAMPLES = [
    *((model, model.example) for model in MODELS),
    (LayernormRequest, {"x": {"id": "a", "view": VIEW}, "instance": INSTANCE, "keep": ["y"]}),
    (MapRequest, {"x": {"fn": "where", "args": [True, CAST, "-Infinity"]}}),
    (
        ReduceRequest,
        {"x": {"dtype": "int8", "shape": [1], "base64": "AQ=="}, "op": 2, "pre": "abs"},
    ),
]


@pytest.mark.parametrize(
    "spelling", ["AVG", "avg", "Mean", 5, 5.0, "5", np.int8(5), ReduceTensorOp.AVG]
)
def test_an_enum_is_read_by_name_or_number_and_written_by_name(spelling):
    request = ReduceRequest(x=[1], op=spelling)
    assert request.op is ReduceTensorOp.AVG
    assert json.loads(request.model_dump_json())["op"] == "AVG"


@pytest.mark.parametrize("model", MODELS)
def test_null_means_the_default(model):
    nulls = {name: None for name in model.model_fields if name not in model.example}
    assert (
        model(**model.example | nulls).model_dump_json() == model(**model.example).model_dump_json()
    )


@pytest.mark.parametrize(
    ("operation", "fields", "field", "message"),
    [
        ("reduce", {}, "op", "required"),
        ("reduce", {"op": 9}, "op", r"MUL_NO_ZEROS \(8\), got 9"),
        ("reduce", {"op": True}, "op", "got True"),
        ("reduce", {"op": NanPropagation.PROPAGATE_NAN}, "op", "PROPAGATE_NAN"),
        ("reduce", {"op": 0, "axis": None}, "axis", "did you mean 'axes'"),
        ("reduce", {"op": 0, "axes": [True]}, "axes", "integer, got True"),
        ("reduce", {"op": 0, "axes": 1.5}, "axes", "1.5"),
        ("reduce", {"op": 0, "keepdims": "no"}, "keepdims", "'no'"),
        ("reduce", {"op": 0, "indices": 1}, "indices", "op is ADD"),
        ("reduce", {"op": 0, "beta": 2}, "prior", "beta is 2"),
        ("reduce", {"op": 0, "alpha": "NaN"}, "alpha", "finite"),
        ("reduce", {"op": 0, "keep": ["indices"]}, "keep", "'indices'"),
        ("reduce", {"op": 0, "pre": ["sincos"]}, "pre", "only in map"),
        ("layernorm", {"epsilon": -1}, "epsilon", "-1"),
        ("layernorm", {"epsilon": np.inf}, "epsilon", "inf"),
        ("layernorm", {"axes": []}, "axes", "at least one"),
        ("layernorm", {"acc_dtype": "float16"}, "acc_dtype", "float16"),
        ("layernorm", {"gamma": np.ones(2, complex)}, "gamma", "'complex128'"),
        ("layernorm", {"gamma": np.ma.masked_equal([1, 2], 1)}, "gamma", "masked"),
        ("layernorm", {"gamma": np.ones((1,) * 13)}, "gamma", "rank is 13"),
        ("layernorm", {"instance": INSTANCE | {"block_size": 100}}, "instance", "multiple of 64"),
        ("rmsnorm", {"beta": [1]}, "beta", "unknown field"),
        ("groupnorm", {"groups": 0}, "groups", "got 0"),
        ("softmax_backward", {}, "dy", "required"),
        ("layernorm_backward", {"dy": [1], "post": "abs"}, "post", "unknown field"),
        ("batchnorm", {"momentum": 1.5}, "momentum", "1.5"),
        ("batchnorm", {"running_mean": [0]}, "running_var", "the other running statistic"),
        ("batchnorm_backward", {"dy": [1], "training": False}, "running_mean", "training is false"),
        ("map", {"steps": ["sincos", "sincos"]}, "steps", "once"),
        ("map", {"steps": ["pow"]}, "steps", "a base or an exponent"),
        ("map", {"steps": [{"fn": "exp", "base": 2}]}, "steps", "exp takes no"),
        ("map", {"steps": ["abs", "x; y"]}, "steps", r"steps\[1\].*'x; y'"),
    ],
)
def test_refusals(operation, fields, field, message):
    with pytest.raises(InvalidRequest, match=message) as refusal:
        OPERATIONS[operation](x=[1], **fields)
    assert (refusal.value.field, refusal.value.status) == (field, None)


def test_chains_and_views_have_limits():
    assert len(MapRequest(x=[1], steps=["abs"] * 64).steps) == 64
    with pytest.raises(LimitExceeded, match="steps has 65 functions, over the limit of 64"):
        MapRequest(x=[1], steps=["abs"] * 65)
    with pytest.raises(LimitExceeded, match="view has 65 transforms, over the limit of 64"):
        PutRequest(x={"id": "a", "view": [{"reshape": [-1]}] * 65})


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"block_size": 2048}, "up to 1024"),
        ({"m_thread_cluster_size": 4}, "multiply"),
        ({"block_size": 192, "k_thread_cluster_size": 24}, "power of two"),
        ({"m_thread_slice_size": 0}, "positive"),
        ({"m_thread_slice_size": 9}, "at most 64"),
        ({"gamma_src_vector_dim": 2}, "0 .along M. or 1"),
        ({"beta_src_vector_size": 3}, "1, 2, 4 or 8"),
        ({"k_thread_slice_size": 6}, "divide k_thread_slice_size"),
        ({"xy_src_vector_dim": 0, "x_src_vector_size": 1}, "y_dst.* divide m_thread_slice_size"),
    ],
)
def test_an_instance_is_refused_with_the_rule_that_it_breaks(change, rule):
    with pytest.raises(InvalidRequest, match=rule):
        LayernormInstance(**INSTANCE | change)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": {"ref": "c.y"}}, "'c.y' is neither"),
        ({"x": {"ref": "b.y"}}, "'b.y' is neither"),
        ({"x": {"ref": "a.mean"}}, r"\['a.y'\]"),
        ({"operation": "conv"}, "'conv'"),
        ({"log": 3}, "log"),
        ({"keep": True}, "field of the batch"),
    ],
)
def test_a_batch_error_names_its_step(second, message):
    step = {"operation": "softmax", "x": [1]}
    with pytest.raises(InvalidRequest, match=message) as refusal:
        BatchRequest(
            steps=[step | {"name": "a"}, step | {"name": "b"} | second, step | {"name": "c"}]
        )
    assert refusal.value.step == "b"
    again = pickle.loads(pickle.dumps(refusal.value))
    assert (type(again), again.to_json()) == (InvalidRequest, refusal.value.to_json())


@pytest.mark.parametrize(("model", "fields"), SAMPLES)
def test_a_request_survives_the_wire_and_pickling(model, fields):
    request = model(**fields)
    jsonschema_rs.validate(model.model_json_schema(), fields)
    body = b"".join(write_request(request).parts)
    for again in (
        read_request(model, body, Format.SAFETENSORS),
        read_request(model, request.model_dump_json().encode(), Format.JSON),
        pickle.loads(pickle.dumps(request)),
        model.model_validate(request.model_dump()),
        model.model_validate_json(request.model_dump_json()),
    ):
        assert again == request
        assert again.model_dump_json() == request.model_dump_json()


def test_requests_compare_by_value():
    x = np.float32([[1, np.nan]])
    request, same = (ReduceRequest(x=given, op=0) for given in (x, x.astype(">f4")))
    assert (request, hash(request)) == (same, hash(same))
    for other in (-x, x.T, x.astype("f8"), {"id": "a"}):
        assert request != ReduceRequest(x=other, op=0)
    assert PutRequest(x={"id": "a"}) != PutRequest(x={"id": "a", "view": VIEW})
    assert np.asarray(request.x) is x


def test_a_copy_reads_its_update_as_the_constructor_does():
    request = ReduceRequest(x=[1], op="max", axes=0, indices=1)
    changed = request.model_copy(update={"x": np.ones(2), "indices": "no_indices", "axes": None})
    assert changed == ReduceRequest(x=np.ones(2), op="max")
    with pytest.raises(InvalidRequest, match="op is ADD"):
        request.model_copy(update={"op": "sum"})
    with pytest.raises(InvalidRequest, match="multiple of 64"):
        LayernormInstance(**INSTANCE).model_copy(update={"block_size": 3})


@pytest.mark.parametrize(
    ("value", "field"),
    [({"x": [1], "op": "no"}, "op"), ({"x": [1], "op": 0, "axis": 0}, "axis"), ([1], None)],
)
def test_every_way_of_making_a_request_refuses_alike(value, field):
    with pytest.raises(InvalidRequest) as from_python:
        ReduceRequest.model_validate(value)
    with pytest.raises(InvalidRequest) as from_json:
        ReduceRequest.model_validate_json(json.dumps(value))
    assert from_python.value.field == from_json.value.field == field


@pytest.mark.parametrize("sent", Format)
def test_a_mislabelled_body_is_called_that(sent):
    body = b"".join(write_tensor(np.ones(2), sent).parts)
    for label in set(Format) - {sent}:
        with pytest.raises(InvalidRequest, match=f"is {label}, but .* like {sent}") as refusal:
            read_request(PutRequest, body, label)
        assert refusal.value.code == "unreadable_body"


def test_buffers_are_tensors_and_other_things_are_refused_with_a_hint():
    for given in (array.array("f", [1, 2]), memoryview(np.float32([1, 2]))):
        np.testing.assert_array_equal(PutRequest(x=given).x.source, np.float32([1, 2]), strict=True)
    with pytest.raises(InvalidRequest, match="an id is written"):
        PutRequest(x="7392faa4")
    with closing(asyncio.sleep(0)) as call, pytest.raises(InvalidRequest, match="not awaited"):
        PutRequest(x=call)


ODD_VALUES = [
    *(None, True, 0, -1, 1, 2.0, 1.5, 1e300, 10**30, 10**350),
    *("", "y", "max", "NaN", "\ud800", "z" * 10_000),
    *([], [0], [[]], [None], ["y"], [0.5] * 10_000, {}, {"\ud800": 1}, {"id": "a"}, {"ref": "a"}),
]


def containers(value):
    if isinstance(value, dict | list) and value:
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


@pytest.mark.parametrize(("model", "fields"), SAMPLES)
def test_odd_values_are_refused_briefly_or_fit_the_schema(model, fields):
    rng = random.Random(0)
    schema = jsonschema_rs.validator_for(model.model_json_schema())
    outcomes, longest = set(), 0
    for _ in range(400):
        changed = copy.deepcopy(fields)
        parent = rng.choice([changed, *containers(changed)])
        keys = model.model_fields if parent is changed else parent
        key = rng.choice(list(keys)) if isinstance(parent, dict) else rng.randrange(len(parent))
        parent[key] = rng.choice(ODD_VALUES)
        try:
            read_request(model, json.dumps(changed).encode(), Format.JSON)
        except KernelServeError as error:
            outcomes.add("refused")
            longest = max(longest, len(json.dumps(error.to_json(), ensure_ascii=False).encode()))
        else:
            outcomes.add("accepted")
            assert schema.is_valid(changed), changed
    assert outcomes == {"refused", "accepted"}
    assert longest < 800


def test_arrays_of_any_layout_and_lists_of_them():
    x = np.arange(24, dtype="f4").reshape(4, 6)
    assert PutRequest(x=x).x.source is x
    for given in (x.T, x[::-1, ::2], x.astype(">f4"), np.broadcast_to(x[0], (3, 6)), x[0, 1]):
        got = PutRequest(x=given).x.source
        assert (got.flags.c_contiguous, got.dtype) == (True, np.float32)
        np.testing.assert_array_equal(got, given)
    np.testing.assert_array_equal(PutRequest(x=list(x)).x.source, x.astype("f8"), strict=True)
    request = ReduceRequest(x=x, op=0, axes=np.array([1]), out_dtype=np.float16, indices_type=3)
    assert (request.axes, request.out_dtype) == ((1,), "float16")
    assert request.indices_type is IndicesType.INDICES_8BIT


class Exported:
    """An array that offers DLPack alone."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_is_tried_where_the_array_protocol_fails():
    class Refusing(Exported):
        def __array__(self, *_, **__):
            raise TypeError("no such type")

    assert PutRequest(x=Refusing(np.arange(3))) == PutRequest(x=np.arange(3))


def test_any_object_with_dlpack_is_a_tensor():
    x = np.arange(6, dtype="f4").reshape(2, 3)
    assert np.shares_memory(PutRequest(x=Exported(x)).x.source, x)
    np.testing.assert_array_equal(PutRequest(x=Exported(x.T)).x.source, x.T, strict=True)
    with pytest.raises(InvalidRequest, match=r"NumPy cannot read .*byte order"):
        PutRequest(x=Exported(x.astype(">f4")))


def test_format_array():
    assert format_array("x", [1, 2, 3]) == "x size 3, {1, 2, 3, }"
    assert format_array("x", np.arange(1.0, 4), indexed=True) == "x size 3, {[0] 1, [1] 2, [2] 3, }"
    assert format_array("x", []) == "x size 0, {}"
    assert (
        format_array("x", np.arange(10**6), limit=4)
        == "x size 1000000, {0, 1, ..., 999998, 999999, }"
    )
    assert format_array("x", np.float16([65504, 0.1, np.nan])) == "x size 3, {65504, 0.1, nan, }"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_printed_floats_keep_their_value(dtype):
    x = np.frombuffer(np.random.default_rng(0).bytes(4000), dtype)
    with np.errstate(invalid="ignore"):
        x = x[np.isfinite(x)]
    printed = format_array("x", x, limit=None).partition("{")[2].split(", ")[:-1]
    assert np.array([float(text) for text in printed]).astype(dtype).tobytes() == x.tobytes()


def test_a_step_s_name_is_sent_unless_it_is_its_position():
    step = {"operation": "softmax", "x": {"id": "a"}}
    batch = BatchRequest(steps=[step, step | {"name": "3"}, step, step | {"name": "1"}])
    body = b"".join(write_request(batch).parts)
    assert body.count(b"name") == 2
    assert read_request(BatchRequest, body, Format.SAFETENSORS) == batch
