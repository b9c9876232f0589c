"""Each element type, through each operation."""

from typing import Any

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_cli.check import data
from kernelserve_cli.check.case import Group
from kernelserve_cli.check.cases.common import SLICINGS
from kernelserve_cli.check.data import BF16, F32, F64, FLOAT8S
from kernelserve_cli.check.probe import Probe
from kernelserve_kernels.reference import Expected
from kernelserve_kernels.reference.estimates import Array, limits

cases = Group("types")

E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ = FLOAT8S


def check_conversion(probe: Probe, x: Array, wanted: Array) -> None:
    """The bits must be the same, but for which NaN it is."""
    # An odd period brings each value to each place in a vector, and leaves a tail.
    order = np.tile(np.arange(len(x) | 1) % len(x), 17)
    dtype = DType.of(wanted.dtype)
    y = probe.run("map", x=x[order], out_dtype=dtype).outputs["y"]
    expected = Expected(dtype, wanted[order].astype(np.float64), signed_zeros=True)
    probe.judge(f"{x.dtype.name} as {dtype}", y, expected)


def with_neighbours(values: Array) -> Array:
    return np.concatenate([values, np.nextafter(values, -np.inf), np.nextafter(values, np.inf)])


def every_value(probe: Probe, dtype: DType) -> None:
    codes = np.arange(256, dtype=np.uint8).view(dtype.numpy)
    values = codes.astype(np.float32)
    check_conversion(probe, codes, values)

    finite, largest = np.unique(values[np.isfinite(values)]), float(limits(dtype).max)
    past = 2 * finite[-1] - finite[-2]
    steps = np.concatenate([[-past], finite, [past]])
    sizes = np.array([0, 1e-40, 1e-20, 1e6, 3e38, np.inf, np.nan], np.float32)
    points = np.concatenate([steps, (steps[:-1] + steps[1:]) / 2, sizes, -sizes])
    # ml_dtypes neither saturates nor rounds a float64 once, so it judges float32's neighbours.
    wanted = np.clip(with_neighbours(points), -largest, largest).astype(dtype.numpy)
    for source in (F32, F64):
        check_conversion(probe, with_neighbours(points.astype(source.numpy)), wanted)


@cases.case
def long_integers_round_once(probe: Probe) -> None:
    """Float64 cannot tell these from a tie."""
    for dtype, unit in [(np.int64, -(2**54)), (np.uint64, 2**55)]:
        away = 1 if unit > 0 else -1
        x = [tie * unit + step for tie in (257, 259) for step in (-away, 0, away)]
        wanted = np.array([256, 256, 258, 258, 260, 260], BF16.numpy) * BF16.numpy.type(float(unit))
        check_conversion(probe, np.array(x, dtype), wanted)


@cases.case
def any_byte_but_zero_is_true(probe: Probe) -> None:
    raw = probe.rng.integers(256, size=(37, 96), dtype=np.uint8) * (
        probe.rng.random((37, 96)) < 0.5
    )
    counts = probe.run("reduce", x=raw.view(np.bool_), op="add", axes=1).outputs["y"]
    probe.same_bits("a count of true bytes", counts, np.count_nonzero(raw, axis=1))
    y = probe.run("map", x=raw.view(np.bool_), out_dtype=F32).outputs["y"]
    probe.same_bits("bytes as float32", y, (raw != 0).astype(np.float32))


@cases.case
def a_residual_is_added_as_a_float(probe: Probe) -> None:
    """In the tensors' own types, these sums would wrap or saturate."""
    for dtype, largest in [(DType.INT16, 30_000), (E4M3, 448)]:
        x = probe.rng.choice([largest, -largest, 1], SLICINGS["rows"].shape).astype(dtype.numpy)
        total = probe.check("layernorm", x=x, residual=x).outputs["sum"]
        probe.same_bits(f"a sum of {dtype}", total, 2 * x.astype(np.float32))


def reduced(probe: Probe, dtype: DType, name: str, **fields: Any) -> None:
    slicing = SLICINGS[name]
    for kind, rows in data.of_type(probe.rng, slicing.rows, dtype):
        probe.check("reduce", kind, x=slicing.arrange(rows, dtype), axes=slicing.axes, **fields)


def normalized(
    probe: Probe,
    dtype: DType,
    name: str,
    operation: str,
    weights: DType | None = None,
    **fields: Any,
) -> None:
    slicing = SLICINGS[name]
    for field in {"layernorm": ("gamma", "beta"), "rmsnorm": ("gamma",)}.get(operation, ()):
        if weights:
            fields[field] = probe.rng.integers(100, size=slicing.slice_shape).astype(weights.numpy)
    for kind, rows in data.of_type(probe.rng, slicing.rows, dtype):
        probe.check(operation, kind, x=slicing.arrange(rows, dtype), axes=slicing.axes, **fields)


for dtype in FLOAT8S:
    cases.add(f"every-{dtype}", every_value, dtype)

REDUCTIONS: list[tuple[DType, str, dict[str, Any]]] = [
    (DType.UINT16, "odd-rows", {"op": "max", "indices": 1}),
    (DType.BOOL, "rows", {"op": "add"}),
    (DType.INT16, "columns", {"op": "amax"}),
    (DType.UINT32, "rows", {"op": "avg"}),
    (DType.UINT64, "columns", {"op": "norm1"}),
    (DType.UINT64, "odd-rows", {"op": "min"}),
    (DType.INT16, "rows", {"op": "max", "pre": ["tanh"]}),
    (DType.INT64, "short-rows", {"op": "add", "pre": ["square"]}),
    (E4M3, "odd-rows", {"op": "add"}),
    (E4M3_FNUZ, "columns", {"op": "amax"}),
    (E5M2, "short-rows", {"op": "max"}),
    (E5M2_FNUZ, "rows", {"op": "norm2"}),
]
for dtype, name, fields in REDUCTIONS:
    cases.add(f"{fields['op']}-{name}-{dtype}", reduced, dtype, name, **fields)

NORMS: list[tuple[DType, str, str, dict[str, Any]]] = [
    (DType.INT16, "odd-rows", "layernorm", {"stats": True}),
    (DType.UINT16, "columns", "rmsnorm", {"weights": DType.BOOL}),
    (DType.BOOL, "rows", "layernorm", {"weights": E5M2}),
    (DType.UINT32, "short-rows", "layernorm", {"weights": DType.INT8}),
    (DType.UINT64, "rows", "rmsnorm", {"stats": True, "acc_dtype": "float32"}),
    (E4M3, "rows", "layernorm", {"weights": E4M3, "out_dtype": E4M3_FNUZ}),
    (E4M3_FNUZ, "odd-rows", "softmax", {"log": True}),
    (E5M2, "columns", "rmsnorm", {"out_dtype": E4M3}),
    (E5M2_FNUZ, "rows", "softmax", {}),
]
for dtype, name, operation, fields in NORMS:
    cases.add(f"{operation}-{name}-{dtype}", normalized, dtype, name, operation, **fields)
