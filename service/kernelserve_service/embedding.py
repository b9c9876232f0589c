"""A private service for one program. The commands start their replicas in the same way.

It is a child process, so it shares no GIL with its caller, and a device fault cannot end the
caller. The child reads its settings from stdin, answers with one line, and stops when stdin closes:
that happens however the caller ends.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from kernelserve_api.errors import DeviceError, InvalidRequest, KernelServeError
from kernelserve_api.private import PrivateUrl

STOP_TIMEOUT_S = 10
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
    with spawn(private(device=device, **settings)) as child:
        try:
            yield read_url(child)
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(STOP_TIMEOUT_S)
            child.kill()


def private(**settings: object) -> dict[str, object]:
    return _PRIVATE | {name: value for name, value in settings.items() if value is not None}


def spawn(
    settings: Mapping[str, object], siblings: Sequence[tuple[str, str]] = (), **options: Any
) -> subprocess.Popen[bytes]:
    """Start a service in a child process. `options` are `Popen`'s."""
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as module; module._serve_parent()"],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the caller, who may want to carry on
        **options,
    )
    assert child.stdin
    with suppress(BrokenPipeError):  # `read_url` says that it has ended
        child.stdin.write(json.dumps([settings, siblings], default=str).encode() + b"\n")
    return child


def read_url(child: subprocess.Popen[bytes]) -> str:
    """Wait until the child serves, or raise the reason why it does not."""
    assert child.stdout
    if not (line := child.stdout.readline()):
        raise DeviceError("the service ended during start-up; its log is on stderr")
    answer = json.loads(line)
    if "error" in answer:
        raise (InvalidRequest if answer["invalid"] else DeviceError)(answer["error"])
    return PrivateUrl(answer["url"])


def _serve_parent() -> None:
    from kernelserve_service.http.siblings import Sibling
    from kernelserve_service.server import Server
    from kernelserve_service.settings import Settings

    # Whatever a driver prints goes to stderr, and cannot be taken for the answer.
    with os.fdopen(os.dup(1), "w") as parent:
        os.dup2(2, 1)
        try:
            settings, siblings = json.loads(sys.stdin.readline())
            server = Server(Settings.load(**settings), siblings=[Sibling(*s) for s in siblings])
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
