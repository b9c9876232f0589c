"""Each special path of the GPU kernels, reached on purpose."""

import numpy as np
import pytest

from kernelserve import DeviceError, LayernormInstance, LayernormRequest, ReduceRequest
from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.jit.compilers.nvrtc import NvrtcCompiler
from kernelserve_kernels.jit.source import render
from kernelserve_kernels.operations import plan_request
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
