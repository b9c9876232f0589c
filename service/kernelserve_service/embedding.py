"""A private service for one program.

It is a child process, so it shares no GIL with its caller, and a device fault cannot end the
caller. The child reads its settings from stdin, answers with one line, and stops when stdin closes:
that happens however the caller ends.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kernelserve_api.errors import DeviceError, InvalidRequest, KernelServeError
from kernelserve_api.private import PrivateUrl

_STOP_TIMEOUT_S = 10
_PRIVATE = {
    "host": "127.0.0.1",
    "port": 0,
    "unix_socket": None,
    "replica": None,
    "token": None,
    "token_file": None,
    "no_auth": False,
    "allow_origin": [],
    "ssl_certfile": None,
    "ssl_keyfile": None,
    "log_level": "warning",
}
"""What the environment says about a shared service does not apply to a private one."""


@contextmanager
def embedded(device: str | None = None, **settings: object) -> Iterator[str]:
    """Run a service on a free loopback port, and give its URL. The SDK uses no proxy for it.

    `settings` are the flags of `kernelserve serve`, such as `cache_dir`. With no `device`, it is
    `KERNELSERVE_DEVICE`, or else `auto`.
    """
    given = {"device": device, **settings}
    chosen = _PRIVATE | {name: value for name, value in given.items() if value is not None}
    with subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as module; module._serve_parent()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Ctrl-C is for the caller, who may want to carry on
    ) as child:
        assert child.stdin
        assert child.stdout
        try:
            print(json.dumps(chosen, default=str), file=child.stdin, flush=True)
            yield _read_url(child.stdout.readline())
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(_STOP_TIMEOUT_S)
            child.kill()


def _read_url(line: str) -> str:
    if not line:
        raise DeviceError("the embedded service ended during start-up; its log is on stderr")
    answer = json.loads(line)
    if "error" in answer:
        raise (InvalidRequest if answer["invalid"] else DeviceError)(answer["error"])
    return PrivateUrl(answer["url"])


def _serve_parent() -> None:
    from kernelserve_service.server import Server
    from kernelserve_service.settings import Settings

    # Whatever a driver prints goes to stderr, and cannot be taken for the answer.
    with os.fdopen(os.dup(1), "w") as parent:
        os.dup2(2, 1)
        try:
            server = Server(Settings.load(**json.loads(sys.stdin.readline())))
        except KernelServeError as error:
            answer = {"error": str(error), "invalid": isinstance(error, InvalidRequest)}
            print(json.dumps(answer), file=parent)
            return
        print(json.dumps({"url": server.url}), file=parent)

    def stop_with_parent() -> None:
        os.read(0, 1)
        server.stop()

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run()
