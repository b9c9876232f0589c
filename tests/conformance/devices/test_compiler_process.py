import os
import select
import subprocess

import pytest

from kernelserve_api.errors import DeviceError
from kernelserve_kernels.jit.compilers.process import run_compiler


def test_a_compiler_that_runs_out_of_time_takes_its_children_with_it(tmp_path, monkeypatch):
    """`g++` only drives the programs that do the work. This one's holds a pipe while it lives."""
    os.mkfifo(pipe := tmp_path / "pipe")
    driver = ("sh", "-c", f"(echo started; exec sleep 100) > {pipe} & wait")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as child:

        def next_output():
            return select.select([child], [], [], 30)[0] and child.read(100)

        def time_out(process, input, timeout):
            assert next_output() == b"started\n"
            raise subprocess.TimeoutExpired(process.args, timeout)

        monkeypatch.setattr(subprocess.Popen, "communicate", time_out)
        with pytest.raises(DeviceError, match="did not finish in 300 s"):
            run_compiler("sh", driver, "", tmp_path)
        assert next_output() == b""
