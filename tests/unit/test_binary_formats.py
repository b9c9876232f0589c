"""safetensors and .npy, against the libraries that define them, and against damage."""

import gc
import io
import json
import random
import weakref

import ml_dtypes
import numpy as np
import pytest
import safetensors as theirs
import safetensors.numpy as theirs_numpy

from kernelserve import (
    BatchRequest,
    InvalidRequest,
    KernelServeError,
    LayernormRequest,
    ReduceRequest,
    Run,
)
from kernelserve_api.dtypes import DType
from kernelserve_api.formats import npy, safetensors
from kernelserve_api.formats.media import Format, reply_format, request_format
from kernelserve_api.formats.query import fields_from_text
from kernelserve_api.formats.replies import read_reply, write_reply
from kernelserve_api.formats.requests import read_request, write_request
from kernelserve_api.operands import Resident

SHAPES = [(), (0,), (3,), (2, 0, 3), (3, 5), (2, 3, 4)]
NPY_DTYPES = [dtype for dtype in DType if "float8" not in dtype and dtype != "bfloat16"]


def sample(dtype, shape):
    return np.arange(np.prod(shape, dtype=int)).astype(dtype.numpy).reshape(shape)


def same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape=(1,), offsets=(0, 4), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


EVERY_KIND = {f"{dtype} {shape}": sample(dtype, shape) for dtype in DType for shape in SHAPES}


def test_we_read_their_safetensors():
    tensors, metadata = safetensors.read(theirs_numpy.save(EVERY_KIND, {"key": "välue"}))
    assert metadata == {"key": "välue"}
    assert tensors.keys() == EVERY_KIND.keys()
    for name, array in EVERY_KIND.items():
        same(tensors[name], array)


def test_they_read_our_safetensors(tmp_path):
    body = b"".join(safetensors.write(EVERY_KIND, {"key": "välue"}))
    (tmp_path / "file").write_bytes(body)
    with theirs.safe_open(tmp_path / "file", "numpy") as file:
        assert file.metadata() == {"key": "välue"}
        for name, array in EVERY_KIND.items():
            if "float8" not in name:  # their NumPy reader has none
                same(file.get_tensor(name), array)
    assert dict(theirs.deserialize(body)) == dict(theirs.deserialize(theirs_numpy.save(EVERY_KIND)))


def test_written_tensors_are_aligned_and_not_copied():
    tensors = {
        "a": np.ones(3, "i1"),
        "b": np.ones(3, "f2"),
        "c": np.ones(3),
        "d": np.ones(64, "i1"),
    }
    parts = safetensors.write(tensors)
    entries, _ = safetensors.read_header(b"".join(parts))
    assert len(parts[0]) % 64 == entries["d"].start % 64 == 0
    for name, array in tensors.items():
        assert entries[name].start % array.itemsize == 0
        assert any(np.shares_memory(array, np.asarray(part)) for part in parts[1:])


def test_a_misaligned_tensor_is_copied_and_an_aligned_one_is_not():
    header = json.dumps({"a": entry((1,), (0, 1), "U8"), "b": entry((1,), (1, 5))}).encode()
    body = np.frombuffer(framed(header.ljust(248), b"\1" + np.float32(2).tobytes()), "u1").copy()
    tensors, _ = safetensors.read(body.data)
    assert np.shares_memory(tensors["a"], body)
    assert tensors["b"].flags.aligned
    assert tensors["b"] == 2


def test_a_foreign_dtype_harms_only_its_own_tensor():
    body = theirs_numpy.save({"phase": np.ones(3, "c8"), "weight": np.ones(2, "f4")})
    entries, _ = safetensors.read_header(body)
    same(entries["weight"].array(body), np.ones(2, "f4"))
    with pytest.raises(InvalidRequest, match=r"'phase'.*'C64'"):
        entries["phase"].array(body)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"\1\0\0", "too few"),
        (b"\xff" * 8 + b"{}", "said to take"),
        (framed([]), "not an object"),
        (framed(b"{\xff}"), "cannot be read"),
        (framed(b'{"x": ' + b"9" * 5000 + b"}"), "digits"),
        (framed(b'{"x": {}, "x": {}}'), "repeated"),
        (framed({"__metadata__": {"a": 1}}), "strings"),
        (framed({"x": entry()}, b"abc"), "4 bytes of data, but 3"),
        (framed({"x": entry()}, b"abcde"), "4 bytes of data, but 5"),
        (framed({"x": entry(), "y": entry()}, b"abcd"), "overlaps"),
        (framed({"x": entry(offsets=(4, 8))}, b"abcdefgh"), "gap"),
        (framed({"x": entry(offsets=(-4, 0))}), "needs"),
        (framed({"x": entry(offsets=(4, 0))}), "needs"),
        (framed({"x": entry(shape=(True,))}, b"abcd"), "needs"),
        (framed({"x": entry(shape="")}, b"abcd"), "needs"),
        (framed({"x": entry(shape=(-1, -1))}, b"abcd"), "negative"),
        (framed({"x": entry(shape=(2,))}, b"abcd"), "takes 8"),
        (framed({"x": entry(shape=(1,) * 13)}, b"abcd"), "highest rank"),
        (framed({"x": entry((0, 2**62, 4), (0, 0))}), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hostile_safetensors(body, message):
    with pytest.raises(InvalidRequest, match=message):
        safetensors.read(body)


@pytest.mark.parametrize("dtype", NPY_DTYPES)
def test_npy_both_ways(dtype):
    for shape in SHAPES:
        array = sample(dtype, shape)
        same(np.load(io.BytesIO(b"".join(npy.write(array)))), array)
        for version in [(1, 0), (2, 0), (3, 0)]:
            for order in "CF":
                for stored in (array.dtype, array.dtype.newbyteorder()):
                    got = npy.read(saved(array.astype(stored, order), version))
                    same(got, array)
                    assert got.flags.c_contiguous


def npy_with(header, data=b""):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + data


def test_npy_from_other_writers():
    header = '{"shape":(1L, 2L),"fortran_order":False,"descr":"|u1"}\n'
    same(npy.read(npy_with(header, b"\1\2")), np.array([[1, 2]], "u1"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (saved(np.array([{}], object)), "pickled"),
        (saved(np.zeros(2, "f4,i4")), "structured"),
        (saved(np.zeros(2, "c8")), "complex64"),
        (saved(np.zeros(2, "U3")), "'<U3'"),
        (saved(np.zeros(2, ml_dtypes.bfloat16)), "safetensors for bfloat16"),
        (saved(np.zeros(2, ml_dtypes.float8_e4m3fn)), "safetensors for 8-bit floats"),
        (saved(np.zeros(2, ml_dtypes.float8_e5m2)), "safetensors for 8-bit floats"),
        (npy_with("{'descr':'<f3','fortran_order':False,'shape':(0,)}"), "dtype '<f3' is not"),
        (npy_with("{'descr':'<f4,'fortran_order':False,'shape':(0,)}"), "header needs"),
        (saved(np.zeros(2))[:-1], "16 bytes, but 15"),
        (saved(np.zeros(2)) + b"\0", "16 bytes, but 17"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff{", "too long"),
        (b"\x93NUMPY\x09\0\0\0", "version 9"),
        (npy_with("(" * 60_000), "header needs"),
        (npy_with("{'descr':'<f4','fortran_order':False,'shape':(-1,)}"), "header needs"),
        (npy_with(f"{{'descr':'<f4','fortran_order':False,'shape':({2**62},8)}}"), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hostile_npy(body, message):
    with pytest.raises(InvalidRequest, match=message):
        npy.read(body)


@pytest.mark.parametrize(
    "shape",
    [
        *(text * count for text in ("(", "-", "[(", "1+", "a.", "{") for count in (150, 450, 9000)),
        *("-" * 900 + "1", "(True,)", "(1.0,)", "[1]", "(1if 1else 1,)", "('\\d',)", "'" * 3),
        *("{[]}", "(1,\0)", "(\xff,)", "(10**9**9,)", "(1,),'descr':'O'", "(1,),'descr':'a4'"),
    ],
    ids=lambda shape: f"{shape[:8]!a}{len(shape)}",
)
def test_a_header_aimed_at_python_s_parser_is_refused_without_a_warning(shape, recwarn):
    header = f"{{'descr':'<f4','fortran_order':False,'shape':{shape}}}"
    with pytest.raises(InvalidRequest, match="header needs"):
        npy.read(npy_with(header, b"abcd"))
    assert not recwarn


def test_npy_is_not_copied_however_long_its_padding():
    header = "{'descr':'<f4','fortran_order':False,'shape':(1L,)}".ljust(65_526)
    body = np.frombuffer(npy_with(header, b"abcd"), np.uint8).copy()
    assert np.shares_memory(npy.read(body.data), body)


def mutations(body, count):
    rng = random.Random(0)
    for _ in range(count):
        damaged = bytearray(body)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at = rng.randrange(len(damaged))
            byte = rng.choice([*b"0129-.eL,:[]{}()'\" ", rng.randrange(256)])
            damaged[at : at + rng.choice([1, 1, 1, 0, 3])] = [byte] * rng.choice([1, 1, 1, 0])
        yield bytes(damaged)


def test_whatever_safetensors_we_accept_they_read_the_same():
    body = b"".join(
        safetensors.write({"x": np.ones((2, 3), "f4"), "y": np.ones(2, "i8")}, {"a": "b"})
    )
    accepted = 0
    for damaged in mutations(body, 6000):
        try:
            ours, _ = safetensors.read(damaged)
        except KernelServeError:
            continue
        accepted += 1
        assert {name: (list(a.shape), a.tobytes()) for name, a in ours.items()} == {
            name: (found["shape"], bytes(found["data"]))
            for name, found in theirs.deserialize(damaged)
        }
    assert 300 < accepted < 3000


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
def test_whatever_npy_we_both_accept_is_the_same():
    compared = 0
    for damaged in mutations(saved(np.asfortranarray(sample(DType.INT32, (3, 4)))), 6000):
        try:
            ours = npy.read(damaged)
        except KernelServeError:
            continue
        try:
            expected = np.load(io.BytesIO(damaged))
        except Exception:  # Python's grammar is the stricter about white space and leading zeros
            continue
        compared += 1
        same(ours, expected.astype(ours.dtype))
    assert compared > 300


def test_a_repeated_header_reads_new_data_and_holds_no_body():
    for model, make, operand in [
        (LayernormRequest, lambda x: LayernormRequest(x=x, axes=0), lambda r: r.x),
        (
            BatchRequest,
            lambda x: BatchRequest(
                inputs={"a": x}, steps=[{"operation": "softmax", "x": {"ref": "a"}}]
            ),
            lambda r: r.inputs["a"],
        ),
    ]:
        for value in (1.0, 2.0):
            sent = make({"data": [[value, 3]], "view": [{"permute": [1, 0]}]})
            body = np.frombuffer(b"".join(write_request(sent).parts), np.uint8).copy()
            got = read_request(model, body.data, Format.SAFETENSORS)
            assert got.model_dump_json() == sent.model_dump_json()
            assert np.shares_memory(operand(got).source, body)
            alive = weakref.ref(body)
            del body, got
            gc.collect()
            assert alive() is None


def test_fields_in_the_query():
    query = [("op", "max"), ("axes", "0,-1"), ("keepdims", "True"), ("alpha", "1e-1")]
    request = read_request(ReduceRequest, saved(np.ones((2, 2))), Format.NPY, query)
    assert (request.op, request.axes, request.keepdims, request.alpha) == (3, (0, -1), True, 0.1)
    pairs = [
        ("axes", "1"),
        ("axes", "2"),
        ("pre", "abs"),
        ("post", '[{"fn": "exp"}]'),
        ("log", "0"),
    ]
    expected = {"axes": [1, 2], "pre": ["abs"], "post": [{"fn": "exp"}], "log": False}
    assert fields_from_text(pairs) == expected


@pytest.mark.parametrize(
    ("tensors", "fields", "query", "message"),
    [
        (["x"], {"op": 0}, [("op", "max")], "both the query and the body"),
        (["x"], {}, [("op", "max"), ("op", "min")], "twice"),
        (["x"], {"op": 0, "x": [1]}, [], "both as a binary tensor and as a field"),
        (["x", "axes"], {"op": 0}, [], "tensor named 'axes'"),
        (["axes"], {"op": 0}, [], "tensor named 'axes'"),
        (["prior"], {"op": 0}, [], r"^x\b"),
        (["w"], {"op": 0, "x": [1]}, [], "tensor named 'w'"),
        (["v", "w"], {"op": 0}, [], "tensor named '[vw]'"),
    ],
)
def test_nothing_is_silently_overridden(tensors, fields, query, message):
    body = theirs_numpy.save(
        {name: np.ones(1) for name in tensors}, {"request": json.dumps(fields)}
    )
    with pytest.raises(InvalidRequest, match=message):
        read_request(ReduceRequest, body, Format.SAFETENSORS, query)


def test_a_body_s_only_tensor_is_x_and_so_is_a_bare_list():
    x = np.array([[1.0, 2], [3, 4]])
    for body, format in [
        (theirs_numpy.save({"h.0.output": x}), Format.SAFETENSORS),
        (b"[[1, 2], [3, 4]]", Format.JSON),
    ]:
        same(read_request(ReduceRequest, body, format, [("op", "max")]).x.source, x)
    with pytest.raises(InvalidRequest, match="a request is an object"):
        read_request(BatchRequest, b"[1, 2]", Format.JSON)


def test_formats_are_recognised_by_their_first_bytes():
    form = "application/x-www-form-urlencoded"
    assert request_format(form, b' {"x": 1}') is Format.JSON
    assert request_format(None, saved(np.ones(1))) is Format.NPY
    assert request_format("application/octet-stream", framed({})) is Format.SAFETENSORS
    assert request_format("Application/JSON; charset=utf-8", b"?") is Format.JSON
    for content_type, body in [("text/csv", b"{}"), (form, b"x=1")]:
        with pytest.raises(InvalidRequest, match="application/x-npy") as refusal:
            request_format(content_type, body)
        assert refusal.value.code == "unsupported_format"


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        (None, Format.NPY),
        ("*/*", Format.NPY),
        ("text/html", Format.NPY),
        ("application/json, text/plain, */*", Format.JSON),
        ("application/json;q=0.5, application/x-safetensors", Format.SAFETENSORS),
        ("application/json, application/x-npy", Format.NPY),
        ("application/json;q=0", Format.NPY),
    ],
)
def test_accept(accept, expected):
    assert reply_format(accept, Format.NPY) is expected


def test_what_npy_cannot_hold_comes_in_another_format():
    run = Run(device="cpu", instance="i", cache="disk", kernel_ms=1)
    y, kept = np.ones(2), Resident("abc", DType.INT32, (2,))
    for outputs, expected in [
        ({"y": y}, Format.NPY),
        ({"y": y.astype(ml_dtypes.bfloat16)}, Format.SAFETENSORS),
        ({"y": y.astype(ml_dtypes.float8_e5m2)}, Format.SAFETENSORS),
        ({"y": kept}, Format.JSON),
        ({"y": y, "indices": kept}, Format.SAFETENSORS),
    ]:
        body = write_reply(outputs, run, Format.NPY)
        assert body.format is expected
    outputs, metadata = read_reply(b"".join(body.parts))
    assert (outputs["indices"], json.loads(metadata["run"])) == (kept, run.model_dump())


@pytest.mark.parametrize(
    ("fields", "holders"),
    [
        ({}, {"x": "x", "gamma": "gamma"}),
        ({"x": {"view": [{"permute": [0]}]}, "epsilon": 0.5}, {"x": "x", "gamma": "gamma"}),
        ({"x": {"ref": "gamma"}, "gamma": {"ref": "x"}}, {"x": "gamma", "gamma": "x"}),
        ({"x": {"id": "t"}, "beta": {"ref": "x"}}, {"beta": "x", "gamma": "gamma"}),
        ({"quantize": {"out_dtype": "int8", "scale": {"ref": "w"}}}, {"x": "x", "scale": "w"}),
        ({}, {"x": "any name"}),
    ],
)
def test_a_request_that_is_sent_again_has_its_own_arrays(fields, holders):
    rng, read = np.random.default_rng(0), []
    for length in (3, 3, 5):
        arrays = {name: rng.random(length) for name in holders.values()}
        body = theirs_numpy.save(arrays, {"request": json.dumps(fields)})
        read.append((arrays, read_request(LayernormRequest, body, Format.SAFETENSORS)))
    for arrays, request in read:
        assert request.epsilon == fields.get("epsilon", 1e-5)
        assert len(request.x.view) == len(fields.get("x", {}).get("view", ()))
        for field, name in holders.items():
            same(getattr(request, field).source, arrays[name])


def test_a_header_that_was_good_is_checked_against_the_next_body():
    body = framed({"x": entry()}, bytes(4))
    assert safetensors.read(body)[0]["x"] == 0
    for other in (body[:-1], body + b"0"):
        with pytest.raises(InvalidRequest, match="describes 4 bytes"):
            safetensors.read(other)
