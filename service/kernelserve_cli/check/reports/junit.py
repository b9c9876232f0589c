"""JUnit XML, with a suite for each device."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from kernelserve_cli.check.probe import Findings
from kernelserve_cli.check.results import DeviceReport, Failure, Report
from kernelserve_cli.check.runner import Verdict

_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def as_junit(report: Report) -> bytes:
    root, is_alone = Element("testsuites"), len(report.devices) == 1
    root.extend([_suite(each, label, is_alone) for label, each in report.labelled])
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    text = _NOT_IN_XML.sub(lambda found: ascii(found[0]).strip("'"), text)
    return f"<?xml version='1.0' encoding='utf-8'?>\n{text}".encode()


def _suite(device: DeviceReport, label: str, is_alone: bool) -> Element:
    failures = {failure.test: failure for failure in device.failures}
    cases = {case.name: case for case in device.cases}
    cases |= {name: Verdict(name, Findings(), 0) for name in failures if name not in cases}
    # CI systems tell tests apart by their class and name alone.
    prefix = "" if is_alone else f"{label}."
    tests = [_testcase(case, failures.get(name), prefix) for name, case in cases.items()]
    suite = Element(
        "testsuite",
        name=f"kernelserve check on {label}",
        tests=str(len(tests)),
        failures=str(len(failures)),
        errors=str(sum(test.find("error") is not None for test in tests)),
        skipped=str(sum(test.find("skipped") is not None for test in tests)),
        time=f"{sum(case.seconds for case in device.cases):.3f}",
    )
    named = device.model_dump(
        include={"replica", "verdict", "driver", "compiler"}, exclude_none=True
    )
    speeds = {f"speed.{test}": f"{rate:.6g}" for test, rate in device.speed.items()}
    properties = SubElement(suite, "properties")
    for name, value in (device.facts | named | speeds).items():
        SubElement(properties, "property", name=name, value=str(value))
    suite.extend(tests)
    return suite


def _testcase(verdict: Verdict, failure: Failure | None, prefix: str) -> Element:
    group, name = verdict.name.split("/")
    findings = verdict.findings
    case = Element("testcase", classname=prefix + group, name=name, time=f"{verdict.seconds:.3f}")
    if failure:
        lines = [*(findings.faults or [failure.message]), f"To repeat: {failure.repeat}"]
        SubElement(case, "failure", message=failure.message.split("\n")[0]).text = "\n".join(lines)
    elif verdict.refusal:
        SubElement(case, "error", message=verdict.refusal)
    elif verdict.skipped:
        SubElement(case, "skipped", message=verdict.skipped)
    measured = f"{findings.checks} checks, worst error {findings.bound_share:.3g} of its bound"
    SubElement(case, "system-out").text = ", ".join([measured, *findings.notes])
    return case
