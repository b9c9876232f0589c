"""The manual's examples run, and its links lead somewhere."""

import json
import re
from pathlib import Path

import pytest

from tests.servers import needs_landlock
from tests.system.manual import blocks, pages, programs

PAGES = pages(Path(__file__).parents[2])


def examples(language):
    return [
        pytest.param(text, id=page.name, marks=[needs_landlock] * (page.name == "own-kernels.md"))
        for page in PAGES
        for text in programs(page, language)
    ]


@pytest.mark.parametrize("text", examples("python"))
def test_python_examples_run(text, run_example):
    run_example("python", text)


@pytest.mark.parametrize("text", examples("sh"))
def test_curl_examples_succeed(text, run_example):
    assert run_example("sh", text)


@pytest.mark.parametrize("text", examples("js"))
def test_javascript_examples_run(text, run_example):
    assert run_example("js", text)


def test_the_readme_shows_the_real_reply(run_example):
    reply = json.loads(run_example("sh", blocks(PAGES[0], "sh")[0]))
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
