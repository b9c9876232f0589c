"""The histogram's and the quantiles' kernels on each instruction set and compiler."""

from kernelserve_api.requests import operation_named
from kernelserve_kernels.operations import plan_request
from kernelserve_kernels.reference import compare, expect
from tests.conformance.cpu.checks import random
from tests.conformance.cpu.machines import FACTS, Inputs
from tests.conformance.cpu.test_targets import machine  # noqa: F401


def test_every_kernel(machine):  # noqa: F811
    for operation, x, fields in [
        ("histogram", random((3, 1001), "float16"), {"bins": 40, "range": (-1, 1.5)}),
        ("quantile", random((19, 37), "float64"), {"q": (0.3, 1)}),
        ("quantile", random((3, 1001), "bfloat16"), {"q": 0.3}),
    ]:
        inputs, request = Inputs(), operation_named(operation)(x=x, axes=1, **fields)
        plan = plan_request(FACTS, request, {"x": inputs.describe(x)})
        outputs = machine.run(plan, inputs, plan.outputs)
        for name, expected in expect(operation, x=x, axes=1, **fields).items():
            assert compare(outputs[name], expected).fault is None
