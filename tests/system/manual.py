"""Finds the examples in a manual, and runs them on the working tree."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import clean_environment

STRICT_CURL = 'curl() { command curl --silent --show-error --fail-with-body "$@"; }\n'
INTERPRETERS = {
    "python": (sys.executable, "-c"),
    "sh": ("bash", "-ec"),
    "js": ("node", "--input-type=module", "--eval"),
}


def pages(root):
    return [root / "README.md", *sorted((root / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def programs(page, language):
    """A page's blocks continue one another, except in JavaScript."""
    found = blocks(page, language)
    return found if language == "js" or not found else ["\n".join(found)]


def run_example(language, text, *, url, cache_dir, folder):
    """What the example prints, when it runs in `folder` and calls the service at `url`."""
    command = INTERPRETERS[language]
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    text = re.sub(r"(localhost|127\.0\.0\.1):8000", url.removeprefix("http://"), text)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = {"KERNELSERVE_URL": url, "KERNELSERVE_CACHE_DIR": cache_dir, "PATH": path}
    done = subprocess.run(
        [*command, STRICT_CURL + text if language == "sh" else text],
        env=clean_environment(settings),
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"
    return done.stdout
