"""Expressions as the SDK builds them, with no service."""

import operator
import random
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from kernelserve import (
    AsyncRemoteTensor,
    Batch,
    BatchResult,
    Comparison,
    Description,
    Expression,
    InvalidRequest,
    MapRequest,
    NotFound,
    Placeholder,
    RemoteTensor,
    lazy,
)
from kernelserve._client import calls
from kernelserve_api.dtypes import DType
from kernelserve_api.formats import safetensors
from kernelserve_api.formats.requests import write_request
from kernelserve_api.operands import Resident
from kernelserve_api.tensors import operand_to_json, to_operand

VALUES = np.array([[1, 2, 3], [4, 5, 6]], np.int32)
A, B = {"id": "a"}, {"id": "b"}
OPERATORS = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "pow": operator.pow, "and": operator.and_, "or": operator.or_,
    "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge,
}  # fmt: skip
MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


class Fetching:
    """A sender that answers every call with the values."""

    def send(self, call):
        return VALUES


def remote(name="a", replica="r", kind=RemoteTensor):
    return kind(Fetching(), Resident(name, DType.INT32, VALUES.shape, replica))


def fn(name, *args, **fields):
    return {"fn": name, "args": list(args), **fields}


def form(expression):
    assert isinstance(expression, Expression)
    return operand_to_json(to_operand(expression))


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_of_handles_and_numbers_make_expressions(name):
    operate, placeholder = OPERATORS[name], Batch(None).map(VALUES)
    handles = [(remote(), A), (remote(kind=AsyncRemoteTensor), A), (lazy(remote()), A)]
    for a, written in [*handles, (placeholder, {"ref": "0.y"})]:
        assert form(operate(a, remote("b"))) == fn(name, written, B)
        assert form(operate(a, 2)) == fn(name, written, 2)
        mirrored = fn(MIRRORED[name], written, 0.5) if name in MIRRORED else fn(name, 0.5, written)
        assert form(operate(0.5, a)) == mirrored


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda a: abs(-a), fn("abs", fn("neg", A))),
        (lambda a: ~+a, fn("not", A)),
        (lambda a: a == 1, fn("eq", A, 1)),
        (lambda a: remote("b") != a, fn("ne", A, B)),
        (lambda a: np.maximum(remote("b"), a), fn("maximum", B, A)),
        (lambda a: np.where(a, 0, -np.inf), fn("where", A, 0, "-Infinity")),
        (lambda a: np.clip(a, -1, 1.5), fn("clamp", A, -1, 1.5)),
        (lambda a: np.clip(a, None, 1), fn("minimum", A, 1)),
        (lambda a: np.clip(a, a_min=0, a_max=None), fn("maximum", A, 0)),
        (lambda a: np.clip(a, -(2**40), None), A),
        (lambda a: np.clip(remote("b"), a, 2), fn("clamp", B, A, 2)),
        (np.round, fn("round", A)),
        (lambda a: a.astype(ml_dtypes.bfloat16), fn("cast", A, dtype="bfloat16")),
        (lambda a: a.astype(bool), fn("cast", A, dtype="bool")),
        (lambda a: a.apply("gelu"), fn("gelu", A)),
        (lambda a: a.apply("minimum", remote("b")), fn("minimum", A, B)),
        (lambda a: a.apply({"fn": "pow", "base": 2}), fn("pow", 2.0, A)),
    ],
)
def test_spellings(build, expected):
    assert form(build(lazy(remote()))) == expected


@pytest.mark.parametrize("other", [VALUES + 1, np.array(2), np.float32(2), np.float64(2)])
def test_numpy_fetches_a_remote_tensor_and_joins_an_expression(other):
    for name, operate in OPERATORS.items():
        for order in 1, -1:
            joined = to_operand(operate(*[lazy(remote()), other][::order]))
            assert to_operand(other) in joined.tensors
            if name not in ("and", "or"):
                expected = operate(*[VALUES, other][::order])
                fetched = operate(*[remote(), other][::order])
                np.testing.assert_array_equal(fetched, expected, strict=True)


def test_handles_keep_their_identity():
    for a in remote(), remote(kind=AsyncRemoteTensor), Batch(None).map(VALUES):
        assert (a == a, a == a[:], a == 1, a != 1, bool(a)) == (True, False, False, True, True)
        assert {a: 1}[a] == 1
    assert np.abs(remote()).sum() == np.sum(remote()) == 21


@pytest.mark.parametrize(
    ("misuse", "kind", "advice"),
    [
        (np.arctan, TypeError, r"no arctan: .*ks\.map"),
        (np.add.reduce, TypeError, "no add.reduce"),
        (np.sum, TypeError, "no sum"),
        (lambda e: np.exp(e, dtype="f4"), TypeError, "astype"),
        (lambda e: operator.iadd(VALUES.copy(), e), TypeError, r"a = a \+ b"),
        (lambda e: np.round(e, 2), TypeError, "scale it"),
        (lambda e: 0 < e < 1, TypeError, "use &"),
        (np.asarray, InvalidRequest, r"ks\.map"),
        (np.where, InvalidRequest, "where takes 3 arguments, got 1"),
        (lambda e: e + np.ones(2), InvalidRequest, r"\[2, 3\] and \[2\], which do not broadcast"),
        (lambda e: e + 2**31, InvalidRequest, "int32, which cannot hold"),
        (lambda e: -(e > 0), InvalidRequest, "not defined for bool"),
        (lambda e: e.apply("gleu"), InvalidRequest, "did you mean 'gelu'"),
        (lambda e: e.astype("complex64"), InvalidRequest, "complex64"),
        (lambda e: e.astype(None), InvalidRequest, "needs a dtype"),
        (lambda e: sum(remote(str(n)) * e for n in range(8)), InvalidRequest, "8 different"),
        (lambda e: e + None, TypeError, "unsupported operand"),
        (hash, TypeError, "unhashable"),
    ],
)
def test_a_mistake_is_raised_where_it_is_made(misuse, kind, advice):
    with pytest.raises(kind, match=advice):
        misuse(lazy(remote()))


def test_doubling_stops_at_the_limit():
    e = lazy(VALUES)
    for _ in range(8):
        e = e + e
    assert len(to_operand(-e).tensors) == 1
    assert len(repr(e)) < 300
    with pytest.raises(InvalidRequest, match="more than 256 functions"):
        e + e


def test_repr():
    e = (lazy(VALUES) * remote() + 0).astype("float16")
    assert repr(e) == "Expression(float16, shape=(2, 3), cast(add(mul(t0, t1), 0), float16))"


def test_an_array_counts_once_whatever_its_layout():
    e = sum(lazy(VALUES.T) * np.float32(2) + VALUES.T for _ in range(9))
    assert len(to_operand(e).tensors) == 2


def test_a_bare_id_has_no_outline_but_still_computes():
    e = lazy(A) + 1
    assert form(e) == fn("add", A, 1)
    for fact in "shape", "dtype":
        with pytest.raises(InvalidRequest, match=f"whose {fact} was not given"):
            getattr(e, fact)


NUMPY_TYPES = [each.numpy for each in DType if each.numpy.isbuiltin == 1]
NEEDING_FLOATS = (np.exp, np.log1p, np.sqrt, np.tanh, np.sin)
BY_ARITY = {
    1: (*NEEDING_FLOATS, np.abs, np.negative, np.square, np.isnan, np.logical_not),
    2: (np.add, np.subtract, np.multiply, np.divide, np.minimum, np.less, np.logical_or),
    3: (np.where,),
}


def random_pair(rng, depth):
    """An expression, and the array that NumPy makes of the same."""
    if not depth:
        shape = [rng.choice([1, n, n]) for n in (4, 2, 3)[rng.randrange(4) :]]
        array = np.ones(shape, rng.choice(NUMPY_TYPES))
        return lazy(array), array
    arity = rng.choice([1, 2, 2, 3])
    function = rng.choice(BY_ARITY[arity])
    pairs = [random_pair(rng, depth - 1), random_pair(rng, rng.randrange(depth))][:arity]
    if arity == 3 or (arity == 2 and rng.random() < 0.3):
        pairs[arity - 1 :] = [(rng.choice([True, 3, 0.5]),) * 2]
    rng.shuffle(pairs)
    ours, theirs = zip(*pairs, strict=True)
    if function in NEEDING_FLOATS and theirs[0].itemsize == 1:
        theirs = [theirs[0].astype("f4")]  # where NumPy takes float16
    try:
        expected = np.asarray(function(*theirs))
    except TypeError:
        with pytest.raises(InvalidRequest, match="bool"):
            function(*ours)
        return random_pair(rng, depth)
    return function(*ours), expected


def test_types_and_shapes_are_numpys():
    rng = random.Random(0)
    with np.errstate(all="ignore"):
        for _ in range(500):
            e, expected = random_pair(rng, 3)
            for each in e, lazy(to_operand(e)):
                assert (each.dtype, each.shape) == (expected.dtype, expected.shape), e


def test_placeholders_have_outlines_after_a_long_chain():
    batch = Batch(None)
    x = batch.map(lazy(VALUES[:, :1]) * np.ones(5, np.int8))
    assert (x.dtype, x.shape) == ("int32", (2, 5))
    for _ in range(2000):
        x = batch.map({"fn": "add", "args": [x, x]})
    y, at = batch.reduce(x.T / 2, "max", axes=1, indices="flattened_indices")
    assert (y.dtype, at.dtype, (y[:, None] > at).shape) == ("float64", "int32", (5, 5))


def test_a_weight_s_gradient_is_shaped_as_gamma_or_as_gamma_would_be():
    batch, x = Batch(None), np.ones((2, 4, 6), np.float16)
    for (dx, *others), shape in [
        (batch.layernorm_backward(x, x, axes=(2, 0)), (2, 6)),
        (batch.rmsnorm_backward(x, x, gamma=np.ones((1, 4, 1))), (1, 4, 1)),
        (batch.groupnorm_backward(x, x, groups=2), (4,)),
        (batch.batchnorm_backward(x, x, channel_axis=-1), (6,)),
        (batch.batchnorm(x, running_mean=x[0, :, 0], running_var=x[0, :, 0], stats=True), (4,)),
    ]:
        assert (dx.dtype, dx.shape) == ("float16", x.shape)
        assert {(other.dtype.name, other.shape) for other in others} == {("float32", shape)}


def test_a_placeholder_of_another_batch_is_seen_in_an_expression():
    batch, other = Batch(None), Batch(None)
    ours, theirs = batch.map(VALUES), other.map(VALUES)
    with pytest.raises(InvalidRequest, match=r"x\.args\[1\] is not an output of this batch"):
        batch.map(ours + theirs)
    with pytest.raises(InvalidRequest, match="outside a batch"):
        write_request(MapRequest(x=ours + 1))
    with pytest.raises(InvalidRequest, match="not an output of this batch"):
        batch.run(ours + 1)


def test_an_array_that_steps_share_is_sent_once():
    batch = Batch(None)
    outputs = [batch.map(x) for x in (VALUES.T, lazy(VALUES.T) + 1, fn("abs", VALUES.T))]
    body = write_request(batch._request(outputs, False))
    assert len(safetensors.read(b"".join(body.parts))[0]) == 1


def test_an_expression_goes_to_the_replica_of_its_tensors():
    e = lazy(VALUES) * remote()
    assert calls.run(MapRequest(x=e), None).replica == calls.put(e, None).replica == "r"
    with pytest.raises(NotFound, match="different replicas"):
        calls.run(MapRequest(x=e + remote("b", replica="other")), None)


def test_a_step_gives_its_named_tuple_of_placeholders():
    batch = Batch(None)
    description, comparison = batch.describe(VALUES, axes=0), batch.compare(VALUES, VALUES)
    assert (type(description), type(comparison)) == (Description, Comparison)
    assert isinstance(description.mean, Placeholder)
    assert (description.mean.dtype, description.mean.shape) == ("float64", (3,))


def test_a_batch_returns_a_named_tuple_in_its_place():
    names = ["0.y", *(f"1.{field}" for field in Description._fields)]
    batch = Batch(SimpleNamespace(send=lambda _: BatchResult({name: name for name in names}, {})))
    y, description = batch.map(VALUES), batch.describe(VALUES)
    first, second = batch.run(y, description)
    assert (first, type(second), second.std) == ("0.y", Description, "1.std")
    assert batch.run().std == "1.std"
