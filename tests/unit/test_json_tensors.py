"""The JSON forms of a tensor, and JSON text."""

import base64
import json
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from kernelserve import InvalidRequest, KernelServeError, LimitExceeded, ReduceRequest, Run
from kernelserve_api.dtypes import DType
from kernelserve_api.formats import json_text
from kernelserve_api.formats.media import Format, request_format
from kernelserve_api.formats.replies import write_reply
from kernelserve_api.formats.requests import Limits, read_request
from kernelserve_api.tensors import to_operand


def read(body, **limits):
    body = body.encode() if isinstance(body, str) else body
    return read_request(ReduceRequest, body, request_format(None, body), limits=Limits(**limits))


def tensor(text):
    return read(f'{{"op": "add", "x": {text}}}').x.source


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[[1, 2.5], [3, 4]]", np.array([[1, 2.5], [3, 4]])),
        ("7", np.array(7.0)),
        ("[]", np.zeros(0)),
        ("[[], []]", np.zeros((2, 0))),
        ("[-0, -0.0, 0]", np.array([-0.0, -0.0, 0.0])),
        ("[9007199254740992, 100000000000000000000]", np.array([2.0**53, 1e20])),
        ('[NaN, "NaN", -Infinity, "Infinity"]', np.array([np.nan, np.nan, -np.inf, np.inf])),
        ('{"dtype": "int8", "data": [1, 2.0, -128]}', np.array([1, 2, -128], np.int8)),
        ('{"dtype": "int64", "data": [9223372036854775807, 1.0]}', np.array([2**63 - 1, 1])),
        ('{"dtype": "uint64", "data": [18446744073709551615, 1.0]}', np.uint64([2**64 - 1, 1])),
        ("[[true], [false]]", np.array([[True], [False]])),
        ('{"dtype": "bool", "data": [true, 0, 1]}', np.array([True, False, True])),
        ('{"dtype": "float64", "data": [9007199254740993]}', np.array([2.0**53])),
        ('{"dtype": "float16", "data": [65519, 1e-30]}', np.array([65504, 0], np.float16)),
        ('{"dtype": "float32", "data": [1, 2], "shape": [2, 1]}', np.array([[1], [2]], "f4")),
        ('{"dtype": "uint8", "data": [5], "shape": []}', np.array(5, np.uint8)),
        ('{"dtype": "int32", "data": [], "shape": [3, 0]}', np.zeros((3, 0), np.int32)),
        ('{"data": [[], []], "shape": [2, 0, 3]}', np.zeros((2, 0, 3))),
        ('{"data": [1], "dtype": null, "shape": null, "id": null, "view": null}', np.ones(1)),
        ('{"dtype": "int32", "shape": [2], "base64": "AQAAAAIA\\nAAA="}', np.array([1, 2], "i4")),
    ],
)
def test_forms(text, expected):
    got = tensor(text)
    assert (got.dtype, got.shape, got.tobytes()) == (
        expected.dtype,
        expected.shape,
        expected.tobytes(),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1, null]", r"null at \[1\]"),
        ("[[1, 2], [3, true]]", r"True at \[1\]\[1\]"),
        ('["1"]', "'1' at .* is a string"),
        ("[{}]", "not a number"),
        ("[[1, 2], [3]]", r"ragged: \[1\] has 1 elements"),
        ("[[1], 2]", "ragged"),
        ("[1, [2]]", "ragged"),
        ("[" * 13 + "]" * 13, "highest rank, 12"),
        ("[0.5, 9007199254740993]", "9007199254740993 .* name a dtype"),
        ("[1" + "0" * 350 + "]", "out of range for float64"),
        ('{"dtype": "int8", "data": [300]}', "300 .* out of range for int8"),
        ('{"dtype": "uint8", "data": [-1]}', "-1 .* out of range for uint8"),
        ('{"dtype": "int64", "data": [9223372036854775808]}', "out of range for int64"),
        ('{"dtype": "int64", "data": [9007199254740993.0]}', "lost digits"),
        ('{"dtype": "int32", "data": [1.5]}', "1.5 .* not an integer"),
        ('{"dtype": "int32", "data": ["NaN"]}', "not an integer"),
        ('{"dtype": "float16", "data": [65520]}', "out of range for float16"),
        ('{"dtype": "bfloat16", "data": [1e39]}', "out of range for bfloat16"),
        ('{"dtype": "float32", "data": [1e39]}', "out of range for float32"),
        ('{"dtype": "complex64", "data": [1]}', "'complex64' is not one of float16"),
        ('{"dtype": "bool", "data": [true, 2]}', "2 .* out of range for bool"),
        ('{"dtype": "bool", "data": [0.5]}', "not an integer"),
        ('{"dtype": "uint8", "data": [true]}', "True .* not a number"),
        ("[true, 1]", "True .* not a number"),
        ("true", "not a number"),
        ('{"dtype": "uint16", "data": [65536]}', "out of range for uint16"),
        ('{"dtype": "uint64", "data": [18446744073709551616]}', "out of range for uint64"),
        ('{"dtype": "float8_e4m3fn", "data": [465]}', "465 .* out of range for float8_e4m3fn"),
        ('{"dtype": "float8_e5m2", "data": [61440]}', "out of range for float8_e5m2"),
        ('{"dtype": "float8_e5m2fnuz", "data": ["-Infinity"]}', "out of range"),
        ('{"data": [1, 2, 3], "shape": [2, 2]}', r"\[3\].*\[2, 2\]"),
        ('{"data": [[1, 2, 3], [4, 5, 6]], "shape": [3, 2]}', r"\[2, 3\].*\[3, 2\]"),
        ('{"data": [], "shape": [0, -1]}', "negative"),
        ('{"data": [], "shape": [0, 4294967296, 4294967296]}', "too large"),
        ('{"data": [1], "id": "a"}', "exactly one of"),
        ('{"data": [1], "shapes": null}', "unknown field 'shapes'"),
        ('{"dtype": "int8", "shape": [2], "base64": "AQ=="}', "holds 1 bytes"),
        ('{"dtype": "int8", "shape": [1], "base64": "A!Q=="}', "cannot be decoded"),
        ('{"ref": "a"}', "outside a batch"),
    ],
)
def test_refusals_name_the_field_and_the_value(text, message):
    with pytest.raises(InvalidRequest, match=message) as refusal:
        tensor(text)
    assert (refusal.value.field, refusal.value.code) == ("x", "invalid_request")


@pytest.mark.parametrize("text", ["[1e999]", "[-1e999]", "[" + "9" * 5000 + "]"])
def test_a_number_beyond_float64_is_not_read_as_infinity(text):
    with pytest.raises(InvalidRequest, match="out of range"):
        tensor(text)


@pytest.mark.parametrize("dtype", [each for each in DType if each.is_float and each.itemsize < 4])
def test_every_halfway_point_rounds_once(dtype):
    largest = np.array(ml_dtypes.finfo(dtype.numpy).max).view(f"u{dtype.itemsize}")
    below = np.arange(largest, dtype=largest.dtype)
    values = [bits.view(dtype.numpy).astype(np.float64) for bits in (below, below + 1)]
    halfway = (values[0] + values[1]) / 2
    for data, expected in [
        (np.nextafter(halfway, 0), below),
        (halfway, below + below % 2),
        (np.nextafter(halfway, np.inf), below + 1),
    ]:
        for sign in (1, -1):
            got = to_operand({"dtype": dtype, "data": (sign * data).tolist()}).source
            wanted = (sign * expected.view(dtype.numpy).astype(np.float64)).astype(dtype.numpy)
            np.testing.assert_array_equal(got.view(below.dtype), wanted.view(below.dtype))


def test_a_hundredth_as_bfloat16():
    assert tensor('{"dtype": "bfloat16", "data": 0.01}').view(np.uint16) == 0x3C24


@pytest.mark.parametrize("sign", [1, -1])
def test_a_long_integer_rounds_once(sign):
    just_over_halfway = sign * (2**70 + 2**46 + 1)
    got = tensor(f'{{"dtype": "float32", "data": {just_over_halfway}}}')
    assert Fraction(float(got)) == sign * (2**70 + 2**47)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_json_as_editors_save_it(encoding, mark):
    text = mark + '\r\n {\r\n\t"x": [1, 2],\r\n\t"op": "max"\r\n}\r\n'
    assert read(text.encode(encoding)).x.source.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"x": [1], "op": 0, "x": [2]}', "'x' is repeated"),
        (b'{"x": [1,], "op": 0}', "line 1, column"),
        (b'{"x": [1]', "found the end"),
        (b'{"x": "\xe9"}', "not valid UTF-8"),
        (b"", "empty"),
    ],
)
def test_unreadable_json(body, message):
    with pytest.raises(InvalidRequest, match=message) as refusal:
        read(body)
    assert refusal.value.code == "unreadable_body"


def test_nesting_counts_only_brackets_outside_strings():
    noise = json.dumps('\\"' + "[{" * 9 + "\\")
    assert json_text.loads(f"[[{noise}, [{noise}], []]]", max_depth=3)
    with pytest.raises(LimitExceeded, match="limit of 3"):
        json_text.loads(f"[[{noise}, [[]]]]", max_depth=3)
    with pytest.raises(LimitExceeded, match="nesting"):
        read('{"x": ' + "[" * 100_000)


def test_limits_are_named():
    with pytest.raises(LimitExceeded, match="limit of 10 for JSON"):
        read('{"x": [1], "op": 0}', json_bytes=10)
    with pytest.raises(LimitExceeded, match=r"pre has 3 functions .* limit of 2"):
        read('{"x": [1], "op": 0, "pre": ["abs", "abs", "abs"]}', chain_steps=2)
    with pytest.raises(LimitExceeded, match="lists and objects"):
        json_text.loads("[" + "[]," * json_text.MAX_CONTAINERS + "[]]")


@pytest.mark.parametrize("size", [0, 5, 10_003])
@pytest.mark.parametrize("encoding", ["data", "base64"])
@pytest.mark.parametrize("dtype", DType)
def test_a_reply_is_strict_json_that_can_be_sent_back(dtype, encoding, size):
    size *= 20 if encoding == "base64" else 1  # so that it, too, is written in slices
    y = np.frombuffer(np.random.default_rng(0).bytes(size * dtype.itemsize), dtype.numpy).copy()
    if dtype is DType.BOOL:
        y = y.view(np.int8) < 0
    if dtype.is_float:
        with np.errstate(invalid="ignore"):
            y[np.isnan(y)] = 0
        y[:4] = [math.nan, math.inf, -math.inf, -0.0][:size]
        y[np.isnan(y)] = math.nan  # most 8-bit floats make a NaN of each infinity
    run = Run(device="cpu", instance="i", cache="memory", kernel_ms=1)
    text = b"".join(write_reply({"y": y, "z": y[:1]}, run, Format.JSON, encoding).parts)
    reply = json.loads(text, parse_constant=pytest.fail)
    assert reply["run"] == run.model_dump()
    assert to_operand(reply["outputs"]["y"]).source.tobytes() == y.tobytes()
    if encoding == "base64":
        assert base64.b64decode(reply["outputs"]["y"]["base64"]) == y.tobytes()


def crowded(text):
    """Compact JSON with as many objects as a long batch, which get one more check."""
    return "[" + "{}," * 100 + text + "]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a":1,"a":1}', "repeated"),
        ("1e999", "out of range for float64"),
        ("9" * 401, "401 digits"),
        ("[" * 64 + "]" * 64, "limit of 64 levels"),
        ('{"}":' * 64 + "1" + "}" * 64, "limit of 64 levels"),
        ("[" * 5000 + "]" * 5000, "limit of 64 levels"),
        ("[1,]", "invalid JSON at line 1"),
    ],
    ids=lambda value: value[:24],
)
def test_text_with_many_objects_is_refused_like_any_other(text, message):
    with pytest.raises(KernelServeError, match=message):
        json_text.loads(crowded(text))


@pytest.mark.parametrize(
    "text",
    ["-0", "NaN", "0.1", "1e-7", "9" * 399, '"\\ud800"', '"\ud800"', "[" * 63 + "]" * 63],
    ids=lambda value: ascii(value[:8]),
)
def test_text_with_many_objects_is_read_like_any_other(text):
    assert repr(json_text.loads(crowded(text))[-1]) == repr(json_text.loads(text))
