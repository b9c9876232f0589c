"""How a reduction is spelled in `common/`: in reducers.h, statistics.h and reduce_output.h."""

from typing import NamedTuple

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorOp as Op
from kernelserve_kernels.ir.descriptor import ceil_div, cpp_type
from kernelserve_kernels.ir.facts import Family
from kernelserve_kernels.ir.plan import Fields, Parameter
from kernelserve_kernels.ir.problems import Reduction, Statistic

_ARITHMETIC = {
    Op.ADD: "Add",
    Op.AVG: "Average",
    Op.NORM1: "Norm1",
    Op.NORM2: "Norm2",
    Op.MUL: "Multiply",
    Op.MUL_NO_ZEROS: "MultiplyNonZeros",
}
_EXTREMES = {Op.MIN: "Min", Op.MAX: "Max", Op.AMAX: "AbsMax"}


class Reducer(NamedTuple):
    """C++ types: `acc` takes a run of up to 128 terms, and `total` takes the runs' results."""

    op: str
    acc: str
    total: str
    fields: int = 1
    """How many a `Partial` has of its own type, which is `acc` or `total`."""
    doubles: int = 0
    """How many more it has of f64."""
    takes_long_runs: bool = False
    """Whether `acc` stays accurate over thousands of terms."""

    def state_bytes(self, held: str, index_bytes: int) -> int:
        """The size of a `Partial` of the type `held`."""
        size = int(held[1:]) // 8
        alignment = max(size, index_bytes, 8 if self.doubles else 0)
        used = self.fields * size + self.doubles * 8 + index_bytes
        return ceil_div(used, alignment) * alignment


def reducer(problem: Reduction, family: Family) -> Reducer:
    op, dtype, acc = problem.op, problem.dtype, cpp_type(problem.acc)
    if isinstance(op, Statistic):
        return _statistic(problem, family)
    if not dtype.is_signed:
        op = {Op.AMAX: Op.MAX, Op.NORM1: Op.ADD}.get(op, op)
    if op in _EXTREMES:
        if not dtype.is_float:
            acc = "i32" if dtype.itemsize < 4 else "u64" if op is Op.AMAX else cpp_type(dtype)
        return Reducer(f"{_EXTREMES[op]}<{str(problem.propagate_nan).lower()}>", acc, acc)
    name = _ARITHMETIC[op]
    if not dtype.is_float:
        if op in (Op.AVG, Op.NORM2):
            return Reducer(name, "f64", "f64")
        is_small_sum = op in (Op.ADD, Op.NORM1) and dtype.itemsize == 1
        return Reducer(name, "i32" if is_small_sum else "u64", "u64")
    if op is Op.NORM2 and dtype is not DType.FLOAT16 and dtype.itemsize > 1:
        # The squares need twice the exponent range of the values.
        is_ranged = dtype is DType.FLOAT64
        return Reducer("RangedNorm2", "f64", "f64", 3) if is_ranged else Reducer(name, "f64", "f64")
    if op is Op.AVG and problem.acc is (DType.FLOAT32 if dtype is DType.BFLOAT16 else dtype):
        return Reducer(f"RangedAverage<{acc}>", acc, "f64", 2)
    return Reducer(name, acc, acc if op in (Op.MUL, Op.MUL_NO_ZEROS) else "f64")


def _statistic(problem: Reduction, family: Family) -> Reducer:
    if problem.op is Statistic.LOGSUMEXP:
        return Reducer("LogSumExp", cpp_type(problem.acc), "f64", 2)
    is_ranged = problem.dtype is DType.FLOAT64
    ranged = str(is_ranged).lower()
    # A CPU's vectors have as many lanes in every field.
    acc = "f64" if family == "cpu" or problem.dtype.as_float is DType.FLOAT64 else "f32"
    if problem.op is Statistic.DESCRIBE:
        return Reducer(f"Describe<{ranged}>", acc, "f64", 4, 3, not is_ranged)
    return Reducer(f"Compare<{ranged}>", acc, "f64", 2, 10 if is_ranged else 5, True)


def output_parameters(problem: Reduction) -> dict[str, Parameter]:
    return {
        "Y": problem.y.dtype,
        "Prior": (problem.prior or problem.y).dtype,
        "Index": problem.indices.dtype if problem.indices else DType.INT32,
        "Post": problem.post.cpp_type,
        "PostValue": problem.acc,
        "SCALED": problem.alpha != 1,
        "HAS_PRIOR": problem.prior is not None,
    }


def output_fields(problem: Reduction) -> Fields:
    if problem.outputs:
        return {**dict(problem.outputs), "count": problem.length}
    tensors: Fields = {"y": problem.y, "indices": problem.indices, "prior": problem.prior}
    scales: Fields = {"alpha": float(problem.alpha), "beta": float(problem.beta)}
    return {**tensors, "count": problem.length, **scales, "post": problem.post.fields}
