"""Random inputs, drawn on the device. The hard kinds are those that a careful kernel gets right."""

import math
from enum import StrEnum
from hashlib import blake2b
from itertools import count

from kernelserve_api.dtypes import DType
from kernelserve_api.requests.program_parts import Random
from kernelserve_kernels.engine.routines import Routine
from kernelserve_kernels.ir.arithmetic import Arithmetic
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.formulas import Expression, Noise
from kernelserve_kernels.ir.plan import Plan
from kernelserve_kernels.ir.problems import Map
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.planners.registry import solve
from kernelserve_kernels.reference.estimates import limits

BUFFER = "drawn"

_EXTREME = 2.0**40  # Sums of its squares still fit float32.
_OUTLIER = 1e4
_FEW_ROWS = 16


class Stress(StrEnum):
    LARGE_MEAN = "a large mean"
    LARGE_NEGATIVE_MEAN = "a large negative mean"
    OUTLIERS = "outliers"
    CONSTANT_ROWS = "constant rows"
    HUGE = "huge values"
    TINY = "tiny values"


def _sum_epsilon(dtype: DType) -> float:
    return 2.0**-52 if dtype is DType.FLOAT64 else 2.0**-23


def _large_mean(dtype: DType) -> float:
    """Its square drowns a variance of 1, but the type can still show that spread."""
    return min(2 * _sum_epsilon(dtype) ** -0.5, 0.1 / float(limits(dtype).eps))


def added_rtol(random: Random, stress: Stress | None) -> float:
    """What rounding a plain sum along a row costs a right kernel, where the mean is large."""
    if stress not in (Stress.LARGE_MEAN, Stress.LARGE_NEGATIVE_MEAN) or not random.dtype.is_float:
        return 0
    ulps = min(max(32, math.prod(random.shape[-1:]) // 64), 320)
    return ulps * _large_mean(random.dtype) * _sum_epsilon(random.dtype)


def drawing(facts: Facts, random: Random, stream: str, stress: Stress | None) -> Routine:
    """Its buffer `BUFFER` gets the values. They depend on `stream`, and not on the device."""
    plan, dtype, streams = Plan(facts), random.dtype, count()
    is_wide = dtype is DType.FLOAT64 or not dtype.is_float
    f = Arithmetic(DType.FLOAT64 if is_wide else DType.FLOAT32)

    def noise() -> Noise:
        seed = blake2b(f"{stream} {next(streams)}".encode(), digest_size=8).digest()
        return Noise(int.from_bytes(seed), 0, 1)

    if random.random == "normal":  # by Box and Muller's transform
        radius = f("sqrt", f("mul", f("log1p", f("neg", noise())), -2.0))
        x = f("mul", radius, f("cos", f("mul", noise(), math.tau)))
    else:
        low, high = random.bounds
        share = f("add", noise(), f("mul", noise(), 2.0**-24)) if is_wide else noise()
        x = f("add", f("mul", share, high - low), low)
    if not dtype.is_float:
        x = f.cast(f("round" if random.random == "normal" else "floor", x), dtype)
    tensor = Descriptor.contiguous(BUFFER, dtype, random.shape or (1,))
    plan.buffers[BUFFER] = tensor.nbytes
    if tensor.size:
        solve(plan, Map(_stressed(plan, f, x, noise(), tensor, stress) if stress else x, tensor))
    return Routine(plan)


def _stressed(
    plan: Plan, f: Arithmetic, x: Expression, noise: Noise, tensor: Descriptor, stress: Stress
) -> Expression:
    info, (*rows, length) = limits(tensor.dtype), tensor.shape
    largest = float(info.max) / 16
    match stress:
        case Stress.LARGE_MEAN:
            return f("add", x, _large_mean(tensor.dtype))
        case Stress.LARGE_NEGATIVE_MEAN:
            return f("sub", x, _large_mean(tensor.dtype))
        case Stress.OUTLIERS:  # about one in a row, and several in all
            is_outlier = f("lt", noise, max(1 / length, min(8 / tensor.size, 0.5)))
            return f("where", is_outlier, f("mul", x, min(_OUTLIER, largest)), x)
        case Stress.CONSTANT_ROWS:  # of 0, 1 or 2, whose sums are exact
            column = plan.allocate("rows", DType.FLOAT32, (*rows, 1))
            solve(plan, Map(noise._replace(high=3 if column.size < _FEW_ROWS else 6), column))
            level = f("floor", View.of(column).broadcast(tensor.shape))
            return f("where", f("lt", level, 3), level, x)
        case Stress.HUGE:
            return f("mul", x, min(_EXTREME, largest))
        case Stress.TINY:
            return f("mul", x, max(1 / _EXTREME, 16 * float(info.smallest_normal)))
