"""What a case works with: it sends requests, judges the replies and keeps the findings."""

import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, TypeVar

import numpy as np

from kernelserve import InvalidRequest, KernelServeError, LayernormInstance, RemoteTensor, Result
from kernelserve_api.dtypes import DType
from kernelserve_api.requests import OPERATIONS
from kernelserve_cli.check.target import Target
from kernelserve_kernels.reference import Expected, compare, expect
from kernelserve_kernels.reference.estimates import Array

T = TypeVar("T")


class Skip(Exception):
    """The case does not apply to this device. The message says why."""


@dataclass(slots=True)
class Findings:
    checks: int = 0
    bound_share: float = 0.0
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Mirror:
    """A tensor on the device and its NumPy twin. Each view is taken of both."""

    remote: RemoteTensor
    local: Array

    def view(self, take: Callable[[Any], Any]) -> "Mirror":
        return Mirror(take(self.remote), np.asarray(take(self.local)))

    def pad(self, widths: Sequence[tuple[int, int]], value: float = 0) -> "Mirror":
        padded = np.pad(self.local, widths, constant_values=value)
        return Mirror(self.remote.pad(widths, value), padded)

    def broadcast_to(self, shape: tuple[int, ...]) -> "Mirror":
        return Mirror(self.remote.broadcast_to(shape), np.broadcast_to(self.local, shape))


class Probe(ExitStack):
    """A case's access to the service. On exit it frees the tensors that the case stored there."""

    def __init__(self, target: Target, case_name: str) -> None:
        super().__init__()
        self.target = target
        self.client = target.client
        self.rng = np.random.default_rng(zlib.crc32(case_name.encode()))
        self.findings = Findings()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool | None:
        """Nothing is freed on a service that is lost, since each call would take long to fail."""
        if isinstance(error, KernelServeError):
            if error.code == "timeout":  # To ask again would be to wait as long again.
                self.target.lose(error)
            self.target.watch()
        return not self.target.loss and super().__exit__(kind, error, traceback)

    def size(self, full: T, *, small: T) -> T:
        return small if self.target.shrinks else full

    def put(self, array: Array) -> Mirror:
        return Mirror(self.enter_context(self.client.put(array)), array)

    def run(self, operation: str, /, **fields: Any) -> Result:
        return self.client.run(OPERATIONS[operation](**_side(fields, "remote")))

    def check(
        self, operation: str, label: str = "", /, *, ignore: Collection[str] = (), **fields: Any
    ) -> Result:
        """Run a request, and judge each output but those in `ignore`."""
        result = self.run(operation, **fields)
        expected = expect(operation, **_side(fields, "local"))
        self._judge_all(_describe(operation, label, fields), result, expected, ignore)
        return result

    def check_instances(
        self, operation: str, instances: Sequence[str | LayernormInstance], /, **fields: Any
    ) -> None:
        """Run one request on each instance. They share the work of the reference."""
        expected = expect(operation, **_side(fields, "local"))
        ran = set()
        for instance in instances:
            result = self.run(operation, instance=instance, **fields)
            self._judge_all(_describe(operation, "", fields), result, expected)
            ran.add(result.run.instance)
        self.require(
            len(ran) == len(instances),
            f"{len(instances)} instances ran as {len(ran)}: {sorted(ran)}",
        )

    def check_refusal(self, operation: str, saying: str, /, **fields: Any) -> None:
        what = _describe(operation, "", fields)
        try:
            self.run(operation, **fields)
        except InvalidRequest as error:
            self.require(saying in str(error), f"{what}: the refusal lacks {saying!r}: {error}")
        else:
            self.require(False, f"{what}: was not refused")

    def judge(self, what: str, actual: Array, expected: Expected) -> None:
        comparison = compare(np.asarray(actual), expected)
        self.findings.bound_share = max(self.findings.bound_share, comparison.bound_share)
        self.require(comparison.ok, f"{what}: {comparison.fault}")

    def same_bits(self, what: str, actual: Array, wanted: Array) -> None:
        if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
            self.judge(what, actual, Expected(DType.of(wanted.dtype), wanted))
            return
        bits = f"u{wanted.itemsize}"
        wrong = np.argwhere(np.atleast_1d(actual.view(bits) != wanted.view(bits)))
        self.require(
            len(wrong) == 0,
            f"{what}: the bits of {len(wrong):,} elements differ, first at {wrong[:5].tolist()}",
        )

    def require(self, holds: bool, fault: str) -> None:
        self.findings.checks += 1
        if not holds:
            self.findings.faults.append(fault)

    def _judge_all(
        self,
        what: str,
        result: Result,
        expected: Mapping[str, Expected],
        ignore: Collection[str] = (),
    ) -> None:
        what = f"{what} on {result.run.instance}"
        if result.outputs.keys() != expected.keys():
            self.require(False, f"{what}: got {list(result.outputs)}, expected {list(expected)}")
            return
        for name in expected:
            if name not in ignore:
                self.judge(f"{name} of {what}", result.outputs[name], expected[name])


def _side(fields: Mapping[str, Any], side: str) -> dict[str, Any]:
    return {name: _one_side(value, side) for name, value in fields.items()}


def _one_side(value: Any, side: str) -> Any:
    if isinstance(value, dict):
        return dict(zip(value, map(_one_side, value.values(), repeat(side)), strict=True))
    if isinstance(value, list):
        return list(map(_one_side, value, repeat(side)))
    return getattr(value, side) if isinstance(value, Mirror) else value


def _describe(operation: str, label: str, fields: Mapping[str, Any]) -> str:
    def spell(value: Any) -> str:
        if isinstance(value, np.ndarray):
            return f"{value.dtype.name}{list(value.shape)}"
        if isinstance(value, dict) and "args" in value:
            return f"{value.get('dtype', value['fn'])}({', '.join(map(spell, value['args']))})"
        return str(getattr(value, "name", value))

    listed = ", ".join(f"{name}={spell(value)}" for name, value in _side(fields, "local").items())
    return f"{operation}({listed})" + (f" [{label}]" if label else "")
