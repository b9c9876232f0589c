"""Real `kernelserve serve` processes, on free loopback ports."""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from kernelserve import Client

DEVICES = os.environ.get("KERNELSERVE_TEST_DEVICES", "cpu,sim:64,sim:32").split(",")
ROCM_VARIABLES = {6: "KERNELSERVE_TEST_ROCM", 7: "KERNELSERVE_TEST_ROCM7"}
START_TIMEOUT_S = 180

HAS_LANDLOCK = ctypes.CDLL(None).syscall(444, None, ctypes.c_long(0), 1) > 0  # asks for its version
needs_landlock = pytest.mark.skipif(not HAS_LANDLOCK, reason="callers' kernels need Landlock")


class ServerFailed(Exception):
    def __init__(self, code, output):
        super().__init__(f"the server ended with {code} during start-up:\n{output}")
        self.code = code
        self.output = output


def clean_environment(extra=None):
    """This process's environment, without the settings of whoever runs the tests."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("KERNELSERVE_") or name.startswith("KERNELSERVE_TEST_")
    }
    return inherited | {name: str(value) for name, value in (extra or {}).items()}


class Server:
    """A running server. Keywords are its flags, and `prefix` is a program to run it under."""

    def __init__(self, *, env=None, prefix=(), **flags):
        command = [*map(str, prefix), sys.executable, "-m", "kernelserve_service", "serve"]
        for name, value in ({"port": 0} | flags).items():
            if value is not None:
                flag = "--" + name.replace("_", "-")
                command += [flag] if value is True else [flag, str(value)]
        self.token = flags.get("token")
        self._folder = tempfile.TemporaryDirectory(prefix="kernelserve-test-")
        self._log_path = Path(self._folder.name, "log")
        self._last_log = None
        with self._log_path.open("ab") as log:
            self.process = subprocess.Popen(
                command,
                env=clean_environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            self.url = self._await_url()
        except BaseException:
            self.stop()
            raise
        self.port = int(self.url.rpartition(":")[2])

    @property
    def log(self):
        """All that it has printed so far, on either stream, less a line that is half written."""
        if self._last_log is not None:
            return self._last_log
        has_ended = self.process.poll() is not None
        text = self._log_path.read_text(errors="replace")
        return text if has_ended else text[: text.rfind("\n") + 1]

    def client(self, **options):
        return Client(self.url, **{"token": self.token} | options)

    def wait(self, timeout=30):
        """Wait until it ends by itself, and give its exit code."""
        return self.process.wait(timeout)

    def stop(self):
        """End it with SIGTERM, or failing that SIGKILL, and give its exit code."""
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self._last_log = self.log
        self._folder.cleanup()
        return self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def _await_url(self):
        deadline = time.monotonic() + START_TIMEOUT_S
        while not (found := re.search(r"^kernelserve is serving .* at (\S+)\n", self.log, re.M)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise ServerFailed(self.process.returncode, self.log)
            time.sleep(0.02)
        return found[1]
