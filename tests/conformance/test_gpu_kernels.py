"""Each special path of the GPU kernels, reached on purpose."""

from contextlib import closing

import numpy as np
import pytest

from kernelserve import DeviceError, LayernormInstance, LayernormRequest, ReduceRequest
from kernelserve_api.dtypes import DType
from kernelserve_api.requests import operation_named
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.jit.compilers.nvrtc import NvrtcCompiler
from kernelserve_kernels.jit.source import render
from kernelserve_kernels.operations import plan_request
from kernelserve_kernels.planners import training
from kernelserve_kernels.reference import compare, expect
from tests.conformance.engine.checks import check
from tests.servers import DEVICES
from tests.unit.test_gpu_planner import FACTS

PATHS = {
    "peeled rows": ((5, 1027), (1,), "blockwise"),
    "slabs of rows": ((1301, 7), (1,), "threadwise_staged"),
    "slabs of columns": ((403, 9, 5), (1,), "threadwise_staged"),
    "folded columns with a ragged row": ((4099, 3), (0,), "column"),
    "a short run left to the second pass": ((130, 8, 7), (0, 2), "column"),
    "a short run, folded too": ((1031, 3, 7), (0, 2), "column"),
}


@pytest.mark.parametrize("device", [name for name in DEVICES if name != "cpu"])
@pytest.mark.parametrize(("shape", "axes", "instance"), PATHS.values(), ids=PATHS)
def test_the_first_of_equal_maxima_is_found(shared_server, device, shape, axes, instance):
    x = np.random.default_rng(0).integers(0, 300, shape).astype(np.float16)
    x.flat[-1] = 300  # the element that a wrong tail would miss
    with shared_server(device).client() as ks:
        result = ks.run(ReduceRequest(x=x, op="max", axes=axes, indices=1))
    slices = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*result.outputs["y"].shape, -1)
    assert instance in result.run.instance
    np.testing.assert_array_equal(result.outputs["y"], slices.max(-1))
    np.testing.assert_array_equal(result.outputs["indices"], slices.argmax(-1))


@pytest.mark.parametrize("device", [name for name in DEVICES if name != "cpu"])
@pytest.mark.parametrize("depth", [256, 64])  # whose lanes are 1 and 4 apart
def test_a_sum_across_lanes_takes_each_lane_once(shared_server, device, depth):
    x = np.random.default_rng(0).integers(0, 2**15, (256, 32)).astype(np.float32)
    with shared_server(device).client() as ks:
        result = ks.run(ReduceRequest(x=x, op="add", axes=0, instance=f"column_d{depth}_u1"))
    np.testing.assert_array_equal(result.outputs["y"], x.sum(0, np.float64))


@pytest.mark.parametrize("device", [name for name in DEVICES if name != "cpu"])
def test_shares_of_dgamma_may_lie_in_rows_of_dx_that_come_later(device, cache_dir, monkeypatch):
    monkeypatch.setattr(training, "_SCRATCH_OF_SMALL", 2 * 8 * 33)  # for two blocks
    with closing(Engine.open(device, cache_dir)) as engine:
        shape = (2, 11 * engine.device.facts.compute_units + 1, 33)
        x, dy = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float16)
        run = engine.prepare(operation_named("layernorm_backward")(x=x, dy=dy))
        routine = run.graph.steps[0].routine
        assert sum(each.path.endswith("rows.hip") for each in routine.kernels) == 2
        outputs = run.finish().fetched
        for name, expected in expect("layernorm_backward", x=x, dy=dy).items():
            assert compare(outputs[name], expected).fault is None


@pytest.mark.parametrize("device", [name for name in DEVICES if name != "cpu"])
@pytest.mark.parametrize(
    ("operation", "shape", "fields"),
    [
        ("layernorm", (9, 130, 10), {"axes": 1, "stats": True}),
        ("groupnorm", (9, 7, 7, 50), {"groups": 2, "channel_axis": -1}),
    ],
)
def test_a_tile_that_ends_with_a_matrix_leaves_no_row_out(
    shared_server, device, operation, shape, fields
):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    x[-2] *= 1e30  # to be rescaled
    request = operation_named(operation)(x=x, **fields)
    plan = plan_request(FACTS, request, {"x": Descriptor.contiguous("x", DType.FLOAT32, shape)})
    assert dict(plan.launches[0].kernel.parameters)["TILE_ROWS"] % shape[-1] == 0
    with shared_server(device).client() as ks:
        check(ks, operation, x=x, **fields)


@pytest.mark.parametrize("device", [name for name in DEVICES if name != "cpu"])
def test_vectors_round_to_the_nearest_even_bfloat16(shared_server, device):
    # Zero, subnormals, even and odd numbers, the largest number, infinity and NaN.
    high = np.array([0, 1, 0x7F, 0x3F80, 0x3F81, 0x3FFF, 0x7F7F, 0x7F80, 0x7FC0, 0x7FFF], np.uint32)
    low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF, 0x4000], np.uint32)
    bits = (np.concatenate([high, high | 0x8000])[:, None] << 16 | low).ravel()
    x = np.concatenate([bits, np.roll(bits, 1)]).view(np.float32)  # in each half of a pair
    with shared_server(device).client() as ks:
        result = ks.run(ReduceRequest(x=np.stack([x, x]), op="max", axes=0, out_dtype="bfloat16"))
    assert result.run.instance.startswith("column")
    with np.errstate(invalid="ignore"):
        expected = x.astype(DType.BFLOAT16.numpy).astype(np.float32)
    np.testing.assert_array_equal(result.outputs["y"].astype(np.float32), expected)


def test_every_parameter_of_an_instance_changes_the_machine_code():
    try:
        compiler = NvrtcCompiler("sm_90")
    except DeviceError as error:
        pytest.skip(str(error))
    values = (128, 4, 32, 2, 4, 1, 2, 1, 2, 1, 2, 2)
    base = dict(zip(LayernormInstance.model_fields, values, strict=True))
    changes = [
        {},
        {"block_size": 256, "m_thread_cluster_size": 8},
        {"m_thread_cluster_size": 8, "k_thread_cluster_size": 16},
        *({name: 0} for name in base if name.endswith("_dim")),
        *({name: 2 * base[name]} for name in base if name.endswith(("slice_size", "vector_size"))),
    ]
    assert {name for change in changes for name in change} == set(base)

    tensors = {
        name: Descriptor.contiguous(name, DType.FLOAT32, shape)
        for name, shape in {"x": (64, 64), "gamma": (64,), "beta": (64,)}.items()
    }
    binaries = set()
    for change in changes:
        instance = LayernormInstance(**base | change)
        request = LayernormRequest(**dict.fromkeys(tensors, np.zeros(1)), instance=instance)
        (launch,) = plan_request(FACTS, request, tensors).launches
        binaries.add(compiler.compile(render(launch.kernel)))
    assert len(binaries) == len(changes)


@pytest.mark.parametrize("device", [name for name in DEVICES if name != "cpu"])
@pytest.mark.parametrize(
    ("instance", "dtype"),
    [
        ("tile_960_15x64_64x1_xm8_gm8_bk1_y8", np.float64),
        ("tile_192_192x1_2x6_xk2_gm2_bk1_y1", np.float32),
    ],
)
def test_the_oddest_instances_hold_the_bounds_at_the_ends_of_the_range(
    shared_server, device, instance, dtype
):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    x = random.uniform(-1, 1, (4, 6)) * [[1], [limits.max], [limits.tiny], [limits.eps]]
    x[-1] += 1
    x, gamma = x.astype(dtype), random.random((4, 1))
    with shared_server(device).client() as ks:
        check(ks, "layernorm", x=x, gamma=gamma, epsilon=0.0, stats=True, instance=instance)
