"""The nine reductions."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import IndicesType, NanPropagation, ReduceTensorIndices
from kernelserve_api.enums import ReduceTensorOp as Op
from kernelserve_kernels.reference.estimates import (
    Array,
    Axes,
    Estimate,
    Expected,
    affine,
    ascending,
    limits,
    widen,
)
from kernelserve_kernels.reference.expressions import Tensor, Value, evaluate, held, with_steps
from kernelserve_kernels.reference.functions import Step, chain
from kernelserve_kernels.reference.registry import reference

SUM_BOUND = {DType.FLOAT32: 1e-5, DType.FLOAT64: 1e-12}
"""The error allowed in a sum, as a share of the same sum of the magnitudes."""

_EXTREMES = (Op.MIN, Op.MAX, Op.AMAX)
_INDEX_TYPES = {
    IndicesType.INDICES_8BIT: DType.INT8,
    IndicesType.INDICES_16BIT: DType.INT16,
    IndicesType.INDICES_32BIT: DType.INT32,
    IndicesType.INDICES_64BIT: DType.INT64,
}


@reference
def reduce(
    x: Tensor,
    op: Any,
    axes: Axes | None = None,
    keepdims: bool = False,
    nan_propagation: Any = NanPropagation.PROPAGATE_NAN,
    indices: Any = ReduceTensorIndices.NO_INDICES,
    indices_type: Any = IndicesType.INDICES_32BIT,
    alpha: float = 1.0,
    beta: float = 0.0,
    prior: Array | None = None,
    pre: Sequence[Step] = (),
    post: Sequence[Step] = (),
    fast: bool = False,
    out_dtype: str | None = None,
    acc_dtype: str | None = None,
) -> dict[str, Expected]:
    op, given = Op(op), evaluate(x, DType(acc_dtype or DType.FLOAT32), fast)
    x, is_float = given.array, given.dtype.is_float or bool(pre)
    dtype = given.dtype.as_float if is_float else DType.FLOAT64
    acc = held(dtype, DType(acc_dtype or DType.FLOAT32))
    reduced = ascending(range(x.ndim) if axes is None else axes, x.ndim)
    shape = reduced_shape(x, reduced, keepdims)
    indexed = ReduceTensorIndices(indices) is ReduceTensorIndices.FLATTENED_INDICES
    rows, rivals = as_rows(x, reduced), None

    if not is_float and op not in (Op.AVG, Op.NORM2):
        values, where = _of_integers(rows, op)
        y = Expected(DType.of(values.dtype), values.reshape(shape))
    else:
        errors = given.tolerance
        errors = errors if isinstance(errors, float) else as_rows(errors, reduced)
        terms = with_steps(Value(given.dtype, rows, errors), pre, fast, acc)
        if op in _EXTREMES:
            propagate = NanPropagation(nan_propagation) is NanPropagation.PROPAGATE_NAN
            result, where, rivals = _extreme(terms, op, propagate)
        else:
            result = _arithmetic(terms, op, acc)
        tolerance = 0.0 if result.is_exact else np.reshape(result.tolerance, shape)
        result = chain(Estimate(result.value.reshape(shape), tolerance), post, fast, acc)
        if beta != 0 and prior is not None:
            result = affine(result, alpha, beta * widen(prior, acc).reshape(shape), acc)
        elif alpha != 1:
            result = affine(result, alpha, 0.0, acc)
        y = result.stored(DType(out_dtype or dtype), acc)
        # -0 ties with +0, so a zero's sign is settled only for a magnitude or a named element.
        y = replace(y, signed_zeros=result.is_exact and (indexed or op is Op.AMAX))

    if not indexed:
        return {"y": y}
    index_type = _INDEX_TYPES[IndicesType(indices_type)]
    return {"y": y, "indices": Expected(index_type, where.reshape(shape), rivals=rivals)}


def reduced_shape(x: Array, reduced: tuple[int, ...], keepdims: bool) -> list[int]:
    shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    return [size for axis, size in enumerate(shape) if keepdims or axis not in reduced]


def as_rows(x: Array, reduced: tuple[int, ...]) -> Array:
    """One row for each slice, in the order that indices count."""
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    count, length = (prod(x.shape[axis] for axis in axes) for axes in (kept, reduced))
    return x.transpose(*kept, *reduced).reshape(count, length)


def _first_best(keys: Array, op: Op) -> Array:
    """NumPy's search gives the first NaN, or else the first of the best."""
    if keys.size == 0:
        return np.zeros(len(keys), np.int64)
    return np.asarray(keys.argmin(1) if op is Op.MIN else keys.argmax(1))


def _pick(rows: Array, where: Array) -> Array:
    return np.asarray(rows[np.arange(len(rows)), where])


def _of_integers(rows: Array, op: Op) -> tuple[Array, Array]:
    if op in (Op.MIN, Op.MAX):
        where = _first_best(rows, op)
        return _pick(rows, where), where
    terms = rows.astype(np.uint64 if rows.dtype == np.uint64 else np.int64)
    if op in (Op.AMAX, Op.NORM1):
        terms = np.abs(terms)
    if op is Op.AMAX:
        where = _first_best(terms.view(np.uint64), op)  # the magnitude of -2**63 has wrapped
        return _pick(terms, where), where
    if op is Op.MUL_NO_ZEROS:
        terms[terms == 0] = 1
    return terms.sum(1) if op in (Op.ADD, Op.NORM1) else terms.prod(1), np.empty(0)


def _extreme(terms: Estimate, op: Op, propagate_nan: bool) -> tuple[Estimate, Array, Array | None]:
    """The best value, its index, and the other elements that an inexact `pre` may let win."""
    keys = np.abs(terms.value) if op is Op.AMAX else terms.value
    if propagate_nan or keys.size == 0:
        where = _first_best(keys, op)
    else:
        # Not `fmax`, which forgets the best so far when it meets a signalling NaN.
        worst, best_of = (np.inf, np.min) if op is Op.MIN else (-np.inf, np.max)
        best = best_of(np.where(np.isnan(keys), worst, keys), axis=1, keepdims=True)
        where = (keys == best).argmax(1)
    if terms.is_exact:
        return Estimate(_pick(keys, where)), where, None
    # Any element may win whose error could carry it past the best one.
    value = _pick(keys, where)
    gaps = np.abs(keys - value[:, None])
    tolerance = np.fmax.reduce(terms.tolerance - gaps, axis=1, initial=0)
    rivals = (gaps > 0) & (gaps <= terms.tolerance + tolerance[:, None])
    return Estimate(value, tolerance), where, rivals


def _arithmetic(terms: Estimate, op: Op, acc: DType) -> Estimate:
    x, length = terms.value, terms.value.shape[1]
    if op in (Op.MUL, Op.MUL_NO_ZEROS):
        factors = np.where(x == 0, 1, x) if op is Op.MUL_NO_ZEROS else x
        value = factors.prod(1)
        inherited = 0 if terms.is_exact else np.nansum(terms.tolerance / np.abs(factors), axis=1)
        return Estimate(value, np.abs(value) * (length * float(limits(acc).eps) + inherited))

    def total(values: Array) -> Array:
        if op is Op.NORM2:
            return np.asarray(np.sqrt(np.square(values).sum(1)))
        return np.asarray(values.sum(1) / (length if op is Op.AVG else 1))

    magnitudes = total(np.abs(x))
    inherited = 0 if terms.is_exact else total(np.asarray(terms.tolerance))
    value = total(x) if op in (Op.ADD, Op.AVG) else magnitudes
    return Estimate(value, SUM_BOUND[acc] * magnitudes + inherited)
