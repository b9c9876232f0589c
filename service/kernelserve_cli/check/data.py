"""Inputs that are hard to get right. Each is made as a matrix, with a row for each slice."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.random import Generator

from kernelserve_api.dtypes import DType
from kernelserve_kernels.reference.estimates import Array, limits
from kernelserve_kernels.reference.normalizations import Groups

Kinds: TypeAlias = Iterator[tuple[str, Array]]

FLOATS = F32, F16, BF16, F64 = DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.FLOAT64
INTEGERS = (DType.INT8, DType.UINT8, DType.INT32, DType.INT64)
FLOAT8S = tuple(dtype for dtype in DType if dtype.is_float and dtype.itemsize == 1)


class Slicing(NamedTuple):
    """How an operation cuts a tensor into slices: its shape, and the reduced axes in order."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)

    @property
    def kept_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.kept)

    @property
    def slice_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def rows(self) -> tuple[int, int]:
        return prod(self.kept_shape), prod(self.slice_shape)

    @classmethod
    def of_groups(cls, shape: tuple[int, ...], groups: int, channel_axis: int) -> "Slicing":
        """Its shape has the channel axis split in two."""
        split = Groups.of(shape, groups, channel_axis)
        return cls(split.shape, split.axes)

    def arrange(self, rows: Array, dtype: DType) -> Array:
        """The tensor whose slices are these rows."""
        tensor = rows.astype(dtype.numpy).reshape(self.kept_shape + self.slice_shape)
        return tensor.transpose(np.argsort(self.kept + self.axes)).copy()


def normal(rng: Generator, shape: tuple[int, ...], dtype: DType = DType.FLOAT32) -> Array:
    return np.asarray(rng.standard_normal(shape)).astype(dtype.numpy)


def planted(rng: Generator, rows: Array, *values: float) -> Array:
    """A copy with each value placed in every second row. The other rows show if a value leaks."""
    rows = rows.copy()
    for value in values:
        rows[::2][np.arange(len(rows[::2])), _positions(rng, *rows[::2].shape)] = value
    return rows


def _positions(rng: Generator, count: int, length: int) -> Array:
    """Random places in rows, but often the first or the last, where tails go wrong."""
    anywhere = rng.integers(length, size=count)
    return np.choose(rng.integers(4, size=count), [0, length - 1, anywhere, anywhere])


def _with_column(rows: Array, column: int, value: float) -> Array:
    rows = rows.copy()
    rows[:, column] = value
    return rows


def for_norms(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    """Finite rows that defeat the usual ways to compute a variance."""
    info, noise = limits(dtype), rng.standard_normal(shape)
    largest, eps = float(info.max), float(info.eps)
    yield "normal", noise
    yield "large mean", noise + 0.1 / eps
    yield "spread of one ulp", 2.0**15 * (1 + eps * rng.integers(2, size=shape))
    yield "constant", np.full(shape, 1234.567)
    yield "outlier first", _with_column(noise, 0, 1e4)
    yield "outlier last", _with_column(noise, -1, -1e4)
    yield "squares overflow", noise * 4 * largest**0.5
    yield "huge", rng.uniform(-1, 1, shape) * largest
    yield "huge mean", rng.uniform(0.99, 1, shape) * largest
    yield "huge in some rows", planted(rng, noise, largest, -largest)
    yield "tiny", noise * float(info.smallest_normal)


def for_norms_without_epsilon(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    """Rows whose variance is too small for their type, with no epsilon to hide that."""
    info, noise = limits(dtype), rng.standard_normal(shape)
    smallest = float(info.smallest_normal)
    yield "squares are subnormal", noise * smallest**0.5 / 1024
    yield "squares underflow", noise * smallest * 16
    yield "subnormal", rng.integers(-100, 100, shape) * float(info.smallest_subnormal)
    yield "tiny in some rows", noise * np.where(np.arange(shape[0]) % 2, 1, smallest)[:, None]


def non_finite(rng: Generator, rows: Array) -> Kinds:
    yield "NaN in some rows", planted(rng, rows, np.nan, np.nan)
    yield "infinity in some rows", planted(rng, rows, np.inf)
    yield "both infinities in some rows", planted(rng, rows, np.inf, -np.inf)


def for_softmax(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    noise = rng.standard_normal(shape)
    yield "normal", noise
    yield "wide", noise * 20
    yield "large", noise + 1e4
    yield "very negative", noise - 1e4
    yield "huge", rng.uniform(-0.5, 0.5, shape) * float(limits(dtype).max)
    yield "rising", noise + np.linspace(-60, 60, shape[1])
    confident = planted(rng, np.zeros(shape), 1) * rng.uniform(10, 70, (shape[0], 1))
    yield "confident in some rows", noise + confident
    yield "tied in some rows", planted(rng, noise, 30, 30)
    yield "half masked", _with_column(np.where(rng.random(shape) < 0.5, -np.inf, noise), 0, 1)
    yield "all but the last masked", _with_column(np.full(shape, -np.inf), -1, -3)
    yield "some rows all masked", np.where(np.arange(shape[0])[:, None] % 2, noise, -np.inf)
    yield "NaN in some rows", planted(rng, noise, np.nan)


def for_gradients(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    """Values of dy. The sum of their magnitudes fits the accumulator."""
    info, noise = limits(dtype), rng.standard_normal(shape)
    room = float(limits(F64 if dtype is F64 else F32).max) / noise.size
    yield "huge", noise * (min(float(info.max), room) / 64)
    yield "tiny", noise * float(info.smallest_normal)
    yield "large mean", noise + 0.1 / float(info.eps)
    yield "one element", planted(rng, np.zeros(shape), 3)
    yield "NaN in some rows", planted(rng, noise, np.nan)


def for_sums(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    info, noise = limits(dtype), rng.standard_normal(shape)
    yield "normal", noise
    # A long sum's error bound could hide a lost element, so here one element is the whole sum.
    yield "one element", planted(rng, np.zeros(shape), 3)
    yield "last element", _with_column(np.zeros(shape), -1, -5)
    yield "equal terms, whose errors add up", np.full(shape, 0.1)
    yield "small terms after a large one", _with_column(np.full(shape, 0.4), 0, 1 / float(info.eps))
    yield "huge", rng.uniform(-1, 1, shape) * (float(info.max) / shape[1])
    yield "subnormal", rng.integers(100, size=shape) * float(info.smallest_subnormal)
    yield from non_finite(rng, noise)


def for_means(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    largest = float(limits(dtype).max)
    yield from for_sums(rng, shape, dtype)
    yield "the sum overflows", rng.choice([0, -largest], shape)
    yield "the sum overflows both ways", rng.uniform(-1, 1, shape) * largest
    yield "the sum overflows in some rows", planted(rng, np.ones(shape), *[largest / 1.5] * 3)
    yield "huge and infinite", planted(rng, np.full(shape, largest / 2), -np.inf)


def for_norm2(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    info, noise = limits(dtype), rng.uniform(-1, 1, shape)
    yield from for_sums(rng, shape, dtype)
    yield "squares overflow", noise * (float(info.max) / shape[1] ** 0.5)
    yield "squares underflow", noise * float(info.smallest_normal) * 16
    yield "every scale", noise * 2.0 ** rng.integers(info.minexp, info.maxexp - 12, (shape[0], 1))


def for_products(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    signs = rng.choice([-1.0, 1.0], shape)
    near_one = signs * np.exp(rng.standard_normal(shape) / shape[1] ** 0.5)
    yield "near one", near_one
    yield "signs", planted(rng, signs, 3, 0.5)
    yield "zeros", planted(rng, near_one, 0.0, -0.0)
    yield "all zeros", np.zeros(shape)
    yield from non_finite(rng, near_one)


def for_extremes(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    info, noise = limits(dtype), rng.standard_normal(shape)
    yield "normal", noise
    yield "all negative", -1 - np.abs(noise)
    yield "all positive", 1 + np.abs(noise)
    yield "many ties", rng.integers(-5, 6, shape)
    yield "distant ties", planted(rng, noise, 9, 9, -9, -9)
    yield "best last", _with_column(noise, -1, 9) * rng.choice([-1, 1], (shape[0], 1))
    yield "signed zeros", rng.choice([-0.0, 0.0], shape)
    yield "subnormal", rng.integers(-100, 100, shape) * float(info.smallest_subnormal)
    yield "limits", planted(rng, noise, float(info.max), -float(info.max))
    yield from non_finite(rng, noise)
    for value in (-np.inf, np.inf, np.nan):
        yield f"all {value}", np.full(shape, value)
    for value in (-np.inf, np.inf):
        yield f"NaN, then {value}", _with_column(np.full(shape, value), 0, np.nan)
    yield "a number among NaN", planted(rng, np.full(shape, np.nan), -2)


def of_integers(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    info = np.iinfo(dtype.numpy)
    anything = rng.integers(info.min, info.max, shape, dtype.numpy, endpoint=True)
    yield "small", rng.integers(max(info.min, -5), 5, shape)
    yield "whole range", anything
    yield "odd, so that products never reach zero", anything | 1
    yield "limits", planted(rng, anything, info.min, info.max)
    yield "all smallest", np.full(shape, info.min)
    yield "all largest", np.full(shape, info.max)
    yield "closer than floats can tell", info.max - rng.integers(3, size=shape, dtype=dtype.numpy)


def of_type(rng: Generator, shape: tuple[int, int], dtype: DType) -> Kinds:
    """Rows that span an integer type, bool or an 8-bit float."""
    if dtype is DType.BOOL:
        for share in (0, 0.01, 0.5, 1):
            yield f"{share:.0%} true", rng.random(shape) < share
    elif dtype.is_float:
        anything = rng.integers(256, size=shape, dtype=np.uint8).view(dtype.numpy).astype(float)
        yield "normal", rng.standard_normal(shape)
        yield "any code", anything
        yield "any finite code", np.where(np.isfinite(anything), anything, 0)
    else:
        yield from of_integers(rng, shape, dtype)
