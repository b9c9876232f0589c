"""Quantization's fields, from a body to a plan."""

import re
from dataclasses import replace

import numpy as np
import pytest

from kernelserve import Batch, InvalidRequest, QuantizeRequest, RmsnormRequest, lazy
from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.operations import plan_request
from tests.unit.test_expression_forms import from_safetensors, ref, sent
from tests.unit.test_gpu_planner import FACTS

X = {"id": "x"}
INT8 = {"out_dtype": "int8"}


def plan(request, shape=(3, 10), device="hip:0"):
    tensors = {
        name: Descriptor.contiguous(name, DType.BFLOAT16, (7,)) for name in request.operands()
    }
    tensors["x"] = Descriptor.contiguous("x", DType.BFLOAT16, shape)
    return plan_request(replace(FACTS, name=device), request, tensors)


@pytest.mark.parametrize(
    ("fields", "saying"),
    [
        ({"out_dtype": None}, "out_dtype is required"),
        ({"out_dtype": "uint8"}, "out_dtype: must be one of int8, float8_e4m3fn,"),
        ({"out_dtype": "fp8"}, "out_dtype: must be one of int8, float8_e4m3fn,"),
        ({"axes": ()}, "a scale spans at least one axis"),
        ({"axes": 2}, "axes: axis 2 is out of range for rank 2"),
        ({"axes": 0, "group_size": 2}, "group_size cuts the last axis"),
        ({"group_size": 0}, "group_size: must be greater than or equal to 1"),
        ({"qmax": 128}, "qmax is 128, but must be from 1 to 127 for int8"),
        ({"qmax": 0}, "qmax is 0"),
        ({"scale": X}, "scale has shape [7], but must broadcast to [3]"),
        ({"scale": X, "group_size": 3}, "must broadcast to [3, 4]"),
        ({"smooth_scale": X}, "smooth_scale has shape [7], but must have shape [10]"),
    ],
)
def test_a_bad_field_is_refused_alike_alone_and_within_a_norm(fields, saying):
    with pytest.raises(InvalidRequest, match=re.escape(saying)):
        plan(QuantizeRequest(x=X, **INT8 | fields))
    with pytest.raises(InvalidRequest, match=re.escape(saying)):
        plan(RmsnormRequest(x=X, quantize=INT8 | fields))


@pytest.mark.parametrize(
    ("fields", "saying"),
    [
        ({"quantize": "int8", "out_dtype": "float16"}, "but quantize gives int8"),
        ({"quantize": INT8 | {"axes": 2}}, "quantize.axes: axis 2"),
        ({"quantize": INT8 | {"scale": 1}, "scale": 1}, "both within quantize and beside it"),
        ({"scale": 1}, "scale belongs to quantize"),
    ],
)
def test_a_norm_refuses_fields_that_disagree(fields, saying):
    with pytest.raises(InvalidRequest, match=saying):
        plan(RmsnormRequest(x=X, **fields))


def test_a_tensor_within_quantize_may_be_one_of_the_body():
    x, smooth = np.arange(8, dtype=np.float32).reshape(2, 4)
    fields = {"quantize": INT8 | {"smooth_scale": ref("w")}}
    request = from_safetensors(RmsnormRequest, {"x": x, "w": smooth}, fields)
    for each in (request, sent(request)[0]):
        assert each.quantize.out_dtype is DType.INT8
        np.testing.assert_array_equal(each.smooth_scale.source, smooth)


@pytest.mark.parametrize("device", ["cpu", "hip:0"])
@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.parametrize("length", [768, 7168, 32768])
def test_rows_and_their_groups_take_one_kernel(device, group_size, length):
    fields = INT8 | {"group_size": group_size}
    for request in (QuantizeRequest(x=X, **fields), RmsnormRequest(x=X, quantize=fields)):
        assert len(plan(request, (4096, length), device).launches) == 1


def test_a_step_knows_the_outline_of_its_scale():
    batch, x = Batch(None), np.ones((3, 10), np.float16)
    y, computed = batch.quantize(x, "int8", group_size=4)
    _, given = batch.rmsnorm(x, quantize=INT8 | {"scale": lazy(computed[:, 0]) * np.ones(3)})
    assert (y.dtype, computed.dtype, computed.shape) == ("int8", "float32", (3, 3))
    assert (given.dtype, given.shape) == ("float64", (3,))
