"""Plain HTTP, with no SDK in the way."""

import http.client
import io
import json
import socket
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

JSON = "application/json"
NPY = "application/x-npy"
SAFETENSORS = "application/x-safetensors"

SUM = {"x": [1, 2, 3], "op": "sum"}
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_shared = httpx.Client(timeout=60, trust_env=False)
get, post, request, stream = _shared.get, _shared.post, _shared.request, _shared.stream


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def from_npy(content):
    return np.load(io.BytesIO(content))


def broadcast(*shape, dtype="float32"):
    """A few bytes of JSON that describe a tensor of ones, of any size."""
    return {"dtype": dtype, "data": [1], "view": [{"broadcast": shape}]}


def strict_json(content):
    def refuse(token):
        raise AssertionError(f"{token} is not JSON")

    return json.loads(content, parse_constant=refuse)


def data(reply, name="y"):
    assert reply.status_code == 200, reply.text
    return strict_json(reply.content)["outputs"][name]["data"]


def assert_error(reply, status, code, *words):
    assert reply.status_code == status, reply.text
    assert reply.headers["content-type"] == JSON
    body = strict_json(reply.content)
    assert {"error", "code"} <= body.keys() <= {"error", "code", "field", "step"}
    assert body["code"] == code
    for word in words:
        assert word in body["error"]
    return body


def assert_serves(server):
    assert data(post(f"{server.url}/v1/reduce", json=SUM)) == [6]


def metric(server, name, **labels):
    """The total of a series over the samples that have these labels."""
    families = text_string_to_metric_families(get(f"{server.url}/metrics").text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"kernelserve_{name}" and labels.items() <= sample.labels.items()
    )


def eventually(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def in_progress(server, count):
    eventually(lambda: metric(server, "requests_in_progress") == count)


def children(parent, word):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_child = f"PPid:\t{parent}\n" in (process / "status").read_text()
            if is_child and word in (process / "cmdline").read_bytes():
                found.append(int(process.name))
    return found


def is_running(pid):
    with suppress(OSError):
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


def head(path, length=None, **headers):
    fields = {"host": "localhost", "content_length": length, **headers}
    lines = [f"{k.replace('_', '-')}: {v}\r\n" for k, v in fields.items() if v is not None]
    return f"POST {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


def whole(path, body, **headers):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head(path, len(content), **headers) + content


class Wire:
    """One connection, on which a test decides what is sent and when."""

    def __init__(self, server, first=b"", tls=None):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall
        self.send(first)

    def reply(self):
        status = int(self.file.readline().split()[1])
        headers = http.client.parse_headers(self.file)
        content = self.file.read(int(headers.get("content-length", 0)))
        return httpx.Response(status, headers=headers.items(), content=content)

    def close(self):
        self.file.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
