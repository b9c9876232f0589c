"""What a run has left in its arena, checked on the device by built-in operations."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import IndicesType, ReduceTensorIndices, ReduceTensorOp
from kernelserve_api.operands import Operand
from kernelserve_api.replies import Problem
from kernelserve_api.requests import BatchRequest, BatchStep, OperationRequest
from kernelserve_api.requests.operations import ReduceRequest
from kernelserve_api.requests.statistics import CompareRequest, DescribeRequest
from kernelserve_api.views import Broadcast, Range, Slice
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.engine.run import DeviceTensor
from kernelserve_kernels.judge.arena import Arena, Guard
from kernelserve_kernels.profiler.bench import Bench, Steps
from kernelserve_kernels.reference.estimates import limits

Mask: TypeAlias = dict[str, Any]
"""An expression that is true at each bad element."""

_RTOLS = {DType.FLOAT32: 1e-4, DType.FLOAT64: 1e-10}


class Finding(NamedTuple):
    problem: Problem
    message: str


class Target(NamedTuple):
    """What an output should be."""

    values: DeviceTensor
    rtol: float
    atol: float


class Errors(NamedTuple):
    mismatches: int
    max_abs_error: float
    bias: float
    outward_bias: float
    """Of the magnitudes. The errors of truncation cancel where values have both signs."""


def default_rtol(dtype: DType) -> float:
    if not dtype.is_float:
        return 0.0
    return _RTOLS.get(dtype) or 2 * float(limits(dtype).eps)


def default_atol(dtype: DType, rtol: float, rms: float) -> float:
    """Rounding to a subnormal is no error. Few digits, so that trials share their plans."""
    least = float(limits(dtype).smallest_subnormal) if dtype.is_float else 0.0
    return max(float(f"{min(rtol * rms, 1e308):.3g}"), least if rtol else 0.0)


def _fn(name: str, *arguments: object, **fields: object) -> dict[str, Any]:
    return {"fn": name, "args": arguments, **fields}


def _bits(tensor: DeviceTensor) -> Operand:
    return DeviceTensor(
        tensor.memory, DType(f"uint{8 * tensor.dtype.itemsize}"), tensor.shape
    ).operand()


def _differs(tensor: DeviceTensor, other: DeviceTensor) -> Mask:
    """In any bit."""
    return _fn("ne", _bits(tensor), _bits(other))


def _is_breached(arena: Arena, guard: Guard, poison: int, size: int) -> Mask:
    """For each word of `size` bytes, or for each byte if the guard starts between words."""
    size = 1 if guard.start % size else size
    words = DeviceTensor(arena.memory, DType(f"uint{8 * size}"), (arena.memory.nbytes // size,))
    band = Slice(slice=[Range(start=guard.start // size, stop=guard.stop // size)])
    return _fn("ne", words.operand((band,)), int.from_bytes([poison] * size))


def _is_poison(tensor: DeviceTensor, poison: int) -> Mask:
    return _fn("eq", _bits(tensor), int.from_bytes([poison] * tensor.dtype.itemsize))


def _wanted(y: DeviceTensor, target: Target) -> Mask | Operand:
    """What is too large for the output's type is right as an infinity."""
    exact = target.values.operand((Broadcast(broadcast=y.shape),))
    if not (y.dtype.is_float and 1 < y.dtype.itemsize < target.values.dtype.itemsize):
        return exact
    rounded = _fn("cast", exact, dtype=y.dtype)
    return _fn("where", _fn("isinf", rounded), rounded, exact)


def _magnitude(x: Mask | Operand) -> Mask:
    return _fn("abs", _fn("cast", x, dtype=DType.FLOAT64))


def _is_mismatch(y: DeviceTensor, target: Target) -> Mask:
    """As `compare` has it."""
    got, wanted = y.operand(), _wanted(y, target)
    a, b = (_fn("cast", side, dtype=DType.FLOAT64) for side in (got, wanted))
    allowed = _fn("add", _fn("mul", _fn("abs", b), target.rtol), target.atol)
    is_near = _fn("and", _fn("le", _fn("abs", _fn("sub", a, b)), allowed), _fn("isfinite", b))
    is_same = _fn("or", _fn("eq", got, wanted), _fn("and", _fn("isnan", a), _fn("isnan", b)))
    is_exact = not (target.rtol or target.atol)  # float64 cannot tell large integers apart
    return _fn("not", is_same if is_exact else _fn("or", is_near, is_same))


def _place(name: str, index: int, shape: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, np.unravel_index(index, shape))) if shape else 0}]"


class Checker:
    """A right run costs one batch. Only a wrong one is searched for its first bad element."""

    def __init__(self, engine: Engine, bench: Bench) -> None:
        self._engine, self._bench = engine, bench

    def rms(self, tensor: DeviceTensor) -> Steps[float]:
        """Of the finite elements."""
        (found,) = yield from self._run(DescribeRequest(x=tensor.operand()))
        return math.hypot(found["mean"], found["std"]) if found["finite_count"] else 0.0

    def audit(
        self,
        arena: Arena,
        inputs: Mapping[str, DeviceTensor],
        targets: Mapping[str, Target],
        poison: int,
    ) -> Steps[tuple[dict[str, Errors], list[Finding]]]:
        """The outputs' errors, and what the run has done to inputs and guards."""
        tensors = arena.tensors
        comparisons = []
        for name, target in targets.items():
            y, wanted = tensors[name].operand(), _wanted(tensors[name], target)
            comparisons += [
                CompareRequest(x=y, expected=wanted, rtol=target.rtol, atol=target.atol),
                CompareRequest(x=_magnitude(y), expected=_magnitude(wanted)),
            ]
        changes = {name: _differs(tensors[name], x) for name, x in inputs.items()}
        breaches = (_is_breached(arena, guard, poison, 4) for guard in arena.guards)
        masks = map(self._counting, (*changes.values(), *breaches))
        results = iter((yield from self._run(*comparisons, *masks)))

        errors = {}
        for name, target in targets.items():
            signed, unsigned = next(results), next(results)
            count, largest = signed["mismatches"], signed["max_abs_error"]
            if count and largest <= target.atol:  # so the wrong ones are not finite
                largest = math.inf
            errors[name] = Errors(count, largest, signed["bias"], unsigned["bias"])
        findings = []
        for (name, mask), found in zip(changes.items(), results, strict=False):
            if found["y"]:
                place = _place(name, (yield from self._first(mask)), inputs[name].shape)
                findings.append(Finding("input_modified", f"{place} was changed, and is an input"))
        for guard, found in zip(arena.guards, results, strict=False):
            if found["y"]:
                first = yield from self._first(_is_breached(arena, guard, poison, 1))
                name, index = arena.nearest(guard.start + first)
                count = math.prod(tensors[name].shape)
                message = f"element {index} of {name} was written, and {name} has {count}"
                findings.append(Finding("out_of_bounds", message))
        return errors, findings

    def copy(self, tensor: DeviceTensor) -> Steps[DeviceTensor]:
        run = self._engine.prepare_copies({"x": tensor.operand()}, ["x"])
        return (yield from self._bench.finish(run)).kept["x"]

    def diagnose(
        self, name: str, target: Target, y: DeviceTensor, runs: Mapping[int, DeviceTensor]
    ) -> Steps[list[Finding]]:
        """Why `y` is wrong. `runs` has it after a run under each poison, unless it is filled."""
        findings, wrong, size = [], _is_mismatch(y, target), math.prod(y.shape)
        if runs:
            unwritten = _fn("and", *(_is_poison(each, poison) for poison, each in runs.items()))
            wrong = _fn("and", wrong, _fn("not", unwritten))
            if found := (yield from self._locate(unwritten)):
                count, index = found
                message = f"{_place(name, index, y.shape)} was never written ({count} of {size})"
                findings.append(Finding("unwritten", message))
        if found := (yield from self._locate(wrong)):
            count, index = found
            got, wanted = yield from self._elements(index, y.shape, y, target.values)
            message = (
                f"{_place(name, index, y.shape)} is {got}, and should be {wanted} "
                f"({count} of {size} are beyond rtol {target.rtol:.3g}, atol {target.atol:.3g})"
            )
            if runs and (yield from self._locate(_fn("and", wrong, _differs(*runs.values())))):
                message += f"; it depends on what {name} held before, or varies: is a fill missing?"
            findings.append(Finding("mismatch", message))
        return findings

    def _counting(self, mask: Mask) -> ReduceRequest:
        return ReduceRequest(x=mask, op=ReduceTensorOp.ADD)

    def _locate(self, mask: Mask) -> Steps[tuple[int, int] | None]:
        """How many elements are marked, and the first of them."""
        (found,) = yield from self._run(self._counting(mask))
        return (found["y"], (yield from self._first(mask))) if found["y"] else None

    def _first(self, mask: Mask) -> Steps[int]:
        indices = {
            "indices": ReduceTensorIndices.FLATTENED_INDICES,
            "indices_type": IndicesType.INDICES_64BIT,
        }
        (found,) = yield from self._run(ReduceRequest(x=mask, op=ReduceTensorOp.MAX, **indices))
        return int(found["indices"])

    def _elements(
        self, index: int, shape: tuple[int, ...], *tensors: DeviceTensor
    ) -> Steps[list[str]]:
        view = (Broadcast(broadcast=shape), Slice(slice=np.unravel_index(index, shape)))
        operands = {str(at): tensor.operand(view) for at, tensor in enumerate(tensors)}
        outcome = yield from self._bench.finish(self._engine.prepare_copies(operands, ()))
        values = (array.item() for array in outcome.fetched.values())
        return [f"{value:.9g}" if isinstance(value, float) else str(value) for value in values]

    def _run(self, *requests: OperationRequest) -> Steps[list[dict[str, Any]]]:
        """Each request's outputs, which are single numbers."""
        steps = [BatchStep(str(at), request) for at, request in enumerate(requests)]
        batch = BatchRequest(steps=steps, outputs=[n for step in steps for n in step.output_names])
        fetched = (yield from self._bench.finish(self._engine.prepare(batch))).fetched
        return [
            {output: fetched[f"{name}.{output}"].item() for output in request.output_names}
            for name, request in steps
        ]
