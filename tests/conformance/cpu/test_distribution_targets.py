"""The kernels of distributions and comparisons, on each instruction set and compiler."""

import numpy as np
import pytest

from kernelserve import lazy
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


@pytest.mark.parametrize("machine", ["sse2", "neon"], indirect=True)
def test_two_lanes_keep_bools_and_roundings(machine):  # noqa: F811
    mask, x = np.arange(37) % 3 > 0, np.full(37, 1 + 2.0**-30)
    request = operation_named("compare")(x=mask, expected=lazy(x).astype("float32") - x)
    inputs = Inputs()
    plan = plan_request(
        FACTS, request, {"x": inputs.describe(mask), "expected[0]": inputs.describe(x)}
    )
    assert machine.run(plan, inputs, plan.outputs)["bias"] == pytest.approx(
        24 / 37 + 2.0**-30, 1e-11
    )
