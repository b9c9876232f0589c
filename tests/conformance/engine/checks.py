"""Comparisons, and random views with what NumPy makes of them."""

from math import prod

import numpy as np

from kernelserve_api.requests import OPERATIONS
from kernelserve_kernels.reference import compare, expect

MAX_SIZE = 5000


def assert_same_bits(actual, expected, context=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), context
    assert actual.tobytes() == expected.tobytes(), context


def check(client, operation, sent=None, **fields):
    """Run an operation and hold it to its bounds. `sent` replaces fields in the request alone."""
    result = client.run(OPERATIONS[operation](**fields | (sent or {})))
    expected = expect(operation, **fields)
    assert list(result.outputs) == list(expected)
    for name, wanted in expected.items():
        fault = compare(np.asarray(result.outputs[name]), wanted).fault
        assert fault is None, f"{name} of {operation} by {result.run.instance}: {fault}\n{sent}"
    return result


def random_view(rng, array, length):
    """Transforms as JSON, and the array after them."""
    view = []
    while len(view) < length:
        transform, result = _MAKERS[rng.integers(len(_MAKERS))](rng, array)
        is_fair = result.size > 0 or rng.random() < 0.1  # most slices would soon leave nothing
        if transform and is_fair and result.size <= MAX_SIZE and result.ndim <= 7:
            view.append(transform)
            array = result
    return view, np.array(array, order="C")


def _slice(rng, array):
    selectors, index = [], []
    for length in array.shape[: rng.integers(array.ndim + 1)]:
        if length and rng.random() < 0.15:
            selectors.append(int(rng.integers(-length, length)))
            index.append(selectors[-1])
            continue
        start, stop = (
            None if rng.random() < 0.6 else int(rng.integers(-length - 2, length + 3))
            for _ in range(2)
        )
        step = int(rng.choice([1, 1, -1, 2, -2, 3]))
        selectors.append({"start": start, "stop": stop, "step": step})
        index.append(slice(start, stop, step))
    return {"slice": selectors}, array[(*index, ...)]


def _permute(rng, array):
    order = rng.permutation(array.ndim).tolist()
    return {"permute": order}, array.transpose(order)


def _factors(rng, number):
    factors = []
    for _ in range(rng.integers(3)):
        factors.append(int(rng.choice([d for d in range(1, 13) if number % d == 0])))
        number //= factors[-1]
    return rng.permutation([*factors, number]).tolist()


def _merge(rng, array):
    if array.ndim < 2:
        return None, array
    first, last = sorted(rng.choice(array.ndim, 2, replace=False).tolist())
    shape = (*array.shape[:first], prod(array.shape[first : last + 1]), *array.shape[last + 1 :])
    return {"merge": list(range(first, last + 1))}, array.reshape(shape)


def _unmerge(rng, array):
    if array.ndim == 0:
        return None, array
    axis = int(rng.integers(array.ndim))
    parts = _factors(rng, array.shape[axis])
    shape = (*array.shape[:axis], *parts, *array.shape[axis + 1 :])
    return {"unmerge": {"axis": axis, "shape": parts}}, array.reshape(shape)


def _reshape(rng, array):
    shape = _factors(rng, array.size)
    return {"reshape": shape}, array.reshape(shape)


def _pad(rng, array):
    if array.ndim == 0:
        return None, array
    widths = rng.choice([0, 0, 0, 1, 2, 5], (array.ndim, 2)).tolist()
    value = int(rng.integers(-2, 1))
    padded = np.pad(array, widths, constant_values=value)
    return {"pad": {"widths": widths, "value": value}}, padded


def _broadcast(rng, array):
    lengths = (1,) * rng.integers(2) + array.shape
    shape = [int(rng.integers(1, 4)) if length == 1 else length for length in lengths]
    return {"broadcast": shape}, np.broadcast_to(array, shape)


_MAKERS = (_slice, _slice, _permute, _merge, _unmerge, _reshape, _pad, _broadcast)
