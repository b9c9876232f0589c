"""What the GPU planner promises of every shape. Nothing here is compiled."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelserve import InvalidRequest, LayernormRequest, LimitExceeded, MapRequest, ReduceRequest
from kernelserve_api.dtypes import DType
from kernelserve_api.requests import operation_named
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.operations import plan_request
from kernelserve_kernels.planners.gpu.geometry import ALONG_K, ALONG_M, Layout, divisor
from kernelserve_kernels.planners.registry import planner_for

FACTS = Facts("hip:0", "MI300X", "gfx942", 64, 304, 256 << 20, 192 << 30)
ANY = np.zeros(1)  # plans are made from descriptors, so a request's own tensor is never read
FLOATS = [DType.FLOAT16, DType.FLOAT32, DType.FLOAT64]


def plan(kind, shape, dtype=DType.FLOAT32, **fields):
    tensors = {"x": Descriptor.contiguous("x", dtype, shape)}
    return plan_request(FACTS, kind(x=ANY, **fields), tensors)


def random_problems(count, elements):
    """Tensors of about `elements`, of random ranks and proportions, with axes to reduce."""
    random = np.random.default_rng(7)
    for _ in range(count):
        shares = random.dirichlet(np.ones(random.integers(1, 5)))
        shape = [int(length) for length in np.round(float(elements) ** shares)]
        axes = np.flatnonzero(random.random(len(shape)) < 0.5).tolist() or [len(shape) - 1]
        yield shape, axes, FLOATS[random.integers(len(FLOATS))]


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 2**62), st.integers(0, 2**63 - 1), st.booleans())
def test_a_divisor_divides_exactly(value, dividend, just_below_a_multiple):
    if just_below_a_multiple:
        dividend = max(dividend // value * value - 1, 0)
    multiplier, shift = (divisor(value)[name] for name in ("multiplier", "shift"))
    assert 2 * dividend * (multiplier % 2**64) >> 64 + shift == dividend // value


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1), st.booleans())
def test_a_divisor_s_high_word_divides_narrow_numbers(value, dividend, just_below_a_multiple):
    if just_below_a_multiple:
        dividend = max(dividend // value * value - 1, 0)
    multiplier, shift = (divisor(value)[name] for name in ("multiplier", "shift"))
    high_word = (((multiplier - 1) % 2**64 >> 32) + 1) % 2**32
    assert 2 * dividend * high_word >> 32 + shift == dividend // value


@pytest.mark.parametrize(
    ("axes", "is_narrow"),
    [
        (((2, 2**31 - 10), (10, 1)), True),
        (((2, 2**31 - 9), (10, 1)), False),
        (((2**28, 0), (10, 1)), False),
        (((2, 320), (10, -1)), False),
    ],
)
def test_a_layout_is_narrow_only_if_31_bits_hold_it(axes, is_narrow):
    assert Layout(axes).cpp_type(per_element=True).endswith(", true>") == is_narrow


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("kind", "fields"),
    [(LayernormRequest, {}), (ReduceRequest, {"op": "max", "axes": 1, "indices": 1})],
)
def test_a_thousand_shapes_need_at_most_sixty_kernels(kind, fields, dtype):
    shapes = (65536 ** np.random.default_rng(0).random((1000, 2))).round().astype(int).tolist()
    plans = [plan(kind, shape, dtype, **fields) for shape in shapes]
    assert len({launch.kernel for each in plans for launch in each.launches}) <= 60


def test_a_reduction_s_scratch_is_under_a_twentieth_of_its_input():
    for shape, axes, dtype in random_problems(400, 2**27):
        planned = plan(ReduceRequest, shape, dtype, op="max", axes=axes, indices=1)
        outputs = sum(output.nbytes for output in planned.outputs.values())
        scratch = sum(planned.buffers.values()) - outputs
        assert scratch < 0.05 * planned.problem.x.nbytes, (shape, axes, planned.instance)


@pytest.mark.parametrize(("kind", "fields"), [(LayernormRequest, {}), (ReduceRequest, {"op": 0})])
def test_every_candidate_is_accepted_back_and_the_first_is_the_default(kind, fields):
    for shape, axes, dtype in random_problems(40, 2**22):
        default = plan(kind, shape, dtype, axes=axes, **fields)
        names = planner_for(type(default.problem), FACTS).candidates(default.problem, FACTS)
        pinned = [plan(kind, shape, dtype, axes=axes, instance=name, **fields) for name in names]
        assert [planned.instance for planned in pinned] == names
        assert pinned[0] == default


@pytest.mark.parametrize("length", [3, 768, 1023, 40960, 2**23])
def test_the_number_of_rows_does_not_pick_a_layernorm_kernel(length):
    plans = [plan(LayernormRequest, (rows, length)) for rows in (1, 2, 1000)]
    assert len({tuple(launch.kernel for launch in each.launches) for each in plans}) == 1


def channels_last(samples, side, channels, **fields):
    shape, kind = (samples, side, side, channels), operation_named("groupnorm")
    return plan(kind, shape, DType.FLOAT16, groups=32, channel_axis=-1, **fields)


@pytest.mark.parametrize("side", [4, 7, 16, 64, 512])
@pytest.mark.parametrize("channels", [32, 96, 320, 512, 1280])
def test_the_number_of_samples_does_not_pick_a_groupnorm_instance(side, channels):
    assert len({channels_last(samples, side, channels).instance for samples in (1, 2, 33)}) == 1


@pytest.mark.parametrize(("side", "channels"), [(64, 320), (8, 320), (7, 160)])
def test_channels_last_groups_are_read_across_their_channels_with_little_scratch(side, channels):
    planned = channels_last(32, side, channels)
    assert "_xm" in planned.instance
    scratch = sum(planned.buffers.values()) - planned.outputs["y"].nbytes
    assert scratch < 0.05 * planned.problem.x.nbytes


def test_a_tile_of_rows_still_takes_channels_last_groups_as_rows():
    saved = "tile_256_1x256_1x64_xk8_gk8_bk8_y8"
    planned = channels_last(32, 64, 320, instance=saved)
    assert planned.instance == saved
    assert planned.launches[-1].kernel.path == "gpu/norm/cooperative.hip"


@pytest.mark.parametrize(("columns", "launches"), [(100_000, 1), (100_002, 3)])
def test_narrow_tiles_hold_whole_columns_only_if_they_share_no_sectors(columns, launches):
    assert len(plan(LayernormRequest, (2048, columns), DType.FLOAT16, axes=0).launches) == launches


@pytest.mark.parametrize("columns", [100_000, 100_002])
def test_shorter_columns_are_held_whole_even_if_they_share_sectors(columns):
    assert len(plan(LayernormRequest, (768, columns), DType.FLOAT16, axes=0).launches) == 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [2, 3, 4])
@pytest.mark.parametrize("length", [17, 68, 128])
def test_neighbouring_threads_go_down_a_narrow_matrix(length, columns, dtype):
    def lanes(**pinned):
        planned = plan(LayernormRequest, (1000, length, columns), dtype, axes=1, **pinned)
        return dict(planned.launches[0].kernel.parameters)["LANE_DIM"], planned.instance

    dim, name = lanes()
    assert dim == ALONG_K
    assert lanes(instance=name) == (ALONG_K, name)
    assert lanes(instance=name.removeprefix("narrow_"))[0] == ALONG_M  # as a saved one does


def test_columns_are_quantized_in_one_launch_whatever_their_number():
    quantize = operation_named("quantize")
    assert len(plan(quantize, (300, 50257), DType.FLOAT16, out_dtype="int8", axes=0).launches) == 1


def test_groups_of_one_channel_are_whole_columns():
    assert len(channels_last(64, 32, 32).launches) == 1


def test_a_backward_pass_over_more_rows_than_a_grid_has_room_for():
    tensors = {
        name: Descriptor.contiguous(name, DType.FLOAT16, (2**28, 15)) for name in ("x", "dy")
    }
    request = operation_named("softmax_backward")(x=ANY, dy=ANY)
    assert len(plan_request(FACTS, request, tensors).launches) == 1


@pytest.mark.parametrize(("rows", "streams"), [(2048, False), (65536, True)])
def test_a_sum_leaves_its_input_in_the_cache_if_it_fits(rows, streams):
    for axis in (0, 1):
        first, *_ = plan(ReduceRequest, (rows, 7168), DType.FLOAT16, op="add", axes=axis).launches
        assert dict(first.kernel.parameters)["STREAMS"] == streams


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        (LayernormRequest, {"instance": "tile_256"}, "not a normalization instance"),
        (LayernormRequest, {"instance": "tile_256_8x32_1x6_xk4_gk4_bk4_y4"}, "must divide"),
        (ReduceRequest, {"op": 0, "instance": "blockwise_t3_u1_r1"}, "not a reduction instance"),
        (ReduceRequest, {"op": 0, "instance": "threadwise_u16_r16"}, "not a reduction instance"),
        (ReduceRequest, {"op": 0, "instance": "threadwise_staged_u4"}, "only short slices"),
    ],
)
def test_an_instance_that_cannot_run_is_refused_with_its_cause(kind, fields, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        plan(kind, (64, 4096), **fields)
    assert refusal.value.field == "instance"


def test_a_grid_past_hip_s_limit_is_refused():
    with pytest.raises(LimitExceeded, match="threads"):
        plan(ReduceRequest, (2**23, 2), op=0, axes=1, instance="blockwise_t1024_u1_r1")


def test_a_map_past_that_limit_takes_grids_that_follow_each_other():
    first, second = plan(MapRequest, (2**36,), steps="neg").launches
    assert (first.words[0], second.words[0]) == (0, first.blocks)
    assert (first.blocks + second.blocks) * 4096 == 2**36


@pytest.mark.parametrize("power", [36, 40, 44, 48])
@pytest.mark.parametrize(
    ("kind", "fields"),
    [(LayernormRequest, {}), (ReduceRequest, {"op": 0}), (MapRequest, {"steps": []})],
)
def test_a_plan_stays_short_however_large_its_tensor(kind, fields, power):
    """Planning one step cannot be interrupted."""
    for shape in ((2**power,), (2**power // 4, 4), (4, 2**power // 4)):
        with suppress(LimitExceeded):
            assert len(plan(kind, shape, DType.FLOAT64, **fields).launches) < 200
