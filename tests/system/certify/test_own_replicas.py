"""`check` and `profile` on devices for which they start replicas themselves."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from kernelserve_cli.check import speed
from tests.servers import clean_environment
from tests.system.hip import stand_in
from tests.system.hip.launcher import prepend

CASE = "map/abs"


@pytest.fixture
def kernelserve(cache_dir, tmp_path):
    def run(line, status, **variables):
        command = [sys.executable, "-m", "kernelserve_service", *line.split()]
        done = subprocess.run(
            [*command, "--cache-dir", cache_dir],
            env=clean_environment(variables | {"KERNELSERVE_TEST_CACHE": cache_dir}),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return run


def test_a_dead_gpu_is_lost_and_the_other_is_checked_and_timed(kernelserve, rocm_of, tmp_path):
    node = stand_in.environment(tmp_path, "gfx942", rocm_of(6)["ROCM_PATH"])
    node |= prepend("PYTHONPATH", Path(__file__).with_name("two_gpus"), to=node)
    line = f"check {CASE} --device hip:all --speed --report a.json"
    shown = kernelserve(line, status=1, **node, STAND_IN_MEMORY=4 << 20)

    devices = json.loads((tmp_path / "a.json").read_text())["devices"]
    found = {each["device"]: each["verdict"] for each in devices}
    assert found == {"hip:0": "lost", "hip:1": "pass"}
    assert devices[1]["speed"].keys() == speed.TESTS.keys()
    assert (devices[1]["driver"][:6], devices[1]["compiler"][:9]) == ("HIP 6.", "hiprtc 6.")
    assert "hip:0 device/lost: cannot open device hip:0: hipSetDevice failed" in shown
    assert f"To repeat: kernelserve check {CASE} --speed --slow-below 85% --device hip:0 " in shown

    report = json.loads((tmp_path / "a.json").read_text())
    report["devices"] = [
        devices[1] | {"device": f"hip:{n}", "replica": f"kernelserve-{n}"} for n in range(3)
    ]
    (tmp_path / "three.json").write_text(json.dumps(report))
    shown = kernelserve(
        f"{line} --baseline three.json --slow-below 0", status=1, **node, STAND_IN_MEMORY=4 << 20
    )
    assert "hip:2 device/lost: the baseline has 3 devices, and this node has 2" in shown


def test_a_lone_device_that_does_not_start_is_lost_in_the_report(kernelserve, tmp_path):
    shown = kernelserve("check --device cuda:999 --report a.json", status=1)
    (device,) = json.loads((tmp_path / "a.json").read_text())["devices"]
    assert (device["device"], device["verdict"]) == ("cuda:999", "lost")
    assert "cuda:999 device/lost: cannot open device cuda:999" in shown


def test_profile_takes_each_device_of_the_environment_s_list(kernelserve):
    line = "profile layernorm --shape 16,256 --time-limit-s 1e-9 --json"
    devices = json.loads(kernelserve(line, status=0, KERNELSERVE_DEVICE="cpu,cpu"))["devices"]
    assert [(each["replica"], each["results"][0]["ok"]) for each in devices] == [
        ("kernelserve-0", True),
        ("kernelserve-1", True),
    ]
