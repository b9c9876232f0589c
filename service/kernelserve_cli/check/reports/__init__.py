"""A check's findings for people, for CI systems and for later checks."""

from collections.abc import Callable, Iterable
from pathlib import Path

from kernelserve_api.errors import InvalidRequest
from kernelserve_cli.check.reports.junit import as_junit
from kernelserve_cli.check.reports.page import as_page
from kernelserve_cli.check.results import Report


def as_json(report: Report) -> bytes:
    return report.model_dump_json(indent=1, ensure_ascii=True).encode() + b"\n"


_BY_EXTENSION = {".json": as_json, ".xml": as_junit, ".html": as_page, ".htm": as_page}


def writers(
    paths: Iterable[Path], junit_path: Path | None
) -> dict[Path, Callable[[Report], bytes]]:
    found = {}
    for path in paths:
        if not (writer := _BY_EXTENSION.get(path.suffix.lower())):
            raise InvalidRequest(f"--report {path}: the name must end in .json, .html or .xml")
        found[path] = writer
    return found | ({junit_path: as_junit} if junit_path else {})
