"""What a check has found. Every report is made from this, and its JSON is a stored format.

A field may be added, with a default. Any other change needs a new `FORMAT_VERSION`.
"""

from collections.abc import Iterator
from datetime import datetime
from itertools import groupby
from statistics import median_low
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from kernelserve_cli.check.runner import Verdict
from kernelserve_cli.fleet import labels

FORMAT_VERSION = 1
BURN_IN = "burn-in"
"""The name of its sustained rate among the speeds."""
LOST = "device/lost"
"""The name of that failure."""

DeviceVerdict: TypeAlias = Literal["pass", "wrong", "slow", "lost"]
Rate: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]
"""In GB/s."""


def rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:#.3g}"


class Stored(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")


class Failure(Stored):
    test: str
    message: str
    repeat: str
    """A shell command."""


class Standard(Stored):
    """A rate that a device is held to."""

    gb_per_s: Rate
    source: str
    """`baseline` or `neighbours`."""


class Sample(Stored):
    """A stretch of a burn-in, up to `seconds` from its start."""

    seconds: float
    gb_per_s: float
    wrong_results: int


class BurnIn(Stored):
    resident_bytes: int = 0
    results: int = 0
    wrong_results: int = 0
    busy_share: float = 0
    """The kernels' time over the time that passed."""
    samples: list[Sample] = []


class Tally(NamedTuple):
    passed: int
    failed: int
    skipped: int
    worst_share: float
    """The largest error over its bound."""
    worst_case: str

    @classmethod
    def of(cls, cases: list[Verdict]) -> "Tally":
        failed = sum(case.failed for case in cases)
        skipped = sum(bool(case.skipped) and not case.failed for case in cases)
        shares = ((case.findings.bound_share, case.name) for case in cases)
        share, name = max(shares, key=lambda pair: pair[0], default=(0, ""))
        return cls(len(cases) - failed - skipped, failed, skipped, share, name if share else "")


class DeviceReport(Stored):
    device: str
    replica: str | None
    verdict: DeviceVerdict
    speed: dict[str, Rate]
    measurements: dict[str, list[Rate]] = {}
    """Every rate that a test gave. `speed` has the best."""
    standards: dict[str, Standard] = {}
    failures: list[Failure] = []
    driver: str | None = None
    compiler: str | None = None
    facts: dict[str, Any] = {}
    burn_in: BurnIn | None = None
    sizes: Literal["small", "full"] = "full"
    cases: list[Verdict] = []

    @property
    def model(self) -> str:
        return f"{self.facts['model']}, {self.facts.get('target')}" if "model" in self.facts else ""

    def usual_rate(self, test: str) -> float:
        """What others are held to. One lucky measurement must not make them slow."""
        return median_low(self.measurements.get(test) or [self.speed[test]])

    def share(self, test: str) -> float | None:
        """Its rate over its standard, if it has one."""
        standard = self.standards.get(test)
        return self.speed[test] / standard.gb_per_s if standard else None

    def failures_by_command(self) -> list[tuple[str, list[Failure]]]:
        grouped = groupby(self.failures, key=lambda failure: failure.repeat)
        return [(command, list(failures)) for command, failures in grouped]

    def groups(self) -> Iterator[tuple[str, Tally]]:
        for group, cases in groupby(self.cases, key=lambda case: case.name.split("/")[0]):
            yield group, Tally.of(list(cases))


class Report(Stored):
    format_version: int = FORMAT_VERSION
    kernelserve: str
    date: datetime
    node: str = ""
    """The service's URL, or this host's name."""
    slow_below: float = 0
    devices: list[DeviceReport]

    @property
    def labels(self) -> list[str]:
        return labels([(each.device, each.replica or each.device) for each in self.devices])

    @property
    def labelled(self) -> list[tuple[str, DeviceReport]]:
        return list(zip(self.labels, self.devices, strict=True))

    @property
    def speed_tests(self) -> list[str]:
        return list(dict.fromkeys(test for each in self.devices for test in each.speed))

    @property
    def refusals(self) -> list[str]:
        """With any of these, the check is incomplete."""
        return [
            f"{label} {case.name}: {case.refusal}"
            for label, device in self.labelled
            for case in device.cases
            if case.refusal
        ]

    @property
    def exit_status(self) -> int:
        verdicts = {each.verdict for each in self.devices}
        if self.refusals or verdicts & {"wrong", "lost"}:
            return 1
        return 3 if "slow" in verdicts else 0

    def is_slow(self, device: DeviceReport, test: str) -> bool:
        share = device.share(test)
        return share is not None and share < self.slow_below
