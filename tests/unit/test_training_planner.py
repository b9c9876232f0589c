"""What the plans of backward passes and batchnorm promise. Nothing here is compiled."""

from dataclasses import replace

import numpy as np
import pytest

from kernelserve import InvalidRequest
from kernelserve_api.dtypes import DType
from kernelserve_api.requests import operation_named
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.operations import plan_request
from tests.unit.test_gpu_planner import ANY, FACTS, random_problems

CPU = replace(FACTS, name="cpu", compute_units=4)


def plan(facts, operation, shape, dtype=DType.BFLOAT16, **fields):
    names = ("x",) if operation == "batchnorm" else ("x", "dy")
    tensors = {name: Descriptor.contiguous(name, dtype, shape) for name in names}
    request = operation_named(operation)(**dict.fromkeys(names, ANY), **fields)
    return plan_request(facts, request, tensors)


def passes_over_rows(launches):
    """The blocks and the rows of each launch that reads x."""
    for launch in launches:
        names = (line.split()[1] for line in launch.kernel.signature.splitlines())
        if "tensors.x.data" in (args := dict(zip(names, launch.words, strict=True))):
            yield launch.blocks, range(args["first_row"], args["end_row"])


def large_problems():
    for shape, axes, dtype in random_problems(25, 40_000_000):
        yield "layernorm_backward", shape, dtype, {"axes": axes}
        yield "softmax_backward", shape, dtype, {"axes": axes}
        yield "batchnorm_backward", shape, dtype, {"channel_axis": axes[0]}
        yield "groupnorm_backward", shape, dtype, {"channel_axis": axes[0], "groups": 1}
    for shape in [(4100, 8192), (2050, 16384), (4, 9_000_000), (9_000_000, 4)]:
        yield "layernorm_backward", shape, DType.BFLOAT16, {}
    yield "groupnorm_backward", (1, 48, 11394, 64), DType.BFLOAT16, {"channel_axis": 2, "groups": 1}
    yield "groupnorm_backward", (34_603_008, 128), DType.BFLOAT16, {"groups": 128}
    for side in (2, 7, 64):
        shape = (2**17 // side**2, side, side, 320)
        yield "groupnorm_backward", shape, DType.BFLOAT16, {"channel_axis": -1, "groups": 32}


@pytest.mark.parametrize("facts", [FACTS, CPU], ids=["gpu", "cpu"])
def test_scratch_memory_stays_under_a_twentieth_of_a_large_x(facts):
    for operation, shape, dtype, fields in large_problems():
        planned = plan(facts, operation, shape, dtype, **fields)
        scratch = sum(planned.buffers.values()) - sum(y.nbytes for y in planned.outputs.values())
        nbytes = np.prod(shape) * dtype.itemsize
        assert nbytes > 64 << 20
        assert scratch < nbytes / 20, (operation, shape, dtype, fields)


@pytest.mark.parametrize(
    ("operation", "dtype", "longest"),
    [
        ("layernorm_backward", DType.BFLOAT16, 16384),
        ("layernorm_backward", DType.BFLOAT16, 8191),
        ("rmsnorm_backward", DType.FLOAT32, 8192),
        ("softmax_backward", DType.FLOAT16, 32768),
        ("softmax_backward", DType.FLOAT16, 16383),
        ("softmax_backward", DType.FLOAT32, 16384),
    ],
)
def test_a_gpu_reads_rows_once_up_to_the_manual_s_limits(operation, dtype, longest):
    for length in range(longest, 0, -1000):
        launches = plan(FACTS, operation, (4096, length), dtype).launches
        assert [row for _, rows in passes_over_rows(launches) for row in rows] == list(range(4096))


@pytest.mark.parametrize("shape", [(4104, 8192), (8192, 7168), (2050, 16384)])
def test_the_scratch_limit_leaves_most_rows_a_block_on_every_unit(shape):
    (blocks, rows), _ = passes_over_rows(plan(FACTS, "layernorm_backward", shape).launches)
    assert blocks == FACTS.compute_units
    assert len(rows) > shape[0] - 4 * FACTS.compute_units - 8


@pytest.mark.parametrize("dtype", [DType.BFLOAT16, DType.FLOAT32])
@pytest.mark.parametrize("length", [768, 1280, 3072, 4096, 5120])
def test_a_block_loads_its_next_row_ahead(length, dtype):
    first, *_ = plan(FACTS, "layernorm_backward", (65536, length), dtype).launches
    assert dict(first.kernel.parameters)["LOADS_AHEAD"]


def test_blocks_stay_small_if_the_scratch_has_room_for_all_that_fit():
    (blocks, _), *_ = passes_over_rows(plan(FACTS, "layernorm_backward", (57344, 4096)).launches)
    assert blocks == 2 * FACTS.compute_units


def test_the_cpu_s_tasks_do_not_depend_on_its_cores():
    for operation, shape, dtype, fields in list(large_problems())[::7]:
        few, many = (
            plan(replace(CPU, compute_units=cores), operation, shape, dtype, **fields)
            for cores in (1, 96)
        )
        assert few.launches == many.launches


def test_an_unknown_instance_is_told_the_known_ones():
    with pytest.raises(InvalidRequest, match="one of one_pass, two_pass, got 'one_pass_16'"):
        plan(CPU, "softmax_backward", (2, 3), instance="one_pass_16")


@pytest.mark.parametrize(
    ("operation", "shape", "fields", "is_cached"),
    [
        ("groupnorm_backward", (32, 320, 64, 64), {"groups": 32}, True),
        ("groupnorm_backward", (2, 320, 64, 64), {"groups": 32}, False),  # too few to fill the GPU
        ("batchnorm_backward", (256, 1024, 14, 14), {}, True),
        ("batchnorm_backward", (256, 1024, 56, 56), {}, False),  # too large for the cache
        ("softmax_backward", (2048, 50257), {}, True),
    ],
)
def test_one_block_takes_both_passes_if_the_cache_holds_them(operation, shape, fields, is_cached):
    first, *_ = plan(FACTS, operation, shape, **fields).launches
    assert first.kernel.path.endswith("slices.hip") == is_cached
