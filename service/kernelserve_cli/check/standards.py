"""The speeds that a device is held to: an earlier report's, and its like neighbours'."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Self

from pydantic import ValidationError

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_cli.check.results import FORMAT_VERSION, DeviceReport, Report, Standard
from kernelserve_cli.fleet import Member

MAX_BASELINE_BYTES = 64 << 20
_KIND = ("model", "target", "compute_units")  # A partition has its GPU's model, and fewer units.


@dataclass(frozen=True, slots=True)
class Baseline:
    path: Path
    node: str
    devices: Sequence[DeviceReport]

    @classmethod
    def read(cls, path: Path) -> Self:
        report = _report_at(path)
        if not (measured := [each for each in report.devices if each.speed]):
            raise InvalidRequest(f"the baseline {path} has no speeds: make it with --speed")
        return cls(path, report.node, measured)

    def of(self, device: DeviceReport) -> list[DeviceReport]:
        """The same device's entry, or failing that those of its kind."""
        like = [each for each in self.devices if _are_alike(each, device)]
        if not like:
            kinds = "; ".join(dict.fromkeys(map(_kind, self.devices)))
            raise InvalidRequest(
                f"the baseline {self.path} is of another device: it has {kinds}, "
                f"and this is {_kind(device)}"
            )
        in_place = [each for each in like if each.device == device.device]
        return [each for each in in_place if each.replica == device.replica] or in_place or like

    def missing_from(self, node: Sequence[Member]) -> list[Member]:
        """Only the count tells, since a driver numbers the GPUs that it still finds anew."""
        found, had = {member.replica for member in node}, len(self.devices)
        why = f"the baseline has {had} devices, and this node has {len(node)}"
        like = replace(node[0], failure=why, is_behind_balancer=True)
        return [
            replace(like, device=each.device, replica=each.replica or each.device)
            for each in self.devices
            if each.replica not in found
        ][: max(had - len(node), 0)]


def standard_of(
    device: DeviceReport, test: str, node: Sequence[DeviceReport], baseline: Baseline | None
) -> Standard | None:
    """Where there are two, the higher one holds."""
    neighbours = [each for each in node if each is not device and _are_alike(each, device)]
    sources = {"baseline": baseline.of(device) if baseline else [], "neighbours": neighbours}
    standards = [
        Standard(gb_per_s=median(rates), source=source)
        for source, peers in sources.items()
        if (rates := [each.usual_rate(test) for each in peers if test in each.speed])
    ]
    return max(standards, key=lambda each: each.gb_per_s, default=None)


def _are_alike(a: DeviceReport, b: DeviceReport) -> bool:
    is_same_backend = a.device.partition(":")[0] == b.device.partition(":")[0]
    known = (key for key in _KIND if key in a.facts and key in b.facts)
    return is_same_backend and all(a.facts[key] == b.facts[key] for key in known)


def _kind(device: DeviceReport) -> str:
    units = device.facts.get("compute_units")
    backend = device.device.partition(":")[0]
    return f"{backend} ({device.model}, {units} compute units)" if units else backend


def _report_at(path: Path) -> Report:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BASELINE_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read the baseline {path}: {error.strerror}") from None
    if len(text) > MAX_BASELINE_BYTES:
        raise InvalidRequest(f"the baseline {path} is larger than {MAX_BASELINE_BYTES:,} bytes")
    not_one = f"the baseline {path} is not a JSON report of `kernelserve check`"
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{not_one}: {error}") from None
    if not isinstance(fields, dict) or "format_version" not in fields:
        raise InvalidRequest(f"{not_one}: it has no format_version")
    if fields["format_version"] != FORMAT_VERSION:
        raise InvalidRequest(
            f"the baseline {path} has format version {brief(fields['format_version'])}, and this "
            f"release reads version {FORMAT_VERSION}: make a new one with --speed --report"
        )
    try:
        return Report.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InvalidRequest(f"{not_one}: {place}: {first['msg']}") from None
