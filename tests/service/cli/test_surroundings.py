"""Commands among proxies, without a home, and given text that a terminal would obey."""

import json
import os
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from kernelserve import Client
from kernelserve_cli import main
from kernelserve_kernels.jit.disk import DiskCache
from kernelserve_service import embedded
from tests.service.cli.test_commands import outcome, process
from tests.service.sdk.scripted import Scripted
from tests.service.support import request

HOSTILE = "a\x1b]0;title\x07\x9b2J\u202e[/b][link=x]é"
NEGATE = "map - --steps neg"


def assert_harmless(printed):
    assert printed.replace("\n", "").isprintable()
    assert "2J" in printed
    assert "[/b][link=x]" in printed


@pytest.mark.parametrize(("variable", "scheme"), [("http_proxy", "http"), ("ALL_PROXY", "socks5")])
def test_a_private_service_is_not_reached_through_a_proxy(
    cli, cache_dir, monkeypatch, variable, scheme
):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with closing(Scripted(lambda peer: peer.hang_up())) as proxy:
        monkeypatch.setenv(variable, proxy.url.replace("http", scheme))
        assert "[-1.]" in cli(f"{NEGATE} --device cpu --cache-dir {cache_dir}", stdin="[1]")
        if scheme == "http":
            with embedded("cpu", cache_dir=cache_dir) as url, Client(url) as ks:
                assert ks.map([1], "neg") == -1
        assert proxy.count_connections() == 0


def test_a_user_with_no_home_and_no_name(tmp_path, cache_dir, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import pwd\npwd.getpwuid = lambda uid: {}[uid]\n")
    for name in ("HOME", "USER", "LOGNAME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    for line in ("--help", "cache list", f"{NEGATE} --device cpu --cache-dir {cache_dir}"):
        done = process(line, input="[1]", cwd=tmp_path)
        assert (done.returncode, done.stderr) == (0, "")
    assert "[-1.]" in done.stdout


@pytest.fixture
def refusal(monkeypatch):
    """The line that the program ends with."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["kernelserve", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code

    return run


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a full disk")
def test_output_that_cannot_be_written(cli, refusal, capsys):
    np.savez("x.npz", γ=[1.0])

    def ending(command, stdout):
        with open(stdout, "w", encoding="ascii") as stream, redirect_stdout(stream):
            return refusal(f"{command} --url {cli.url}")

    assert ending("diff x.npz x.npz", "out.txt") == 0
    assert r"\u03b3" in Path("out.txt").read_text()
    assert "No space left" in ending("describe x.npz", "/dev/full")
    assert ending("diff x.npz x.npz", "/dev/full") == 2
    assert "No space left" in capsys.readouterr().err
    reader, writer = os.pipe()
    os.close(reader)
    assert ending("diff x.npz x.npz", writer) == 2
    assert not capsys.readouterr().err


@pytest.mark.parametrize("count", [2, 5], ids=["summarized", "listed"])
def test_the_names_in_a_file(cli, refusal, count):
    names = [f"{HOSTILE}\n{index}" for index in range(count)]
    save_file(dict.fromkeys(names, np.ones(1)), "x.safetensors")
    shown = cli("show x.safetensors")
    assert_harmless(shown)
    assert shown.count("é\\n") == count
    for line in ("softmax x.safetensors", "softmax x.safetensors:other"):
        assert_harmless(refused := refusal(line))
        assert "\n" not in refused


@pytest.mark.parametrize(
    "line",
    ["describe x.npz", "describe x.npz --axes 0", "diff x.npz y.npz", "diff x.npz y.npz --json"],
)
def test_the_names_in_a_table(cli, line):
    names = [f"{HOSTILE}\n{index}" for index in range(4)]
    np.savez("x.npz", **dict(zip(names, [[[1.0]], [[1.0]], [[1.0]], ["unusable"]], strict=True)))
    np.savez("y.npz", **dict(zip(names[1:], [[[2.0]], [1.0], [1.0]], strict=True)))
    printed = outcome(cli, line).output
    assert_harmless(printed)
    assert all(f"\\n{index}" in printed for index in range(4))


def test_what_the_cache_says_of_a_kernel(cli):
    about = {"compiler": "c", "kernel": HOSTILE, "parameters": {HOSTILE: HOSTILE}}
    DiskCache(Path("cache")).write("0" * 64, Path(sys.executable).read_bytes(), "source", about)
    assert_harmless(cli("cache list --cache-dir cache --parameters"))


@pytest.fixture
def hostile_url(cpu_url):
    """The service, behind a proxy that adds to the texts in its JSON."""

    def answer(peer):
        url = cpu_url + peer.target
        reply = request(peer.method, url, headers=peer.headers, content=peer.body())
        content, addition = reply.content, json.dumps(HOSTILE).encode()[:-1]
        if "json" in reply.headers.get("content-type", ""):
            content = content.replace(b'": "', b'":"')
            for key in (b"error", b"text", b"instance", b"default", b"device", b"name"):
                content = content.replace(b'"%s":"' % key, b'"%s":%s' % (key, addition))
        peer.send(reply.status_code, content)

    with closing(Scripted(answer)) as proxy:
        yield proxy.url


PROFILE = "profile map --shape 8 --steps neg"
CHECK = "check --quick softmax"


@pytest.mark.parametrize("line", ["show -", PROFILE, f"{PROFILE} --json", CHECK])
def test_what_a_server_says(cli, hostile_url, line):
    assert_harmless(cli(f"{line} --url {hostile_url}", stdin="[1]"))


def test_what_a_server_says_beside_a_progress_bar(cli, hostile_url, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    drawn = cli(f"{PROFILE} --url {hostile_url}")
    assert "\x1b[?25l" in drawn  # the bar's own
    assert not any(sequence in drawn for sequence in ("\x1b]", "\x9b", "\u202e"))


def test_what_a_server_refuses_with(cli, hostile_url, refusal):
    Path("x.json").write_text("[1]")
    assert_harmless(refusal(f"softmax x.json --axes 3 --url {hostile_url}"))
