"""A last axis that is too short for a vector: narrow matrices, and rows of a few elements."""

import numpy as np
import pytest

from kernelserve import LayernormRequest
from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.normalizations import Norm
from kernelserve_kernels.operations import plan_request
from kernelserve_kernels.planners.cpu import tasks
from tests.conformance.cpu.checks import normalize, random, reduce
from tests.conformance.cpu.machines import FACTS
from tests.conformance.cpu.test_numerics import hard_rows


def matrices(width, dtype, heights):
    """Counts and heights on both sides of a vector and of a task, and then views."""
    for count, height in zip([9001, 37, 16, 5, 4, 3, 2], heights, strict=True):
        yield random((count, height, width), dtype, mean=3), (1,)
    x = random((7, 5, 6, width), dtype)
    yield x, (0, 2)
    yield x[::-1, 1:, 1:], (2,)
    yield x[:, :, ::2], (2,)
    yield x[:, 1:], (2,)


@pytest.mark.parametrize("width", [2, 3, 4, 9])
def test_reducing_narrow_matrices(native, width):
    heights = [3, 2, 17, 64, 65, 2048, 2049]
    for x, axes in matrices(width, "float32", heights):
        reduce(native, x, axes)
    for x, axes in matrices(width, "float16", heights):
        reduce(native, np.minimum(np.rint(x, out=x), 5, out=x), axes, op="MAX", indices=True)


def test_the_tallest_matrix_sums_within_its_bound(native):
    x = np.full((3, 2048, 9), 0.1, "float32")
    reduce(native, x, (1,))
    x[:, 0] = 2**21  # Each later term is lost, if it is added to this one.
    reduce(native, x, (1,))


@pytest.mark.parametrize("norm", [Norm.LAYER, Norm.SOFTMAX])
@pytest.mark.parametrize("width", [2, 3, 4])
def test_normalizing_narrow_matrices(native, width, norm):
    for x, axes in matrices(width, "float32", [3, 2, 17, 256, 257, 1543, 70001]):
        normalize(native, x, axes, norm=norm)


@pytest.mark.parametrize("shape", [(37, 3), (37, 5, 3), (3, 1543, 3), (2, 70001, 3)])
def test_an_extreme_slice_leaves_its_neighbours_alone(native, shape):
    x, residual = random(shape), random(shape, mean=1)
    x.flat[1], x.flat[-1] = np.nan, 1e30
    normalize(native, x, (1,), residual=residual)


@pytest.mark.parametrize("norm", [Norm.LAYER, Norm.SOFTMAX])
@pytest.mark.parametrize("length", [2, 3, 4])
def test_a_short_row_has_the_same_bits_wherever_it_lies(native, length, norm):
    padded = random((53, 7), mean=3)
    spread = padded[:, 1 : 1 + length]
    options = {"gamma": random((length,)), "beta": padded[0, :length]} if norm is Norm.LAYER else {}
    together = normalize(native, spread.copy(), (1,), norm=norm, **options)
    for rows, x in [(slice(None), spread), (slice(50, 51), spread[50:51].copy())]:
        for name, got in normalize(native, x, (1,), norm=norm, **options).items():
            assert got.tobytes() == together[name][rows].tobytes()


@pytest.mark.parametrize("shape", [(37, 3), (37, 3, 2), (9, 1543, 2)])
def test_weights_along_each_axis(native, shape):
    for axis in range(len(shape)):
        weights = random([n if at == axis else 1 for at, n in enumerate(shape)], mean=2)
        normalize(native, random(shape), (1,), gamma=weights, beta=np.flip(weights))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("height", "width"), [(3, 1), (7, 4), (256, 2), (1543, 4), (33001, 2)])
def test_hard_columns(native, height, width, dtype):
    x = hard_rows(height, dtype).reshape(-1, width, height).transpose(0, 2, 1).copy()
    for epsilon in (1e-5, 0.0):
        normalize(native, x, (1,), epsilon=epsilon)


def test_hard_folded_columns_that_are_too_long_for_one_task(native, monkeypatch):
    monkeypatch.setattr(tasks, "MOST_EFFORT", 1)
    normalize(native, hard_rows(1543, "float32").reshape(-1, 4, 1543).mT.copy(), (1,))


def plan_layernorm(shape, weights_shape):
    tensors = {"x": Descriptor.contiguous("x", DType.FLOAT16, shape)} | {
        name: Descriptor.contiguous(name, DType.FLOAT32, weights_shape)
        for name in ("gamma", "beta")
    }
    request = LayernormRequest(**{name: {"id": name} for name in tensors}, axes=1)
    return plan_request(FACTS, request, tensors)


@pytest.mark.parametrize("count", [1, 8, 64, 128])
def test_tall_matrices_with_weights_take_little_scratch(count):
    plan = plan_layernorm((count, 2**22, 3), (2**22,))
    x_bytes = plan.problem.x.nbytes
    assert sum(plan.buffers.values()) - plan.outputs["y"].nbytes < 0.05 * x_bytes


@pytest.mark.parametrize("weights", [(1, 2000, 1), (1, 1, 3), (16, 1, 1), (16, 2000, 3)])
def test_rows_fold_whatever_their_weights(native, weights):
    (launch,) = plan_layernorm((16, 2000, 3), weights).launches
    parameters = dict(launch.kernel.parameters)
    assert (parameters["FOLD"], parameters["FOLDS_WEIGHTS"]) == (32, weights[1:] != (2000, 3))
    x, drawn, by_column = random((16, 2000, 3)), random(weights, mean=2), random((1, 1, 3))
    for gamma, beta in [(drawn, drawn / 2), (drawn, by_column), (by_column, drawn)]:
        normalize(native, x, (1,), gamma=gamma, beta=beta)


@pytest.mark.parametrize("width", [5, 9])
def test_a_matrix_beyond_the_cache_is_not_read_once_for_each_column(width):
    assert plan_layernorm((1, 500_000, width), (500_000,)).instance.startswith("cpu_columns")


@pytest.mark.parametrize(
    "weights", [(1, 1, 1, 1, 1), (1, 1, 30, 1, 1), (1, 1, 1, 2, 1), (1, 40, 1, 1, 2)]
)
def test_weights_that_vary_along_only_some_axes(native, weights):
    x = random((16, 40, 30, 2, 2))
    gamma, beta = np.flip(random(weights, "float16", 2)), random((1, 40, 30, 1, 1), "float64")
    normalize(native, x, (1, 2), gamma=gamma, beta=beta)


@pytest.mark.parametrize("seed", range(8))
def test_folded_rows_of_any_width_keep_their_weights(native, seed):
    draw = np.random.default_rng(seed)
    dtype, members = ("float32", "float64")[seed % 2], seed // 2 + 1
    for width in range(2, 16 // members + 1):
        height = int(draw.integers(1600, 1700))
        gamma, beta = random((2, height, 1, members), dtype, mean=2)
        x = random((2, height, width, members), dtype, mean=3)
        x[1, height // 2, 1, 0] = np.finfo(dtype).max / 4  # Its slice is repaired.
        normalize(native, x, (1, 3), stats=False, gamma=gamma, beta=beta)


@pytest.mark.parametrize("shape", [(3, 70001, 2, 2), (2, 40000, 5, 3)])
def test_folded_groups_that_several_tasks_share(native, monkeypatch, shape):
    monkeypatch.setattr(tasks, "MOST_EFFORT", 1)
    x, gamma = random(shape, mean=3), random((1, 1, *shape[2:]), mean=2)
    x[1, 5, 1, 1] = 1e30
    normalize(native, x, (1, 3), stats=False, gamma=gamma)


@pytest.mark.parametrize("instance", ["cpu_columns", "cpu_columns_split"])
@pytest.mark.parametrize(("count", "height"), [(9, 2048), (70, 224), (2500, 6), (40, 509)])
def test_rows_fold_within_each_of_several_matrices(native, count, height, instance):
    for width, inner in [(2, 1), (3, 1), (3, 2)]:
        x = random((count, 3, height, width, inner))
        reduce(native, x, (0, 2, 4), instance)
        ties = np.minimum(np.rint(x), 3)[::-1, 1:]
        reduce(native, ties, (0, 2, 4), instance, op="MAX", indices=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("width", "inner"), [(2, 2), (3, 2), (2, 3), (7, 3), (16, 4)])
def test_reducing_narrow_matrices_along_with_the_last_axis(native, width, inner, dtype):
    for count, height in [(1501, 2), (19, 65), (3, 2048)]:
        x = random((count, height, width, inner), dtype)
        reduce(native, x, (1, 3))
        reduce(native, np.minimum(np.rint(x), 2)[::-1, 1:], (1, 3), op="MAX", indices=True)


@pytest.mark.parametrize("instance", [None, "cpu_columns_streaming", "cpu_packed", "cpu_rows"])
@pytest.mark.parametrize("members", [2, 3, 4])
def test_weights_over_the_first_and_last_axes(native, members, instance):
    for height, width in [(2, 37), (17, 150), (4099, 3)]:
        gamma, beta = random((2, height, 1, members), mean=2)
        x = random((height, width, members), "float16", 3)
        normalize(native, x, (0, 2), instance, stats=False, gamma=gamma, beta=beta)


@pytest.mark.parametrize("effort", [1, tasks.MOST_EFFORT])
def test_a_hard_group_keeps_the_weight_of_each_member(native, monkeypatch, effort):
    monkeypatch.setattr(tasks, "MOST_EFFORT", effort)
    x = hard_rows(131 * 3, "float32").reshape(-1, 131, 3).transpose(1, 0, 2).copy()
    gamma, beta = random((2, 131, 1, 3), mean=2)
    normalize(native, x, (0, 2), stats=False, gamma=gamma, beta=beta)
    normalize(native, x, (0, 2), stats=False, beta=beta[:1])


@pytest.mark.parametrize("instance", ["cpu_packed", "cpu_interleaved", "cpu_columns", "cpu_rows"])
def test_matrices_too_costly_for_one_task_keep_their_last_axis(native, monkeypatch, instance):
    monkeypatch.setattr(tasks, "MOST_EFFORT", 1)
    reduce(native, random((3, 5, 3, 2)), (1, 3), instance)
