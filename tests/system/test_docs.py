"""The manual's examples run, and its links lead somewhere."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import clean_environment

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


@pytest.fixture
def run_example(cpu_url, cache_dir, tmp_path):
    def run(*command, text):
        if not shutil.which(command[0]):
            pytest.skip(f"{command[0]} is not installed")
        text = re.sub(r"(localhost|127\.0\.0\.1):8000", cpu_url.removeprefix("http://"), text)
        settings = {"KERNELSERVE_URL": cpu_url, "KERNELSERVE_CACHE_DIR": cache_dir}
        done = subprocess.run(
            [*command, text],
            env=clean_environment(settings),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    return run


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page, run_example):
    run_example(sys.executable, "-c", text="\n".join(blocks(page, "python")))


@pytest.mark.parametrize("page", pages_with("sh"))
def test_curl_examples_succeed(page, run_example):
    strict_curl = 'curl() { command curl --silent --show-error --fail-with-body "$@"; }\n'
    assert run_example("bash", "-ec", text=strict_curl + "\n".join(blocks(page, "sh")))


@pytest.mark.parametrize("page", pages_with("js"))
def test_javascript_examples_run(page, run_example):
    for block in blocks(page, "js"):
        assert run_example("node", "--input-type=module", "--eval", text=block)


def test_the_readme_shows_the_real_reply(run_example):
    reply = json.loads(run_example("bash", "-ec", text=blocks(PAGES[0], "sh")[0]))
    shown = json.loads(blocks(PAGES[0], "json")[0])
    assert reply["outputs"] == shown["outputs"]
    assert reply["run"].keys() == shown["run"].keys()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
