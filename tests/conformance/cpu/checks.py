"""Plan a problem on NumPy views, run it on a machine, and hold it to the reference's bounds."""

from dataclasses import replace

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorOp
from kernelserve_kernels.ir.arithmetic import Arithmetic
from kernelserve_kernels.ir.normalizations import Norm, Normalization
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Map, Reduction
from kernelserve_kernels.planners.registry import solve
from kernelserve_kernels.reference import compare, expect
from tests.conformance.cpu.machines import FACTS, Inputs

OPERATIONS = {
    Norm.LAYER: "layernorm",
    Norm.RMS: "rmsnorm",
    Norm.SOFTMAX: "softmax",
    Norm.LOG_SOFTMAX: "softmax",
}


def random(shape, dtype="float32", mean=0.0):
    values = np.random.default_rng(shape).standard_normal(shape)
    if not DType(dtype).is_float:
        return (values * 40).astype(np.int64).astype(dtype)
    return (values + mean).astype(DType(dtype).numpy)


def accumulator(x):
    return DType.FLOAT64 if x.dtype == np.float64 else DType.FLOAT32


def normalize(machine, x, axes, instance=None, norm=Norm.LAYER, **fields):
    """`fields` are gamma, beta, residual, epsilon and out_dtype."""
    has_variance = norm in (Norm.LAYER, Norm.RMS)
    options = {"stats": True, "epsilon": 1e-5} if has_variance else {"log": norm != Norm.SOFTMAX}
    options |= fields
    expected = expect(OPERATIONS[norm], x=x, axes=axes, **options)

    plan, inputs = Plan(FACTS), Inputs()
    outputs = {name: plan.allocate(name, e.dtype, e.value.shape) for name, e in expected.items()}
    operands = {
        name: inputs.describe(np.broadcast_to(fields[name], x.shape))
        for name in ("gamma", "beta", "residual")
        if name in fields
    }
    problem = Normalization(
        norm,
        inputs.describe(x),
        axes=axes,
        acc=accumulator(x),
        epsilon=options.get("epsilon", 0.0),
        **operands,
        **outputs,
    )
    used = solve(plan, problem, instance)
    return judge(machine.run(plan, inputs, outputs), expected, problem, used)


def reduce(machine, x, axes, instance=None, op="ADD", indices=False, out_dtype=None):
    expected = expect("reduce", x=x, op=op, axes=axes, indices=int(indices), out_dtype=out_dtype)
    plan, inputs = Plan(FACTS), Inputs()
    outputs = {name: plan.allocate(name, e.dtype, e.value.shape) for name, e in expected.items()}
    problem = Reduction(
        ReduceTensorOp[op],
        inputs.describe(x),
        axes=axes,
        acc=accumulator(x),
        **outputs,
    )
    used = solve(plan, problem, instance)
    return judge(machine.run(plan, inputs, outputs), expected, problem, used)


def swish(machine, x):
    """With no cache to keep it in, the output streams."""
    expected = expect("map", x=x, steps=["swish"])
    plan, inputs = Plan(FACTS), Inputs()
    y = plan.allocate("y", expected["y"].dtype, x.shape)
    problem = Map(Arithmetic()("swish", inputs.describe(x)), y)
    plan.facts = replace(FACTS, cache_bytes=0)  # so that the output bypasses the cache
    solve(plan, problem)
    fault = compare(machine.run(plan, inputs, {"y": y})["y"], expected["y"]).fault
    assert fault is None, f"y of {problem.x}: {fault}"


def judge(got, expected, problem, instance):
    for name, wanted in expected.items():
        fault = compare(got[name], wanted).fault
        assert fault is None, f"{name} of {problem.x} over {problem.axes} by {instance}: {fault}"
    return got
