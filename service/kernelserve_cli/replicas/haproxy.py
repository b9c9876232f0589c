"""HAProxy, with the configuration of `deploy/`, which takes its settings from the environment."""

import os
import re
import resource
import shutil
import socket
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.resources import files
from subprocess import DEVNULL, Popen

from kernelserve_api.errors import InvalidRequest
from kernelserve_service.http.siblings import Sibling
from kernelserve_service.settings import Settings

_LONGEST_TIMEOUT_S = 24 * 86_400  # that HAProxy can count
_FEWEST_CONNECTIONS = 2000  # At its limit HAProxy closes no idle one, and new callers wait.
_REFUSAL_S = 10  # for a replica's own word on a slow caller to come first


def find() -> str:
    # Debian keeps it where only root's PATH looks.
    if program := shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin"):
        return program
    raise InvalidRequest(
        "serving several devices needs HAProxy 2.6 or newer, and it is not on PATH: install it "
        "with `sudo apt-get install haproxy` or `sudo dnf install haproxy`, or name one device"
    )


def configuration(count: int) -> str:
    """The file has lines for eight replicas. Any more get a copy of the last one's."""
    text = files(__package__).joinpath("haproxy.cfg").read_text()
    return re.sub(
        r"(?s)\.if defined\(REPLICA_7\).*?\.endif\n",
        lambda last: "".join(last[0].replace("7", str(n)) for n in range(7, max(count, 8))),
        text,
    )


@contextmanager
def launcher(
    program: str,
    settings: Settings,
    replicas: Sequence[tuple[Sibling, str]],
    listeners: tuple[socket.socket, socket.socket],
    log: int,
) -> Iterator[Callable[..., Popen[bytes]]]:
    """`replicas` come with their devices. `listeners` are the port and a Unix socket."""
    port, unix = passed = [listener.fileno() for listener in listeners]
    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    connections = max(settings.max_connections * len(replicas), _FEWEST_CONNECTIONS)
    variables = {
        "LISTEN": f"fd@{port}",
        "UNIX_SOCKET": f"fd@{unix}",
        "LOG_LEVEL": "emerg",  # The replicas log each request, and trouble goes to stderr.
        # Each takes two files, and a quarter is left for the threads and the checks.
        "MAX_CONNECTIONS": str(min(connections, open_files * 3 // 8)),
        "CALLER_TIMEOUT": f"{min(settings.body_timeout_s + _REFUSAL_S, _LONGEST_TIMEOUT_S):.0f}s",
        "REPLICA_TIMEOUT": f"{_LONGEST_TIMEOUT_S}s",  # A replica that hangs ends by itself.
    }
    # No others, which might mean something to the configuration, as CERTIFICATE does.
    variables |= {name: os.environ.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH")}
    for number, (replica, device) in enumerate(replicas):
        variables |= {f"REPLICA_{number}": f"unix@{replica.socket}", f"DEVICE_{number}": device}

    with ExitStack() as stack:

        def in_memory(content: bytes) -> str:
            """So that not even SIGKILL leaves a copy of the private key."""
            file = stack.enter_context(open(os.memfd_create("haproxy"), "wb", buffering=0))
            file.write(content)
            passed.append(file.fileno())
            return f"/proc/self/fd/{file.fileno()}"

        if pems := [path for path in (settings.ssl_certfile, settings.ssl_keyfile) if path]:
            texts = (path.read_bytes().removeprefix(BOM_UTF8) for path in pems)
            variables["CERTIFICATE"] = in_memory(b"\n".join(texts))
        command = [program, "-db", "-f", in_memory(configuration(len(replicas)).encode())]
        yield lambda preexec_fn: Popen(
            command,
            env=variables,
            pass_fds=passed,
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=log,
            start_new_session=True,  # To HAProxy, Ctrl-C would mean dropping every connection.
            preexec_fn=preexec_fn,
        )
