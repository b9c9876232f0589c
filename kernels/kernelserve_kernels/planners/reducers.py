"""How a reduction is spelled in `common/reducers.h` and `common/reduce_output.h`."""

from typing import NamedTuple

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorOp as Op
from kernelserve_kernels.ir.descriptor import cpp_type
from kernelserve_kernels.ir.plan import Fields, Parameter
from kernelserve_kernels.ir.problems import Reduction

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

    @property
    def value_bytes(self) -> int:
        """The size of a `Partial` of `acc`, without its index."""
        return int(self.acc[1:]) // 8 * (3 if self.op == "RangedNorm2" else 1)


def reducer(problem: Reduction) -> Reducer:
    op, dtype, acc = problem.op, problem.dtype, cpp_type(problem.acc)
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
        return Reducer("RangedNorm2" if dtype is DType.FLOAT64 else name, "f64", "f64")
    return Reducer(name, acc, acc if op in (Op.MUL, Op.MUL_NO_ZEROS) else "f64")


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
    tensors: Fields = {"y": problem.y, "indices": problem.indices, "prior": problem.prior}
    scales: Fields = {"alpha": float(problem.alpha), "beta": float(problem.beta)}
    return {**tensors, "count": problem.length, **scales, "post": problem.post.fields}
