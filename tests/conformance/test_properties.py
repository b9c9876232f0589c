"""Random requests against the reference. Each costs a compile, so by default there are few.

KERNELSERVE_TEST_EXAMPLES=500 looks further. A test's name is its seed.
"""

import os
from contextlib import suppress
from math import prod

import numpy as np
import pytest

from kernelserve import IndicesType, InvalidRequest, NanPropagation, ReduceTensorOp, lazy
from kernelserve_api.dtypes import DType
from kernelserve_api.formulas import ARITY, FLOAT_FUNCTIONS
from kernelserve_api.quantization import Quantization
from kernelserve_cli.check import data
from kernelserve_cli.check.case import Case
from kernelserve_cli.check.cases.expressions import edges
from kernelserve_cli.check.cases.gradients import hard_pairs
from kernelserve_cli.check.cases.quantize import QUANTIZED, hard_values
from kernelserve_cli.check.cases.reduce import EXTREMES, FLOAT_KINDS
from kernelserve_cli.check.cases.statistics import hard_tensors
from kernelserve_kernels.reference.normalizations import other_axes

SEEDS = range(int(os.environ.get("KERNELSERVE_TEST_EXAMPLES", "10")))
MAX_ELEMENTS = 100_000


def pick(rng, choices):
    choices = list(choices)
    return choices[rng.integers(len(choices))]


def some(rng, **options):
    return {name: value for name, value in options.items() if rng.random() < 0.4}


def any_slicing(rng, *, min_axes):
    """Lengths are log-uniform, and often a power of two or beside one."""
    shape = []
    for _ in range(rng.integers(1, 6)):
        room = MAX_ELEMENTS / prod(shape)
        length = room ** (rng.random() * 0.8)
        if rng.random() < 0.5:
            length = 2 ** int(np.log2(max(length, 1))) + pick(rng, [-1, 0, 0, 1])
        shape.append(max(int(length), 1))
    rng.shuffle(shape)
    axes = rng.permutation(len(shape))[: rng.integers(min_axes, len(shape) + 1)]
    return data.Slicing(tuple(shape), tuple(sorted(axes.tolist())))


def any_spelling(rng, slicing):
    return [
        int(axis) - pick(rng, [0, len(slicing.shape)]) for axis in rng.permutation(slicing.axes)
    ]


def any_types(rng, dtype):
    return (
        some(rng, out_dtype=pick(rng, data.FLOATS), acc_dtype="float64") if dtype.is_float else {}
    )


def random_reduction(probe):
    rng = probe.rng
    slicing, op = any_slicing(rng, min_axes=0), pick(rng, ReduceTensorOp)
    dtype = pick(rng, data.FLOATS * 2 + data.INTEGERS)
    fields = {"op": op, "axes": any_spelling(rng, slicing), **any_types(rng, dtype)}
    fields |= some(rng, keepdims=True, nan_propagation=NanPropagation.NOT_PROPAGATE_NAN)
    if op in EXTREMES and rng.random() < 0.7:
        widths = zip(IndicesType, [32, 64, 16, 8], strict=True)
        wide_enough = [width for width, bits in widths if slicing.rows[1] <= 2 ** (bits - 1)]
        fields |= {"indices": 1, "indices_type": pick(rng, wide_enough)}
    if dtype.is_float and "keepdims" not in fields and "out_dtype" not in fields:
        fields |= some(rng, alpha=rng.uniform(-1, 1))
        if rng.random() < 0.3:
            fields |= {"beta": rng.normal(), "prior": data.normal(rng, slicing.kept_shape, dtype)}
    kinds = FLOAT_KINDS[op] if dtype.is_float else data.of_integers
    for kind, rows in kinds(rng, slicing.rows, dtype):
        probe.check("reduce", kind, x=slicing.arrange(rows, dtype), **fields)


def random_normalization(probe):
    rng = probe.rng
    slicing, dtype = any_slicing(rng, min_axes=1), pick(rng, data.FLOATS)
    operation = pick(rng, ["layernorm", "layernorm", "rmsnorm", "softmax"])
    fields = {"axes": any_spelling(rng, slicing), **any_types(rng, dtype)}

    def weights():
        broadcast = tuple(pick(rng, [1, length]) for length in slicing.shape)
        shape = pick(rng, [slicing.slice_shape, slicing.slice_shape, broadcast])
        return data.normal(rng, shape, pick(rng, [dtype, *data.FLOATS]))

    if operation == "softmax":
        kinds = data.for_softmax
        fields |= some(rng, log=True)
    else:
        kinds = data.for_norms
        residual = data.normal(rng, slicing.shape, dtype)
        epsilon = pick(rng, [1e-12, 1e-3, 1.0])
        fields |= some(rng, gamma=weights(), residual=residual, stats=True, epsilon=epsilon)
    if operation == "layernorm":
        fields |= some(rng, beta=weights())
    for kind, rows in kinds(rng, slicing.rows, dtype):
        probe.check(operation, kind, x=slicing.arrange(rows, dtype), **fields)


def random_training(probe):
    rng = probe.rng
    slicing, dtype = any_slicing(rng, min_axes=1), pick(rng, data.FLOATS)
    shape, axis = slicing.shape, slicing.axes[-1] - pick(rng, [0, len(slicing.shape)])
    norm = pick(rng, ["layernorm", "rmsnorm", "softmax", "groupnorm", "batchnorm"])
    fields = any_types(rng, dtype)

    def tensor(shape):
        return data.normal(rng, shape, pick(rng, [dtype, *data.FLOATS]))

    if norm == "groupnorm":
        groups = pick(rng, [n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
        slicing = data.Slicing.of_groups(shape, groups, axis)
        fields |= {"groups": groups, "channel_axis": axis, **some(rng, gamma=tensor(shape[axis]))}
    elif norm == "batchnorm":
        slicing = data.Slicing(shape, other_axes(axis, len(shape)))
        running = {"running_mean": tensor(shape[axis]), "running_var": abs(tensor(shape[axis]))}
        fields |= {"channel_axis": axis, **some(rng, gamma=tensor(shape[axis]))}
        fields |= pick(rng, [{}, running, running | {"training": False}])
    elif norm == "softmax":
        fields |= {"axes": any_spelling(rng, slicing), **some(rng, log=True)}
    else:
        gamma = tensor(pick(rng, [slicing.slice_shape, [pick(rng, [1, n]) for n in shape]]))
        fields |= {"axes": any_spelling(rng, slicing), **some(rng, gamma=gamma, dsum=tensor(shape))}
    kinds = list(hard_pairs(rng, f"{norm}_backward", slicing.rows, dtype))
    if "training" in fields:  # Running statistics leave x huge, so the terms of dgamma overflow.
        kinds = [each for each in kinds if "huge" not in each[0]]
    for kind, *pair, options in (kinds[at] for at in rng.permutation(len(kinds))[:5]):
        x, dy = (slicing.arrange(rows, dtype).reshape(shape) for rows in pair)
        probe.check(f"{norm}_backward", kind, x=x, dy=dy, **fields, **options)
        if norm == "batchnorm" and np.isfinite(x).all():
            probe.check(norm, kind, x=x, stats=True, **fields, **options)


def any_quantization(rng, shape, axes):
    fields = {
        "out_dtype": pick(rng, QUANTIZED),
        "axes": axes,
        **some(rng, qmax=pick(rng, [7, 6.3])),
    }
    if rng.random() < 0.4:
        fields |= {"axes": (-1,), "group_size": pick(rng, [1, 3, 4, 16, 32, 100, 128, 2**40])}
    if rng.random() < 0.4:
        spanned = [shape[axis] for axis in sorted(axis % len(shape) for axis in fields["axes"])]
        broadcast = [pick(rng, [1, length]) for length in shape]
        smooth = rng.uniform(-1, 1, pick(rng, [spanned, broadcast]))
        fields["smooth_scale"] = smooth.astype(pick(rng, data.FLOATS).numpy)
    if rng.random() < 0.3:
        full = Quantization(**fields).scale_shape(shape)
        lengths = [pick(rng, [1, length, length]) for length in full][pick(rng, [0, 0, 1]) :]
        fields["scale"] = np.asarray(rng.uniform(0.01, 1, lengths), pick(rng, data.FLOATS).numpy)
    return fields


def random_quantization(probe):
    rng = probe.rng
    slicing, dtype = any_slicing(rng, min_axes=1), pick(rng, data.FLOATS)
    operation = pick(rng, ["quantize", "quantize", "layernorm", "rmsnorm"])
    fields = any_quantization(rng, slicing.shape, any_spelling(rng, slicing))
    kinds = hard_values
    if operation != "quantize":
        kinds = data.for_norms
        axes = pick(rng, [fields["axes"], fields["axes"], slicing.axes])
        slicing = data.Slicing(slicing.shape, tuple(sorted(a % len(slicing.shape) for a in axes)))
        gamma, residual = (data.normal(rng, s, dtype) for s in (slicing.slice_shape, slicing.shape))
        fields = {"axes": axes, "quantize": fields, **some(rng, gamma=gamma, residual=residual)}
    fields |= some(rng, acc_dtype="float64")
    for kind, rows in kinds(rng, slicing.rows, dtype):
        probe.check(operation, kind, x=slicing.arrange(rows, dtype), **fields)


def random_statistic(probe):
    rng = probe.rng
    slicing, dtype = any_slicing(rng, min_axes=0), pick(rng, [*DType, *data.FLOATS * 4])
    operation = pick(rng, ["describe", "logsumexp", "compare"])
    options = some(rng, keepdims=True, acc_dtype="float64")
    if slicing.rows[0] <= 64:  # A simulator is slow to give each of many slices a block.
        options |= some(rng, instance=pick(rng, probe.client.instances(operation)).name)
    if operation == "compare":
        options |= some(rng, rtol=rng.random() ** 8, atol=rng.random())
    kinds = list(hard_tensors(rng, operation, slicing, dtype))
    for kind, tensors in (kinds[at] for at in rng.permutation(len(kinds))[:5]):
        probe.check(operation, kind, axes=any_spelling(rng, slicing), **tensors, **options)
    if operation == "compare":
        x = probe.put(np.broadcast_to(any_tensor(rng, slicing.shape), slicing.shape).copy())
        expected = any_tensor(rng, slicing.shape)
        backwards = x.view(lambda tensor: tensor[::-1])
        probe.check(operation, x=backwards, expected=expected, axes=slicing.axes, **options)


def any_tensor(rng, shape):
    """Of any type, with edge values, and often broadcast."""
    dtype = pick(rng, [*DType, *data.FLOATS])
    shape = [pick(rng, [length, length, length, 1]) for length in shape][pick(rng, [0, 0, 1]) :]
    if dtype is DType.BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    ordinary = rng.uniform(-9 * dtype.is_signed, 9, shape).astype(dtype.numpy)
    return np.where(rng.random(shape) < 0.05, rng.choice(edges(dtype), shape), ordinary)


def any_expression(rng, tensors, depth):
    """Exact functions only, so that a comparison has one right answer. NumPy must accept it."""
    while depth:
        name = pick(rng, [fn for fn in ARITY if fn not in (*FLOAT_FUNCTIONS, "pow")])
        args = [any_expression(rng, tensors, depth - 1)]
        for _ in range(ARITY[name] - 1):
            number = pick(rng, [0, 1, 3, -2, 0.5, -1.25, 0.1, True, np.inf])
            args.append(pick(rng, [number, any_expression(rng, tensors, rng.integers(depth))]))
        x = {"fn": name, "args": [args[at] for at in rng.permutation(len(args))]}
        x |= {"dtype": pick(rng, DType)} if name == "cast" else {}
        with suppress(InvalidRequest):
            assert lazy(x).dtype is not None
            return x
    return pick(rng, tensors)


def random_expression(probe):
    rng = probe.rng
    shape = any_slicing(rng, min_axes=0).shape
    x = any_expression(rng, [any_tensor(rng, shape) for _ in range(rng.integers(1, 5))], depth=4)
    if rng.random() < 0.3:
        x = {"fn": pick(rng, FLOAT_FUNCTIONS), "args": [x]}
    options = some(rng, acc_dtype="float64")
    rank = probe.check("map", x=x, **options).outputs["y"].ndim
    axes = rng.permutation(rank)[: rng.integers(rank + 1)].tolist()
    probe.check("reduce", x=x, op=pick(rng, ["add", "min", "amax"]), axes=axes, **options)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "body",
    [
        random_reduction,
        random_normalization,
        random_quantization,
        random_statistic,
        random_expression,
    ],
)
def test_any_request_is_within_its_bound(passes, body, seed):
    passes(Case(f"{body.__name__}/{seed}", body), in_sample=seed < 3)


@pytest.mark.parametrize("seed", SEEDS[::3])  # Each compiles several kernels.
def test_any_training_request_is_within_its_bound(passes, seed):
    passes(Case(f"random_training/{seed}", random_training), in_sample=seed == 0)
