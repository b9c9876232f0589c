"""`cache list`, of a folder and of a running service."""

import tracemalloc
from contextlib import closing

import pytest

from kernelserve_kernels.jit.disk import DiskCache
from tests.conformance.devices.test_cache import EMPTY_ELF
from tests.service.cli.test_surroundings import HOSTILE, assert_harmless
from tests.service.sdk.scripted import Scripted
from tests.service.support import assert_error, get

ABOUT = {"compiler": "gfx942 6.3", "kernel": HOSTILE, "parameters": {"THREADS": 256, "X": HOSTILE}}


def test_a_service_gives_the_same_table_as_its_folder(cli, start_server, tmp_path):
    disk = DiskCache(tmp_path)
    for digit in "012":
        disk.write(digit * 64, EMPTY_ELF, "source", ABOUT)
    (disk.path / f"{'2' * 64}.bin").write_text("damaged")
    url = start_server(cache_dir=tmp_path, token="secret").url
    for flag in ("", "--parameters"):
        listed = cli(f"cache list --url {url} --token secret {flag}")
        assert listed == cli(f"cache list --cache-dir {tmp_path} {flag}")
        assert ("THREADS = 256" in listed) == bool(flag)
        assert listed.count("gfx942") == 2
        assert "1 more would not be used" in listed
        assert_harmless(listed)
    assert "token" in cli.refusal(f"cache list --url {url}")


def test_the_environment_does_not_choose_a_service(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELSERVE_CACHE_DIR", str(tmp_path))
    assert cli("cache list").startswith(f"0 kernels in {tmp_path}")


def test_flags_that_do_not_go_together(cli):
    assert "--cache-dir" in cli.refusal(f"cache list --url {cli.url} --cache-dir cache")
    assert "--url" in cli.refusal("cache list --token secret")


@pytest.mark.parametrize("reply", [b'{"disk": {"entries": 1}}', b'{"disk": null}'])
def test_a_service_that_lists_nothing(cli, reply):
    with closing(Scripted(lambda peer: peer.send(200, reply))) as old:
        assert "too old" in cli.refusal(f"cache list --url {old.url}")


def test_kernels_are_listed_only_on_request(cpu_url):
    assert "kernels" not in get(f"{cpu_url}/v1/cache?other=1").json()["disk"]
    assert_error(get(f"{cpu_url}/v1/cache?kernels=some"), 422, "invalid_request", "kernels")


def test_a_listing_does_not_hold_the_binaries(tmp_path):
    disk = DiskCache(tmp_path)
    for number in range(40):
        disk.write(f"{number:064}", EMPTY_ELF + bytes(100_000), "source", ABOUT)
    tracemalloc.start()
    kernels = disk.describe(kernels=True)["kernels"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [kernel["bytes"] for kernel in kernels] == [len(EMPTY_ELF) + 100_000] * 40
    assert peak < 1_000_000
