"""Naming several devices, and keeping a process for each."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from kernelserve import Client, Unauthorized
from kernelserve_api.errors import DeviceError, InvalidRequest
from kernelserve_cli.fleet import private_replicas
from kernelserve_cli.replicas import children, device_names, names_all, names_several
from kernelserve_kernels import devices
from kernelserve_kernels.devices.driver import check_number
from kernelserve_service.embedding import read_url
from tests.service.support import eventually
from tests.system.hip import stand_in

ANSWERS = """import time; print('{"url": "here"}', flush=True); time.sleep(600)"""
HANGS = "import time; time.sleep(600)"


def child(code):
    launch = partial(subprocess.Popen, [sys.executable, "-c", code], stdout=subprocess.PIPE)
    return children.Child("it", launch, read_url, restarts=False)


@pytest.mark.parametrize(
    ("spec", "names", "several"),
    [
        ("auto", ["auto"], False),
        ("hip", ["hip:0"], False),
        ("cpu,cpu", ["cpu", "cpu"], True),
        (" hip:0 , hip:02,cuda,sim:64\r\n", ["hip:0", "hip:2", "cuda:0", "sim:64"], True),
    ],
)
def test_a_value_names_its_devices(spec, names, several):
    assert (device_names(spec), names_several(spec)) == (names, several)


def test_all_counts_anywhere_in_a_list():
    assert all(map(names_all, [" hip:all\n", "cuda:all,cpu", "cpu, hip:all"]))
    assert not any(map(names_all, ["auto", "hip:0,hip:1", "cpu:all"]))


@pytest.mark.parametrize(
    ("spec", "told"),
    [
        ("hip:0,2", "unknown device '2'.* as in hip:0,hip:2"),
        ("cpu,", "unknown device ''"),
        ("cpu,auto", "unknown device 'auto'"),
        ("cpu:all", "unknown device 'cpu:all'"),
        (",".join(["cpu"] * 129), "129 devices; the limit is 128"),
    ],
    ids=lambda value: value[:12],
)
def test_a_wrong_value_is_explained(spec, told):
    with pytest.raises(InvalidRequest, match=told):
        device_names(spec)


@pytest.mark.parametrize("spec", ["cpu,cpu", "hip:all"])
def test_what_takes_one_device_says_what_takes_several(spec):
    with pytest.raises(InvalidRequest, match="is for serve, check and profile"):
        devices.open_device(spec)


def test_all_is_what_the_driver_counts(monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings", reason="the cuda extra is not installed")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    with pytest.raises(DeviceError, match=r"cuda:all: .*needs a CUDA 13 driver"):
        device_names("cuda:all")
    for name, value in stand_in.environment(tmp_path, "sm_90").items():
        monkeypatch.setenv(name, value)
    assert device_names("cuda:all,cpu") == ["cuda:0", "cpu"]


def test_twelve_gpus_are_counted_and_none_is_an_error(monkeypatch):
    backends = {
        r"hip:\d+": lambda number, _: check_number(number, 12),
        r"cuda:\d+": lambda number, _: check_number(number, 0),
    }
    monkeypatch.setattr(devices, "_BACKENDS", backends)
    assert devices.count_gpus("hip") == 12
    with pytest.raises(DeviceError, match="cuda:all: the driver finds none"):
        devices.count_gpus("cuda")


def test_private_replicas_start_or_say_why_not(cache_dir):
    with private_replicas(["cuda:999", "cpu"], cache_dir=cache_dir) as (dead, live):
        assert (dead.replica, dead.device, dead.url) == ("kernelserve-0", "cuda:999", None)
        assert dead.failure.startswith("cannot open device cuda:999")
        with Client(live.url, live.token) as ks:
            itself = {"name": "kernelserve-1", "device": "cpu", "ready": True}
            assert ks.replicas() == {"replicas": [itself]}
        with Client(live.url, "") as ks, pytest.raises(Unauthorized):
            ks.device()


def test_a_child_that_hangs_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(children, "STRAGGLER_S", 0)
    with children.family() as family:
        family += [child(HANGS), child(ANSWERS)]
        children.await_start(family)
        assert [(each.url, each.failure) for each in family] == [(None, None), ("here", None)]
        eventually(lambda: family[0]._process)  # Its own thread launches it, however late.
        pids = [each._process.pid for each in family]
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def test_a_child_that_never_starts_is_ended(monkeypatch):
    monkeypatch.setattr(children, "START_TIMEOUT_S", 0.01)
    children.await_start([stuck := child(HANGS)])
    assert str(stuck.failure) == "it did not start in 0.01 s"


def test_the_pause_doubles_to_a_minute_and_starts_over_after_a_steady_run():
    pauses = [0]
    for served_s in [0, 1, 59, 0, 0, 0, 0, 0, 0, 60, 0]:
        pauses.append(children.next_pause_s(pauses[-1], served_s))
    assert pauses[1:] == [0.5, 1, 2, 4, 8, 16, 32, 60, 60, 0.5, 1]
