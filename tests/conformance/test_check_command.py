"""`kernelserve check` as its user sees it, on sound kernels and on kernels with a planted bug."""

import re
import shutil
import subprocess
import sys
from fnmatch import filter as matching
from pathlib import Path
from xml.etree import ElementTree

import pytest

import kernelserve_kernels
from kernelserve_cli.check.cases import CASES, QUICK
from tests.servers import clean_environment
from tests.system.hip.launcher import prepend

NAMES = [case.name for case in CASES]


def check(*arguments, **env):
    return subprocess.run(
        [sys.executable, "-m", "kernelserve_service", "check", *map(str, arguments)],
        env=clean_environment(env),
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.fixture
def check_with_bug(tmp_path, cache_dir):
    """Gives a `check` that runs a copy of the kernels, with a pattern in one file replaced."""

    def plant(file, right, wrong):
        package = tmp_path / "kernelserve_kernels"
        unfinished = shutil.ignore_patterns("*.pyc.*")  # Other processes are renaming these.
        shutil.copytree(Path(kernelserve_kernels.__file__).parent, package, ignore=unfinished)
        source = package / "sources" / file
        text, planted = re.subn(right, wrong, source.read_text())
        assert planted, f"{file} has changed: plant this bug in its new form"
        source.write_text(text)
        first = prepend("PYTHONPATH", tmp_path)
        return lambda *arguments: check(*arguments, "--cache-dir", cache_dir, **first)

    return plant


def test_a_wave_taken_for_32_lanes_fails_at_64_alone(check_with_bug):
    bugged = check_with_bug("gpu/team.h", "distance < LANES;", "distance < LANES && distance < 32;")
    case = "layernorm/odd-rows-float32"
    wide, narrow = (bugged("--quick", case, "--device", device) for device in ("sim:64", "sim:32"))
    assert wide.returncode == 1, wide.stderr
    assert "elements are wrong" in wide.stdout
    assert narrow.returncode == 0, narrow.stdout + narrow.stderr


def test_a_tail_that_counts_its_padding_fails(check_with_bug, tmp_path):
    bugged = check_with_bug("gpu/norm/tile.h", r"if \(\S*has_column\(\w+\)\) totals", "totals")
    report = tmp_path / "report.xml"
    done = bugged("--quick", "layernorm/odd-rows-float32", "--device", "sim:64", "--junit", report)

    assert done.returncode == 1, done.stderr
    assert "FAILED layernorm/odd-rows-float32" in done.stdout
    assert "[0, 0]: got " in done.stdout
    assert "0 passed, 1 failed" in done.stdout
    suite = ElementTree.parse(report).find("testsuite")
    assert suite.get("failures") == "1"
    assert "elements are wrong" in suite.find("testcase/failure").get("message")


def test_a_sound_service_passes_with_a_report(cpu_url, tmp_path):
    report = tmp_path / "report.xml"
    done = check("map/sqrt_rd", "big-endian", "block-192", "--url", cpu_url, "--junit", report)

    assert done.returncode == 0, done.stdout + done.stderr
    for shown in ("3/3 cases", "worst/bound", " ulp", "2 passed, 0 failed, 1 skipped on cpu"):
        assert shown in done.stdout
    suite = ElementTree.parse(report).find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["3", "0", "1"]
    assert suite.find("properties/property[@name='name']").get("value") == "cpu"
    assert suite.find("testcase/skipped").get("message")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["no-such-case"], "--list"),
        (["--url", "http://127.0.0.1:8000", "--device", "cpu"], "--device"),
        (["--device", "cpu", "--junit", "no/such/folder.xml"], "cannot write"),
    ],
)
def test_a_mistake_is_one_line_and_no_pass(arguments, cause):
    done = check(*arguments)
    assert done.returncode == 1
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_every_case_has_its_own_name_and_every_quick_one_exists():
    assert check("--list").stdout.split() == list(dict.fromkeys(NAMES)) == NAMES
    assert [pattern for pattern in QUICK if not matching(NAMES, pattern)] == []
