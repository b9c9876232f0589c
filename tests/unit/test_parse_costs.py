"""What parsing is said to take, against what it takes."""

import gc
import json
import pickle
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

from kernelserve import BatchRequest, InvalidRequest, KernelServeError, LimitExceeded, ReduceRequest
from kernelserve_api.formats import safetensors
from kernelserve_api.formats.costs import MAX_OBJECTS, MOST_KEPT_PER_BYTE, ParseCost
from kernelserve_api.formats.media import request_format
from kernelserve_api.formats.requests import Limits, read_request
from kernelserve_service.http.inference import read_inference

N = 2000
NAMES = [f"{number:x}" for number in range(N)]
STEP = {"operation": "softmax", "x": 1}
FIXED_BYTES = 32 << 10  # an error's traceback, and the like


def text(**fields):
    return json.dumps({"steps": [STEP]} | fields, separators=",:", ensure_ascii=False)


def holding(x):
    return text(inputs={"x": x})


def viewed(transform):
    return text(steps=[STEP | {"x": {"data": 1, "view": [transform] * 64}}] * 4)


def computed(*arguments):
    """Inputs that are expressions of as many tensors or numbers as their text can hold."""
    return text(inputs={name: {"fn": "where", "args": arguments} for name in NAMES[:500]})


def nested(start, end, count):
    return holding("X").replace('"X"', start * count + "1" + end * count)


def binary(request, tensors=()):
    arrays = dict.fromkeys(tensors, np.ones((), np.uint8))
    return b"".join(safetensors.write(arrays, {"request": request}))


def escaped(request):
    marks = "".join(f"\\u{ord(c):04x}" if c in '{[:,"' else c for c in request)
    header = f'{{"__metadata__":{{"request":"{marks}"}}}}'.encode()
    return len(header).to_bytes(8, "little") + header


RANGES = viewed({"slice": [{}] * 12})
BODIES = {
    "integers": holding([-6] * 4 * N),
    "floats": holding([1.5] * 4 * N),
    "lists": holding([[[[[[1]]]]]] * N),
    "objects": holding([{"": {"": {}}}] * N),
    "keys": holding(dict.fromkeys(NAMES, 1)),
    "strings": holding(["ab"] * 4 * N),
    "wide text": text(encoding="\U0001f600" + "a" * 50 * N),
    "base64": holding({"dtype": "uint8", "shape": [90 * N], "base64": "AAAA" * 30 * N}),
    "inputs": text(inputs=dict.fromkeys(NAMES, 1)),
    "nested inputs": text(inputs={name: [[1]] for name in NAMES}),
    "bad inputs": text(inputs=dict.fromkeys(NAMES, "")),
    "output names": text(outputs=NAMES),
    "steps": text(steps=[STEP] * 512),
    "chains": text(steps=[STEP | {"post": ["abs"] * 64}] * 64),
    "bad chains": text(steps=[STEP | {"post": [1] * 64}]),
    "tensors in expressions": computed([1], [2], [3]),
    "numbers in expressions": computed(1.5, 2.5, 3.5),
    "longest expression": nested('{"fn":"add","args":[1.5,', "]}", 256),
    "overlong expression": nested('{"args":[', "]}", N),
    "overlong and blank": nested('{"args":[' + " " * N, "]}", 400),
    "ranges": RANGES,
    "bad ranges": viewed({"slice": [""] * 12}),
    "pads": viewed({"pad": {"widths": [[999, 999]] * 12}}),
    "UTF-16": RANGES.encode("utf-16"),
    "tensors": binary(text(), NAMES),
    "ranges in a header": binary(RANGES),
    "ranges in escapes": escaped(RANGES),
}


def cost_of(body):
    cost = ParseCost()
    cost.add(body)
    return cost


def measured(read):
    """The bytes held at most, while the result lives, and after that."""
    tracemalloc.start()
    try:
        result = []
        with suppress(KernelServeError):
            result.append(read())
        gc.collect(1)
        kept, peak = tracemalloc.get_traced_memory()
        result.clear()
        return peak, kept, tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", BODIES)
def test_a_parse_takes_no_more_than_was_counted(name):
    body = BODIES[name].encode() if isinstance(BODIES[name], str) else BODIES[name]
    cost, form = cost_of(body), request_format(None, body)
    peak, kept, left = measured(lambda: read_request(BatchRequest, body, form))
    assert peak <= cost.peak_bytes + FIXED_BYTES
    assert kept <= cost.kept_bytes + len(body) + FIXED_BYTES
    assert kept <= len(body) * MOST_KEPT_PER_BYTE
    assert left < 1 << 20


@pytest.mark.parametrize(
    "name", ["nested inputs", "steps", "ranges", "tensors in expressions", "numbers in expressions"]
)
def test_a_request_comes_back_from_a_process_equal_and_within_its_claim(name):
    body = BODIES[name].encode()
    cost, request = cost_of(body), read_request(BatchRequest, body, request_format(None, body))
    pickled = pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
    assert pickle.loads(pickled) == request
    assert pickle.loads(pickled).model_dump(exclude_unset=True) == request.model_dump(
        exclude_unset=True
    )
    sending, _, _ = measured(lambda: pickle.dumps(request, pickle.HIGHEST_PROTOCOL))
    receiving, kept, _ = measured(lambda: pickle.loads(pickled))
    assert kept <= cost.kept_bytes + cost.structure_bytes
    assert sending + receiving <= cost.kept_bytes + 3 * cost.structure_bytes


@pytest.mark.parametrize("field", ["inputs", "outputs"])
def test_a_list_of_mistakes_in_an_inference_stops_at_the_first(field):
    body = json.dumps({"inputs": [], field: [1] * N}).encode()

    def read():
        read_inference(ReduceRequest, (), len(body), Limits(), memoryview(body), may_copy=True)

    with pytest.raises(InvalidRequest, match=rf"{field}\[0\]"):
        read()
    assert measured(read)[0] <= cost_of(body).peak_bytes + FIXED_BYTES


def test_objects_have_a_limit_that_other_escapes_do_not_count_against():
    cost = cost_of(b"{}," * MAX_OBJECTS + rb"\u002B\u00e9")
    with pytest.raises(LimitExceeded, match=f"limit of {MAX_OBJECTS} objects"):
        cost.add(b"{}")


@pytest.mark.parametrize(
    ("body", "limit", "flag"),
    [
        (text(inputs={"a": 1, "b": 1}).encode(), "batch_inputs", "--max-batch-inputs"),
        (binary(text(inputs={"a": 1}), "b"), "batch_inputs", "--max-batch-inputs"),
        (text(steps=[STEP] * 2).encode(), "batch_steps", "--max-batch-steps"),
        (binary(text(steps=[STEP | {"post": ["abs"] * 2}])), "chain_steps", "--max-chain-steps"),
        (text().encode(), "json_depth", "--max-json-depth"),
    ],
    ids=["inputs", "tensors", "steps", "chain", "depth"],
)
def test_a_limit_names_its_flag(body, limit, flag):
    with pytest.raises(LimitExceeded, match=f"limit of 1 .*{flag}"):
        read_request(BatchRequest, body, request_format(None, body), limits=Limits(**{limit: 1}))
