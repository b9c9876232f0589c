"""Settings, start-up, and the embedded service."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

from kernelserve import InvalidRequest, KernelServeError
from kernelserve_cli import build_app
from kernelserve_service import embedded
from kernelserve_service.http.listening import bind, read_token
from kernelserve_service.settings import Settings, flag
from tests.servers import START_TIMEOUT_S, ServerFailed, clean_environment
from tests.service.support import SUM, data, get, post, strict_json


@pytest.fixture(autouse=True)
def no_settings_in_the_environment(monkeypatch):
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)


def test_every_setting_is_a_documented_flag():
    shown = CliRunner().invoke(build_app(), ["serve", "--help"], env={"COLUMNS": "200"}).output
    shown = re.sub(r"\x1b\[[\d;]*m", "", shown)
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "operating.md").read_text() + (docs / "containment.md").read_text()
    flags = {flag(name) for name in Settings.model_fields}
    assert flags <= set(re.findall(r"--[\w-]+", shown))
    assert flags == set(re.findall(r"`(--[\w-]+)`", manual))


def test_a_flag_wins_over_its_variable_and_an_empty_variable_is_unset(monkeypatch):
    monkeypatch.setenv("KERNELSERVE_MAX_BODY_BYTES", "2MiB")
    monkeypatch.setenv("KERNELSERVE_PORT", "1")
    monkeypatch.setenv("KERNELSERVE_TOKEN", "")
    settings = Settings.load(port="2")
    assert (settings.max_body_bytes, settings.port, settings.token) == (2 << 20, 2, None)
    assert settings.max_json_bytes == 64 << 20


@pytest.mark.parametrize(
    "given",
    [
        {"port": "http"},
        {"max_body_bytes": "0"},
        {"replica": "a b"},
        {"token_file": "/no"},
        {"allow_origin": "example.com"},
    ],
)
def test_a_bad_setting_names_its_flag_and_value(given):
    ((name, value),) = given.items()
    with pytest.raises(InvalidRequest, match=f"{flag(name)}.*'{value}'"):
        Settings.load(**given)


def test_an_empty_token_does_not_open_the_service(tmp_path):
    (empty := tmp_path / "token").write_text("\n")
    for given in ({"token": ""}, {"token_file": empty}):
        with pytest.raises(InvalidRequest, match="empty"):
            read_token(Settings.load(**given))


def test_listening_beyond_loopback_needs_a_token_or_no_auth():
    """The sockets are bound, but never listen."""
    everywhere = {"host": "0.0.0.0", "port": 0}
    with pytest.raises(InvalidRequest, match="--no-auth"):
        bind(Settings.load(**everywhere), has_token=False)
    bind(Settings.load(**everywhere), has_token=True).close()
    bind(Settings.load(**everywhere, no_auth=True), has_token=False).close()


def assert_one_line_error(start_server, *words, **flags):
    with pytest.raises(ServerFailed) as failure:
        start_server(**flags)
    assert failure.value.code == 1
    (line,) = failure.value.output.splitlines()
    assert line.startswith("error: ")
    assert all(word in line for word in words), line


def test_a_port_in_use_is_a_one_line_error(start_server):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_one_line_error(start_server, str(port), "in use", port=port)


def test_an_unusable_device_is_a_one_line_error(start_server):
    assert_one_line_error(
        start_server, "hip", device=None, no_auth=True, env={"KERNELSERVE_DEVICE": "hip:99"}
    )


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_printed_curl_line_works(server):
    line = re.search(r"^Try: (.*)", server.log, re.M)[1]
    printed = subprocess.run(line, shell=True, check=True, capture_output=True).stdout
    assert strict_json(printed)["outputs"]["y"]["data"] == [5, 7]


def is_gone(url):
    try:
        get(f"{url}/healthz")
    except httpx.TransportError:
        return True
    return False


def test_embedded_is_private_and_ends_with_its_block(monkeypatch, cache_dir, capfd):
    monkeypatch.setenv("KERNELSERVE_TOKEN", "for-another-service")
    monkeypatch.setenv("KERNELSERVE_PORT", "1")
    with embedded("cpu", cache_dir=cache_dir) as url:
        assert data(post(f"{url}/v1/reduce", json=SUM)) == [6]
    assert is_gone(url)
    assert capfd.readouterr() == ("", "")


def test_embedded_raises_what_went_wrong():
    with pytest.raises(KernelServeError, match="abacus"), embedded("abacus"):
        pass


def test_embedded_ends_when_its_caller_is_killed(cache_dir):
    program = (
        "import os, sys, kernelserve_service\n"
        "with kernelserve_service.embedded('cpu', cache_dir=sys.argv[1]) as url:\n"
        "    print(url, flush=True)\n"
        "    os.kill(os.getpid(), 9)"
    )
    # The service shares its caller's stderr, so this returns when both have ended.
    command = [sys.executable, "-c", program, cache_dir]
    caller = subprocess.run(command, capture_output=True, text=True, timeout=START_TIMEOUT_S)
    assert caller.returncode == -9, caller.stderr
    assert is_gone(caller.stdout.strip())
