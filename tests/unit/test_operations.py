"""Every operation has all its parts, and they agree. A failure names the part that is missing."""

from dataclasses import replace

import pytest

import kernelserve
from kernelserve_api.dtypes import DType
from kernelserve_api.requests import OPERATIONS as MODELS
from kernelserve_cli.check.cases import select
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.operations import OPERATIONS, plan_request
from kernelserve_kernels.reference import expect
from tests.unit.test_gpu_planner import FACTS

pytestmark = pytest.mark.parametrize("name", MODELS)


def test_it_is_listed_everywhere(name):
    assert MODELS[name].__name__ in kernelserve.__all__, "export it from kernelserve/__init__.py"
    assert hasattr(kernelserve.Client, name), "add its method to _client/operations.py"
    assert name in OPERATIONS, "give it an @operation, and import that in operations/__init__.py"
    assert select([f"{name}/"]), "add its cases to CASES in check/cases/__init__.py"
    assert select([f"{name}/"], quick=True), "add a case to QUICK in check/cases/__init__.py"


@pytest.mark.parametrize("device", ["cpu", "hip:0"])
def test_its_model_its_plan_and_its_reference_agree_on_the_outputs(name, device):
    """A KeyError here is a planner that is not registered, or a reference that is not listed."""
    request = MODELS[name](**MODELS[name].example)
    arrays = {field: operand.source for field, operand in request.operands().items()}
    tensors = {
        field: Descriptor.contiguous(field, DType.of(array.dtype), array.shape)
        for field, array in arrays.items()
    }
    planned = plan_request(replace(FACTS, name=device), request, tensors).outputs
    options = request.model_dump(exclude=set(arrays), exclude_unset=True)
    expected = expect(name, **options, **arrays)

    assert tuple(planned) == tuple(expected) == request.output_names, "see `output_names`"
    assert set(planned) <= set(OPERATIONS[name].outputs), "see its line in the table"
    for output, tensor in planned.items():
        stated = request.output_shape(output, arrays["x"].shape)
        assert tensor.shape == expected[output].value.shape == stated, "see `output_shape`"
        assert tensor.dtype == expected[output].dtype
