"""Expressions from their JSON form to a validated request, and back."""

import json
import pickle

import numpy as np
import pytest

from kernelserve import BatchRequest, CompareRequest, LayernormRequest, MapRequest
from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, LimitExceeded
from kernelserve_api.formats import safetensors
from kernelserve_api.formats.media import Format
from kernelserve_api.formats.requests import Limits, read_request, write_request
from kernelserve_api.formulas import Apply, Number, Read
from kernelserve_api.requests import PutRequest
from kernelserve_api.tensors import operand_to_json, to_operand

A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(3, dtype=np.int8)
ID, FLIP = {"id": "t"}, [{"permute": [1, 0]}]


def fn(name, *args, **fields):
    return {"fn": name, "args": list(args), **fields}


def ref(name, **fields):
    return {"ref": name, **fields}


def chain(length, leaf=ID):
    for _ in range(length):
        leaf = fn("add", leaf, 1)
    return leaf


def total(terms):
    first, *rest = terms
    for term in rest:
        first = fn("add", first, term)
    return first


def from_json(model, text, **options):
    text = text if isinstance(text, str) else json.dumps(text)
    return read_request(model, text.encode(), Format.JSON, **options)


def from_safetensors(model, tensors, fields, **options):
    body = b"".join(safetensors.write(tensors, {"request": json.dumps(fields)}))
    return read_request(model, body, Format.SAFETENSORS, **options)


def sent(request):
    """The request that the service reads, and the tensors of its body."""
    body = b"".join(write_request(request).parts)
    return read_request(type(request), body, Format.SAFETENSORS), safetensors.read(body)[0]


def test_the_formula_is_postfix():
    x = to_operand(fn("cast", fn("sub", A, fn("mul", ID, 0.5)), dtype="float16"))
    assert x.source.formula == (
        *(Read(0), Read(1), Number(0.5)),
        *(Apply("mul"), Apply("sub"), Apply("cast", DType.FLOAT16)),
    )
    assert x.tensors[0].source is A
    assert x.tensors[1].source.id == "t"


@pytest.mark.parametrize(
    "number", [2, 2.0, -0.0, True, False, 2**64 - 1, 10**300, 1e22, "NaN", "Infinity", "-Infinity"]
)
def test_a_number_keeps_its_kind_and_value(number):
    form = fn("add", ID, number)
    for request in from_json(MapRequest, {"x": form}), sent(MapRequest(x=form))[0]:
        assert repr(operand_to_json(request.x)) == repr(form)


def test_numpy_scalars_are_tensors():
    x = to_operand(fn("clamp", ID, np.float64(1), np.int8(2)))
    assert [(t.source.dtype, t.source.shape) for t in x.tensors[1:]] == [("f8", ()), ("i1", ())]


@pytest.mark.parametrize(
    ("number", "dtype"), [(2, "i8"), (2.0, "f8"), (True, "?"), (2**63, "u8"), (2**70, "f8")]
)
def test_among_numbers_alone_the_first_is_a_tensor(number, dtype):
    x = to_operand(fn("add", fn("abs", number), 3))
    assert x.source.formula == (Read(0), Apply("abs"), Number(3), Apply("add"))
    assert x.tensors == (to_operand(np.array(number, dtype)),)


def test_pow_may_be_spelled_as_a_step():
    assert to_operand(fn("pow", ID, base=2)) == to_operand(fn("pow", 2.0, ID))
    assert to_operand(fn("pow", ID, exponent=2)) == to_operand(fn("pow", ID, 2.0))


def test_the_same_tensor_counts_once():
    def alike():
        return [{"id": "t"}, {"id": "t", "view": FLIP}, ref("a"), A[:], A.T, [1, 2], np.int8(3)]

    assert len(to_operand(total(alike() * 2 + alike())).tensors) == 7


def test_tensors_that_only_look_alike_stay_apart():
    padded = [ID | {"view": [{"pad": {"widths": [[1, 1]], "value": v}}]} for v in (0.0, -0.0)]
    different = [A, A.copy(), [0.0], [-0.0], [[0.0]], {"data": [0], "dtype": "int64"}, *padded]
    assert len(to_operand(total(different)).tensors) == 8


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (fn("gelu_tan", ID), "unknown function 'gelu_tan': did you mean 'gelu_tanh'?"),
        (fn("?", ID), "unknown function '?': the functions are exp, "),
        (fn("sincos", ID), "sincos has two results"),
        (fn(["abs"], ID), "an expression needs fn"),
        ({"args": [ID]}, "an expression needs fn"),
        ({"fn": "abs"}, "abs needs args, a list"),
        ({"fn": "abs", "args": ID}, "abs needs args, a list"),
        ({"fn": "abs", "arg": [ID]}, "unknown field 'arg': did you mean 'args'?"),
        (fn("abs"), "abs takes 1 argument, got 0"),
        (fn("where", ID, 1), "where takes 3 arguments, got 2"),
        (fn("pow", ID, 2, base=2), "pow takes 1 argument, got 2"),
        (fn("pow", ID, base=2, exponent=2), "pow takes a base or an exponent"),
        (fn("abs", ID, base=2), "abs takes no base"),
        (fn("cast", ID), "cast needs a dtype"),
        (fn("cast", ID, dtype="half"), "the dtype 'half' is not one of"),
        (fn("abs", ID, dtype="int8"), "abs takes no dtype"),
        (fn("abs", ID, view=FLIP), "an expression takes no view"),
        (10**309, "float64 cannot hold"),
        (None, "expected an array"),
        ("nan", "expected an array"),
        ([[1], []], "the lists are ragged"),
        (ref("nothing"), "the ref 'nothing' "),
    ],
)
def test_an_error_points_to_its_place(bad, problem):
    x = fn("add", 1, fn("mul", bad, ID))
    batch = {"steps": [{"operation": "map", "x": x}]}
    for read, before in [
        (lambda: from_json(MapRequest, {"x": x}), ""),
        (lambda: from_safetensors(LayernormRequest, {"gamma": B}, {"x": x}), ""),
        (lambda: from_json(BatchRequest, batch), "step '0': "),
    ]:
        with pytest.raises(InvalidRequest) as caught:
            read()
        assert str(caught.value).startswith(f"{before}x.args[1].args[0]: {problem}")
        assert (caught.value.message, caught.value.field) == (str(caught.value), "x")


def test_the_ninth_tensor_is_refused():
    tensors = [{"id": str(n)} for n in range(9)]
    assert len(MapRequest(x=total(tensors[:8])).x.tensors) == 8
    with pytest.raises(InvalidRequest, match=r"^x\.args\[1\]: .* more than 8 different tensors"):
        MapRequest(x=total(tensors))


def test_the_longest_chain_survives_every_form():
    request = MapRequest(x=chain(256, A))
    assert sent(request)[0] == request
    assert from_json(MapRequest, {"x": operand_to_json(request.x)}) == request
    assert pickle.loads(pickle.dumps(request)) == request
    batch = BatchRequest(inputs={"a": request.x}, steps=[{"operation": "map", "x": chain(256)}])
    read = sent(batch)[0]
    assert (read.inputs["a"], read.steps) == (request.x, batch.steps)


@pytest.mark.parametrize("length", [257, 300, 50_000])
@pytest.mark.parametrize(
    ("start", "end"), [('{"fn":"abs","args":[', "]}"), ('{"args": [', '], "fn": "abs"}')]
)
def test_a_longer_chain_is_refused_in_its_field(length, start, end):
    text = '{"x":[1],"gamma":' + start * length + r'{"id":"é\\\"]"}' + end * length + "}"
    with pytest.raises(InvalidRequest, match=r"^gamma\.args\[0\].{,200} more than 256 functions"):
        from_json(LayernormRequest, text, limits=Limits(json_depth=4))


def test_cycles_and_shared_parts_count_as_written():
    cycle, doubled = fn("abs"), ID
    cycle["args"].append(cycle)
    for _ in range(100):
        doubled = fn("add", doubled, doubled)
    for x in cycle, doubled:
        with pytest.raises(InvalidRequest, match="more than 256 functions"):
            MapRequest(x=x)


def test_other_nesting_is_still_limited():
    with pytest.raises(LimitExceeded, match="nesting"):
        from_json(MapRequest, '{"x":{"fn":"abs","args":[' + "[" * 99 + "]" * 99 + "]}}")


def test_the_limit_on_chains_is_not_one_on_expressions():
    assert from_json(MapRequest, {"x": chain(9)}, limits=Limits(chain_steps=2)).x.tensors


def test_refs_name_the_tensors_of_a_body():
    fields = {"x": fn("mul", ref("w", view=FLIP), ref("axes")), "gamma": ref("axes")}
    request = from_safetensors(LayernormRequest, {"w": A, "axes": B}, fields)
    flipped = {"data": A, "dtype": "float32", "view": FLIP}
    assert request == LayernormRequest(x=fn("mul", flipped, B), gamma=B)


def test_a_field_may_be_an_expression_of_the_tensor_named_for_it():
    fields = {"gamma": fn("add", ref("gamma"), 1), "residual": ref("x")}
    request = from_safetensors(LayernormRequest, {"x": A, "gamma": B}, fields)
    assert request == LayernormRequest(x=A, gamma=fn("add", B, 1), residual=A)


def test_a_query_may_hold_an_expression():
    query = [("x", json.dumps(fn("abs", ref("w"))))]
    request = from_safetensors(PutRequest, {"w": A}, {}, query=query)
    assert request == PutRequest(x=fn("abs", A))


@pytest.mark.parametrize(
    ("tensors", "fields", "problem"),
    [
        ({"w": A}, {"gamma": ref("w")}, "x is required"),
        ({"gamma": A}, {}, "x is required"),
        ({"w": A, "gama": B}, {"x": ref("w")}, "'gama', which is not one of"),
        ({"x": A}, {"x": fn("abs", ID)}, "both as a binary tensor and as a field"),
    ],
)
def test_a_tensor_of_the_body_is_never_guessed_at_or_dropped(tensors, fields, problem):
    with pytest.raises(InvalidRequest, match=problem):
        from_safetensors(LayernormRequest, tensors, fields)


def test_an_array_is_sent_once():
    request = CompareRequest(x=fn("mul", fn("add", A.T, A.T), A[:]), expected=A)
    read, tensors = sent(request)
    assert read == request
    assert sorted(each.shape for each in tensors.values()) == [(2, 3), (3, 2)]


def test_a_batch_that_is_sent_again_has_its_new_arrays():
    for a in A, A + 1:
        steps = [{"operation": "map", "x": fn("add", ref("a"), a)}]
        read, tensors = sent(BatchRequest(inputs={"a": fn("abs", a)}, steps=steps))
        assert len(tensors) == 1
        assert read.inputs["a"] == to_operand(fn("abs", a))
        assert read.inputs[read.steps[0].request.x.tensors[1].source.name] == to_operand(a)


def test_an_input_refers_only_to_binary_tensors():
    batch = {
        "inputs": {"a": [1], "b": fn("abs", ref("a"))},
        "steps": [{"operation": "map", "x": 1}],
    }
    with pytest.raises(InvalidRequest, match="'b' cannot hold a ref"):
        from_json(BatchRequest, batch)
    with pytest.raises(InvalidRequest, match=r"^inputs\['b'\]\.args\[0\]: the ref 'a' is not"):
        from_safetensors(BatchRequest, {"w": A}, batch)
