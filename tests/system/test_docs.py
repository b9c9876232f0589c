"""The manual's examples run, its links lead somewhere, and its lists are complete."""

import json
import re
from functools import partial
from pathlib import Path

import httpx
import pytest
import typer

from kernelserve_cli import build_app
from tests.servers import HAS_LANDLOCK, Server, needs_landlock
from tests.system import manual
from tests.system.cluster.balancer import HAPROXY
from tests.system.manual import blocks, pages, programs

ROOT = Path(__file__).parents[2]
PAGES = pages(ROOT)


@pytest.fixture(scope="module")
def node_url(cache_dir):
    """With two devices, an example fails if it lets its tensors land apart."""
    device = "cpu,cpu" if HAPROXY else "cpu"
    with Server(device=device, cache_dir=cache_dir, allow_kernels=HAS_LANDLOCK or None) as server:
        yield server.url


@pytest.fixture
def run_example(node_url, cache_dir, tmp_path):
    return partial(manual.run_example, url=node_url, cache_dir=cache_dir, folder=tmp_path)


def examples(language):
    return [
        pytest.param(text, id=page.name, marks=[needs_landlock] * (page.name == "own-kernels.md"))
        for page in PAGES
        for text in programs(page, language)
    ]


@pytest.mark.parametrize("text", examples("python"))
def test_python_examples_run(text, run_example):
    if "import torch" in text:
        pytest.importorskip("torch", reason="needs torch")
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


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "clients/README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\((docs/\S+\.md)\)", PAGES[0].read_text().partition("## Manual")[2])
    assert {ROOT / path for path in listed} == set(PAGES[1:])


def first_column(page, heading):
    """The code in the first column of the table with that heading."""
    table = (ROOT / page).read_text().partition(f"| {heading} |")[2].partition("\n\n")[0]
    return re.findall(r"`(.+?)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.M)))


def test_every_route_is_listed(node_url):
    names = {each.split()[-1] for each in first_column("docs/api.md", "Route")}
    listed = {f"/v1/{name}" if name.islower() and "/" not in name else name for name in names}
    served = httpx.get(f"{node_url}/openapi.json", timeout=60).json()["paths"]
    assert {path for path in listed if path.startswith("/v1/")} == {
        path for path in served if path.startswith("/v1/")
    }


def test_every_command_is_listed():
    commands = typer.main.get_command(build_app()).commands
    assert set(first_column("docs/cli.md", "Command")) == set(commands)
