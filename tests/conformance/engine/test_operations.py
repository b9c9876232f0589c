"""The rules of each operation. The kernels' own cases are the harness's."""

import numpy as np
import pytest

from kernelserve import InvalidRequest, LimitExceeded
from kernelserve_api.requests import OPERATIONS
from tests.conformance.engine.checks import check

X = np.ones((2, 4, 6), np.float32)
INTEGERS = X.astype(np.int32)
RUNNING = {"running_mean": np.zeros(4), "running_var": np.ones(4)}
BOTH_SHAPES, BOTH_LENGTHS = r"\[4, 6\].*\[2, 4, 6\]", r"\[6\].*\[4\]"

REFUSALS = [
    ("layernorm", {"axes": 3}, "axes", "axis 3 is out of range for rank 3"),
    ("layernorm", {"axes": (2, -1)}, "axes", "axis 2 is repeated"),
    ("layernorm", {"x": np.float32(1)}, "axes", "out of range for rank 0"),
    ("layernorm", {"gamma": np.ones(4)}, "gamma", r"shape \[4\], but must have shape \[6\]"),
    ("layernorm", {"gamma": np.ones((4, 6))}, "gamma", "rank 3"),
    ("layernorm", {"gamma": np.ones((6, 4)), "axes": (2, 1)}, "gamma", r"shape \[4, 6\]"),
    ("layernorm", {"beta": np.ones((1, 2, 6))}, "beta", r"broadcast to \[2, 4, 6\]"),
    ("layernorm", {"residual": X[:1]}, "residual", r"\[1, 4, 6\], but must match"),
    ("layernorm", {"residual": X.astype(np.float16)}, "residual", "float16.*float32"),
    ("layernorm", {"x": X.astype(float), "acc_dtype": "float32"}, "acc_dtype", "narrower"),
    ("layernorm", {"out_dtype": "int32"}, "out_dtype", "int32, but the result is a float"),
    ("layernorm", {"instance": "fastest"}, "instance", "fastest"),
    ("layernorm", {"x": {"ref": "a"}}, "x", "batch"),
    ("rmsnorm", {"x": X[:0], "gamma": np.ones(5)}, "gamma", r"shape \[5\]"),
    ("softmax", {"axes": -4}, "axes", "axis -4"),
    ("groupnorm", {"groups": 3}, "groups", "3, which does not divide the 4 channels"),
    ("groupnorm", {"groups": 2, "channel_axis": 3}, "channel_axis", "axis 3"),
    ("groupnorm", {"groups": 2, "gamma": np.ones(2)}, "gamma", r"must have shape \[4\]"),
    ("reduce", {"op": "max", "x": X[:, :0], "axes": 1}, "x", "empty, and MAX"),
    ("reduce", {"op": "add", "axes": 0, "beta": 1, "prior": X}, "prior", r"shape \[4, 6\]"),
    ("reduce", {"op": "add", "x": INTEGERS, "alpha": 2}, "alpha", "ADD of int32 gives int64"),
    ("reduce", {"op": "max", "x": INTEGERS, "beta": 1, "prior": 1}, "beta", "gives int32"),
    ("reduce", {"op": "max", "x": INTEGERS, "post": "abs"}, "post", "needs a float result"),
    ("reduce", {"op": "add", "x": INTEGERS, "out_dtype": "int8"}, "out_dtype", "int8"),
    (
        "reduce",
        {"op": "min", "x": np.ones(129), "indices": 1, "indices_type": "indices_8bit"},
        "indices_type",
        "up to 127.*last index is 128",
    ),
    ("map", {"steps": "abs", "out_dtype": "int8"}, "out_dtype", "the result is a float"),
    ("map", {"steps": "abs", "instance": "other"}, "instance", "other"),
    ("layernorm_backward", {"dy": X[0]}, "dy", BOTH_SHAPES),
    ("layernorm_backward", {"dy": X, "dsum": X[0]}, "dsum", BOTH_SHAPES),
    ("layernorm_backward", {"dy": X, "instance": "fastest"}, "instance", "fastest"),
    ("rmsnorm_backward", {"x": X[:0], "dy": X}, "dy", r"\[2, 4, 6\].*\[0, 4, 6\]"),
    ("rmsnorm_backward", {"dy": X, "gamma": np.ones(4)}, "gamma", r"\[4\].*\[6\]"),
    ("softmax_backward", {"dy": X[0]}, "dy", BOTH_SHAPES),
    ("groupnorm_backward", {"dy": X[0], "groups": 2}, "dy", BOTH_SHAPES),
    ("groupnorm_backward", {"dy": X, "groups": 3}, "groups", "does not divide the 4 channels"),
    ("batchnorm", RUNNING | {"running_mean": np.ones(6)}, "running_mean", BOTH_LENGTHS),
    ("batchnorm", {"beta": np.ones(6)}, "beta", BOTH_LENGTHS),
    ("batchnorm", {"x": np.ones(4)}, "channel_axis", "axis 1 is out of range"),
    ("batchnorm_backward", {"dy": X[0]}, "dy", BOTH_SHAPES),
    (
        "batchnorm_backward",
        RUNNING | {"dy": X, "running_var": np.ones(6)},
        "running_var",
        BOTH_LENGTHS,
    ),
]


@pytest.mark.parametrize(
    ("operation", "fields", "field", "complaint"),
    REFUSALS,
    ids=[f"{operation}-{field}" for operation, _, field, _ in REFUSALS],
)
def test_a_refusal_names_the_field_and_the_values(cpu_ks, operation, fields, field, complaint):
    with pytest.raises(InvalidRequest, match=complaint) as refusal:
        cpu_ks.run(OPERATIONS[operation](**{"x": X} | fields))
    assert refusal.value.field == field


@pytest.mark.parametrize(
    ("operation", "fields"),
    [
        ("layernorm", {"x": X[:0], "stats": True, "residual": X[:0]}),
        ("layernorm", {"x": X[..., :0], "stats": True}),
        ("groupnorm", {"x": X[:, :0], "groups": 2}),
        ("softmax", {"x": X[..., :0]}),
        ("reduce", {"x": X[:0, :0], "op": "max", "axes": 1, "indices": 1, "keepdims": True}),
        ("map", {"x": X[:0], "steps": ["sincos"]}),
    ],
)
def test_empty_tensors_keep_their_shapes(node, operation, fields):
    first = check(node, operation, **fields)
    assert check(node, operation, **fields, instance=first.run.instance).run.instance == "empty"


@pytest.mark.parametrize("channel_axis", [0, 1, -1])
def test_groupnorm_takes_any_channel_axis(node, channel_axis):
    rng = np.random.default_rng(0)
    x, (gamma, beta) = rng.random((6, 6, 5, 6), np.float32), rng.random((2, 6), np.float32)
    check(node, "groupnorm", x=x, groups=2, gamma=gamma, beta=beta, channel_axis=channel_axis)


def test_groupnorm_at_the_highest_rank(cpu_ks):
    x = np.random.default_rng(0).random((2, 4, *[1, 2] * 5), np.float32)
    check(cpu_ks, "groupnorm", x=x, groups=2)


def test_weights_follow_ascending_axes_or_broadcast(cpu_ks):
    rng = np.random.default_rng(0)
    x, gamma, beta = rng.random((2, 4, 6)), rng.random((2, 6)), rng.random((1, 4, 1))
    check(cpu_ks, "layernorm", x=x, gamma=gamma, beta=beta, axes=(2, 0), stats=True)


def test_the_narrowest_index_type_holds_its_last_index(cpu_ks):
    _, index = cpu_ks.reduce(np.arange(128.0), "max", indices=1, indices_type="indices_8bit")
    assert (index.dtype, index) == (np.int8, 127)


def test_prior_is_not_read_when_beta_is_zero(cpu_ks):
    assert cpu_ks.reduce(X, "add", prior=np.full(7, np.nan)) == X.size


def test_integers_with_a_float_result_may_be_scaled(cpu_ks):
    y = cpu_ks.reduce(9 * INTEGERS, "avg", post="sqrt", alpha=2, out_dtype="float32")
    assert (y.dtype, y) == (np.float32, 6)


@pytest.mark.parametrize(("op", "length"), [("add", 2), ("add", 2**18), ("norm2", 1)])
def test_a_directed_root_after_a_reduction_is_rounded_once(node, op, length):
    x = np.full(length, 2 / length, np.float32)
    nearest = np.sqrt(np.float32(2))  # which is below the true root
    assert node.reduce(x, op, post="sqrt_ru") == np.nextafter(nearest, np.float32(2))


@pytest.mark.parametrize(
    ("operation", "fields"),
    [
        ("layernorm", {}),
        ("softmax", {"axes": 0}),
        ("reduce", {"op": "add"}),
        ("map", {"steps": []}),
        ("batchnorm", {}),
        ("layernorm_backward", {}),
        ("softmax_backward", {"axes": 0}),
    ],
)
@pytest.mark.parametrize("shape", [(2**58, 2), (2, 2**58)])
def test_a_tiny_request_for_a_huge_amount_of_work_meets_a_limit(node, operation, fields, shape):
    x = {"data": [1.0], "view": [{"broadcast": shape}]}
    tensors = {"x": x, "dy": x} if operation.endswith("_backward") else {"x": x}
    with pytest.raises(LimitExceeded):
        node.run(OPERATIONS[operation](**tensors, **fields))
