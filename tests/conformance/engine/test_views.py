import io
import json

import httpx
import numpy as np
import pytest

from kernelserve import InvalidRequest, LayernormRequest, MapRequest
from kernelserve_api.operands import Operand
from kernelserve_api.views import parse_view
from kernelserve_kernels.planners.elementwise import MAX_DEPTH
from tests.conformance.engine.checks import assert_same_bits, check, random_view

TRANSPOSE = {"permute": [1, 0]}


@pytest.fixture(scope="module")
def fetch(node_url):
    headers = {"accept": "application/x-npy"}
    # A fetch may wait for a compile, which httpx's own 5 s leave too little time for.
    with httpx.Client(base_url=node_url, headers=headers, timeout=300, trust_env=False) as http:

        def fetch(tensor, view):
            reply = http.get(f"/v1/tensors/{tensor.id}", params={"view": json.dumps(view)})
            assert reply.status_code == 200, reply.text
            return np.load(io.BytesIO(reply.content))

        yield fetch


def launches(run):
    return [
        kernel.path.split("/")[0] for step in run.graph.steps for kernel in step.routine.kernels
    ]


@pytest.mark.parametrize(("dtype", "count"), [("float32", 300), ("int8", 100), ("float16", 50)])
def test_any_chain_of_views_equals_numpy(node, fetch, dtype, count):
    rng = np.random.default_rng(count)
    x = rng.permutation(6 * 10 * 36).reshape(6, 10, 36).astype(dtype)
    with node.put(x) as tensor:
        for _ in range(count):
            view, expected = random_view(rng, x, rng.integers(1, 10))
            assert_same_bits(fetch(tensor, view), expected, view)


@pytest.mark.parametrize(
    "operation", ["layernorm", "rmsnorm", "groupnorm", "softmax", "reduce", "map"]
)
def test_any_chain_of_views_under_an_operation(node, operation):
    rng = np.random.default_rng(list(operation.encode()))
    x = rng.standard_normal((4, 6, 10), np.float32)
    with node.put(x) as tensor:
        for _ in range(3):
            view, viewed = [], np.empty(0)
            while viewed.ndim < 2 or viewed.size < 8:
                view, viewed = random_view(rng, x, rng.integers(1, 6))
            axes = rng.permutation(viewed.ndim)[: rng.integers(1, viewed.ndim + 1)].tolist()
            fields = {
                "groupnorm": {"channel_axis": axes[0], "groups": viewed.shape[axes[0]]},
                "reduce": {"axes": axes, "op": "max", "indices": 1},
                "map": {"steps": ["exp"]},
            }.get(operation, {"axes": axes})
            check(node, operation, {"x": {"id": tensor.id, "view": view}}, x=viewed, **fields)


@pytest.mark.parametrize("rank", [0, 1, 3, 5])
def test_identity_changes_nothing(node, fetch, rank):
    shape = (2, 3, 4, 5, 6)[:rank]
    x = np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)
    identity = [
        {"slice": [None] * rank},
        {"permute": list(range(rank))},
        {"pad": {"widths": [[0, 0]] * rank}},
        {"reshape": shape},
        {"broadcast": shape},
    ]
    assert_same_bits(fetch(node.put(x), identity), x)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_a_large_transpose_is_moved_in_patches(node, fetch, dtype):
    x = np.random.default_rng(0).integers(-128, 128, (2, 3, 147, 133)).astype(dtype)
    cut = {"slice": [{"step": -1}, None, {"step": -2}, {"start": 1}]}
    with node.put(x) as tensor:
        for order in ([0, 1, 3, 2], [3, 1, 0, 2], [0, 3, 1, 2]):
            permute = {"permute": order}
            assert_same_bits(
                fetch(tensor, [permute, {"reshape": [-1]}]), x.transpose(order).ravel()
            )
            assert_same_bits(fetch(tensor, [cut, permute]), x[::-1, :, ::-2, 1:].transpose(order))


def test_a_chain_over_a_large_transpose(node):
    x = np.random.default_rng(0).random((150, 201)).astype(np.float16)
    check(node, "map", {"x": node.put(x).T}, x=x.T, steps=["exp", "sincos"], out_dtype="float32")


def test_patches_are_for_transposes_that_fill_them(engine):
    def input_of(shape, *view):
        run = engine.prepare_copy(Operand(np.zeros(shape), parse_view(view)))
        (kernel,) = run.graph.steps[0].routine.kernels
        return dict(kernel.parameters)["Inputs"].split("<")[1]

    assert input_of((99, 99), TRANSPOSE) == "Transposed"
    assert input_of((99, 99), TRANSPOSE, {"reshape": [-1]}) == "Transposed"
    assert input_of((99, 3), TRANSPOSE) == "Staged"


def test_merging_pairs_keeps_the_order(node, fetch):
    x = np.arange(720, dtype=np.float32).reshape(1, 2, 3, 4, 5, 6)
    pairs = [{"merge": [axis, axis + 1]} for axis in range(3)]
    assert_same_bits(fetch(node.put(x), pairs), x.reshape(2, 12, 30))
    assert_same_bits(fetch(node.put(x), [*pairs, {"merge": [0, 1, 2]}]), x.reshape(-1))


def test_a_view_with_more_stages_than_a_kernel_takes(node, fetch):
    x = expected = np.arange(35, dtype=np.float32).reshape(5, 7)
    view = []
    for value in range(2 * MAX_DEPTH + 2):
        view += [TRANSPOSE, {"pad": {"widths": [[1, 0], [0, 1]], "value": -value}}]
        expected = np.pad(expected.T, [[1, 0], [0, 1]], constant_values=-value)
    tensor = node.put(x)
    assert_same_bits(fetch(tensor, view), expected)
    assert_same_bits(node.map({"id": tensor.id, "view": view}, []), expected)


def test_positions_beyond_32_bits_and_steps_beyond_64(node, fetch):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    tensor = node.put(x)
    repeated = [TRANSPOSE, {"broadcast": [2**40, 3, 2]}, {"reshape": [-1]}]
    assert fetch(tensor, [*repeated, {"slice": [{"start": -4}]}]).tolist() == [1, 4, 2, 5]
    far = [{"pad": {"widths": [[2**57, 0], [0, 0]], "value": 9}}, {"slice": [{"start": -3}, 1]}]
    assert fetch(tensor, far).tolist() == [9, 1, 4]
    assert fetch(tensor, [{"slice": [{"step": -(10**30)}]}]).tolist() == [[3, 4, 5]]


def test_padding_keeps_its_exact_value(node, fetch):
    def padded(x, value):
        return fetch(node.put(x), [{"pad": {"widths": [[1, 0]], "value": value}}])[0]

    nothing = np.empty(0, np.float32)
    assert [np.signbit(padded(nothing, zero)) for zero in (0.0, -0.0)] == [False, True]
    assert padded(nothing, "-Infinity") == -np.inf
    assert padded(np.ones(1, np.int64), -(2**63) + 1) == -(2**63) + 1


def test_gamma_that_starts_two_bytes_into_its_buffer(node):
    rng = np.random.default_rng(0)
    x, gamma = rng.random((3, 256)).astype(np.float16), rng.random(257).astype(np.float16)
    assert_same_bits(node.layernorm(x, node.put(gamma)[1:]), node.layernorm(x, gamma[1:]))


@pytest.mark.parametrize(
    ("transform", "complaint"),
    [
        ({"slice": [2]}, "index 2 is out of range"),
        ({"reshape": [7]}, "6 elements do not fit"),
        ({"broadcast": [4, 3]}, r"cannot take \[2, 3\] to \[4, 3\]"),
        ({"pad": {"widths": [[1, 0], [0, 0]], "value": 300}}, r"view\[0\].*300|int8"),
    ],
)
def test_a_view_that_does_not_fit_is_refused(cpu_ks, transform, complaint):
    x = {"dtype": "int8", "data": [[1, 2, 3], [4, 5, 6]], "view": [transform]}
    with pytest.raises(InvalidRequest, match=complaint) as refusal:
        cpu_ks.reduce(x, "add")
    assert refusal.value.field == "x"


def test_only_what_strides_cannot_say_or_read_quickly_is_gathered_and_only_once(engine):
    def planned(*view, request=LayernormRequest, **fields):
        x = Operand(np.zeros((512, 512), np.float32), parse_view(view))
        return launches(engine.prepare(request(x=x, **fields)))

    pad, flatten = {"pad": {"widths": [[1, 1], [1, 1]]}}, {"reshape": [2, -1]}
    backwards, few = ({"slice": [{"step": step}]} for step in (-2, -8))
    assert "elementwise" not in planned(backwards, {"merge": [0]})
    assert "elementwise" not in planned(few, TRANSPOSE, {"merge": [0]})
    assert planned(backwards, TRANSPOSE, {"merge": [0]}).count("elementwise") == 1  # large
    assert planned({"slice": [None, {"step": 2}]}).count("elementwise") == 1  # no unit stride
    assert planned(TRANSPOSE, pad, flatten, TRANSPOSE, pad).count("elementwise") == 1
    assert planned(TRANSPOSE, pad, flatten, request=MapRequest, steps=["exp"]) == ["elementwise"]


def test_a_broadcast_is_never_materialized(engine):
    view = [{"pad": {"widths": [[1, 1]]}}, {"broadcast": [2**20, 1024]}]
    x = Operand(np.zeros(1022, np.float32), parse_view(view))
    run = engine.prepare(LayernormRequest(x=x))
    assert run.graph.outputs["y"].nbytes == 2**32
    assert run.graph.peak_bytes < 2**32 + 2**16
    assert run.graph.work_bytes >= 2**33
