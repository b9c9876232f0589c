"""The training kernels, on each instruction set and compiler."""

from kernelserve_api.requests import operation_named
from kernelserve_kernels.operations import plan_request
from kernelserve_kernels.reference import compare, expect
from tests.conformance.cpu.checks import random
from tests.conformance.cpu.machines import FACTS, Inputs
from tests.conformance.cpu.test_targets import machine  # noqa: F401


def test_every_kernel(machine):  # noqa: F811
    for operation, dtype, axes in [
        ("layernorm_backward", "bfloat16", 1),
        ("softmax_backward", "float32", 0),
    ]:
        x, dy = random((2, 19, 101), dtype)
        inputs, request = Inputs(), operation_named(operation)(x=x, dy=dy, axes=axes)
        plan = plan_request(FACTS, request, {"x": inputs.describe(x), "dy": inputs.describe(dy)})
        outputs = machine.run(plan, inputs, plan.outputs)
        for name, expected in expect(operation, x=x, dy=dy, axes=axes).items():
            assert compare(outputs[name], expected).fault is None
