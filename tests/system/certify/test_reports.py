"""The stored format, the other reports, and the rules that make a device slow."""

import json
import math
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kernelserve import InvalidRequest
from kernelserve_cli.check.reports import as_json, as_junit, as_page
from kernelserve_cli.check.reports.terminal import print_summary
from kernelserve_cli.check.results import DeviceReport, Report
from kernelserve_cli.check.standards import Baseline, standard_of
from kernelserve_cli.terminal import Terminal

VERSION_1 = Path(__file__).parent / "fixtures" / "report-v1.json"
"""Written by release 0.2.0, for a slow, a wrong and a lost replica. It must never change."""

HOSTILE = "\x1b[31m</pre><script>alert('é')</script>\0"


@pytest.fixture
def report():
    return Report.model_validate_json(VERSION_1.read_bytes())


def gpu(name, rate, model="A", units=304):
    facts = {"model": model, "target": "gfx942", "compute_units": units}
    return DeviceReport(
        device=name, replica=name, verdict="pass", speed={"copy": rate}, facts=facts
    )


class Page(HTMLParser):
    def __init__(self, content):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(content.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def of(self, name, kind):
        return [found for tag, found in self.tags if (tag, found.get("class")) == (name, kind)]


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def test_version_1_is_read_and_written_again_with_all_that_it_had(report):
    assert is_within(json.loads(VERSION_1.read_text()), json.loads(as_json(report)))
    assert [each.verdict for each in report.devices] == ["slow", "wrong", "lost"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_is_a_baseline_however_it_was_saved(encoding, report, tmp_path):
    (path := tmp_path / "old.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    standard = standard_of(report.devices[1], "copy", [], Baseline.read(path))
    assert (standard.gb_per_s, standard.source) == (pytest.approx(2.097152), "baseline")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace('"format_version":1', '"format_version":2'), "version 2, and"),
        (lambda text: text.replace('"format_version":1,', ""), "has no format_version"),
        (lambda text: text[:500], "not a JSON report"),
        (lambda _: "[" * 100_000, "not a JSON report"),
        (lambda text: text.replace('"copy":1', '"copy":-1'), "devices.0.speed.copy"),
        (lambda text: text.replace('"speed":', '"speed":{},"_":'), "no speeds: make it with"),
    ],
)
def test_a_baseline_that_cannot_serve_says_why(change, cause, tmp_path):
    (path := tmp_path / "old.json").write_text(change(VERSION_1.read_text()))
    with pytest.raises(InvalidRequest, match=cause):
        Baseline.read(path)


@pytest.mark.parametrize(
    "other", [gpu("hip:0", 1, model="B"), gpu("hip:0", 1, units=38), gpu("cuda:0", 1)]
)
def test_another_kind_is_no_neighbour_and_no_baseline(other):
    device = gpu("hip:0", 100)
    assert standard_of(device, "copy", [device, other], None) is None
    with pytest.raises(InvalidRequest, match=r"another device: .* this is hip \(A, gfx942, 304"):
        Baseline(Path("old.json"), "", [other]).of(device)


def test_the_standard_is_the_higher_of_the_neighbours_median_and_the_baseline():
    node = [gpu(f"hip:{at}", rate) for at, rate in enumerate([10, 90, 100, 500])]
    baseline = Baseline(Path(), "", [gpu("hip:0", 50), gpu("hip:1", 120), gpu("hip:7", 130)])
    standards = [standard_of(each, "copy", node, baseline) for each in node]
    assert [(each.source, each.gb_per_s) for each in standards[:2]] == [
        ("neighbours", 100),
        ("baseline", 120),
    ]
    assert standards[2].gb_per_s == 120  # It has no entry, so the median of its kind's holds.


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [("pass pass pass", 0), ("pass slow pass", 3), ("slow wrong pass", 1), ("lost slow pass", 1)],
)
def test_the_worst_verdict_gives_the_exit_status(verdicts, status, report):
    for device, verdict in zip(report.devices, verdicts.split(), strict=True):
        device.verdict = verdict
    assert report.exit_status == status


def test_an_infinite_error_is_still_json(report):
    report.devices[0].cases[0].findings.bound_share = math.inf
    fields = json.loads(as_json(report), parse_constant=pytest.fail)
    assert Report.model_validate(fields) == report


def test_the_page_draws_each_finding_and_loads_nothing(report):
    page = Page(as_page(report))
    slow = report.devices[0]
    assert len(page.of("rect", "slow")) == len(slow.failures) == 10
    assert len(page.of("circle", "wrong")) == 1
    copy_widths = [float(page.of("rect", kind)[0]["width"]) for kind in ("slow", "rate")]
    assert copy_widths[1] == 2 * copy_widths[0]
    for device in report.devices:
        assert all(failure.repeat in page.text for failure in device.failures)
    assert slow.compiler in page.text
    addresses = {
        value for _, found in page.tags for key, value in found.items() if key in ("src", "href")
    }
    assert addresses == {"data:,"}
    assert "url(" not in page.text


def test_a_service_s_text_stays_text(report, capsys):
    device = report.devices[1]
    device.facts["model"] = device.replica = device.failures[0].message = HOSTILE
    device.cases[-1].findings.faults[0] = HOSTILE
    shown = r"\x1b[31m</pre><script>alert('é')</script>\x00"

    page = Page(as_page(report))
    assert shown in page.text
    assert "script" not in dict(page.tags)
    assert ElementTree.fromstring(as_junit(report))[1].find("*/failure").text.startswith(shown)
    print_summary(Terminal(), report)
    printed = capsys.readouterr().out
    assert shown in printed
    assert "\x1b" not in printed
