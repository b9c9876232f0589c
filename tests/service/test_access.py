"""Tokens and TLS."""

import re
import shutil
import ssl
import subprocess

import httpx
import numpy as np
import pytest

from kernelserve import Client, Unauthorized
from kernelserve_service.http.routes import ROUTES
from tests.servers import Server
from tests.service.support import (
    GIB,
    MIB,
    SUM,
    Wire,
    assert_error,
    data,
    eventually,
    from_npy,
    get,
    head,
    npy,
    post,
    request,
)

TOKEN = "s3cret-t0ken"
HEALTH = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}
EVERY_ROUTE = [(method, route.path) for route in ROUTES for method in route.methods]
EVERY_ROUTE += [("GET", path) for path in ("/docs", "/openapi.json", "/healthz/", "/nowhere")]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, cache_dir):
    file = tmp_path_factory.mktemp("secret") / "token"
    file.write_bytes(f"{TOKEN}\r\n".encode("utf-8-sig"))
    with Server(device="cpu", cache_dir=cache_dir, token_file=file, log_level="debug") as server:
        yield server


@pytest.mark.parametrize(("method", "path"), EVERY_ROUTE)
def test_every_route_but_health_needs_the_token(guarded, method, path):
    url = guarded.url + re.sub(r"\{\w+\}", "reduce", path)
    reply = request(method, url)
    if path in HEALTH:
        assert reply.status_code == 200
    else:
        assert_error(reply, 401, "unauthorized")
        assert reply.headers["www-authenticate"] == "Bearer"
        assert request(method, url, headers={"authorization": f"Bearer {TOKEN}"}).status_code != 401
    assert "kernelserve-replica" not in reply.headers


@pytest.mark.parametrize(
    "given",
    [TOKEN, f"Basic {TOKEN}", "Bearer", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", "Bearer é"],
)
def test_near_misses_are_refused(guarded, given):
    reply = get(f"{guarded.url}/v1/device", headers={"authorization": given.encode()})
    assert_error(reply, 401, "unauthorized")


def test_the_token_is_checked_before_the_size_and_the_body(guarded):
    with Wire(guarded, head("/v1/reduce", 100 * GIB)) as wire:
        assert_error(wire.reply(), 401, "unauthorized")
    with Client(guarded.url, token="wrong") as ks, pytest.raises(Unauthorized):
        ks.put(np.zeros(32 * MIB, np.uint8))


def test_the_token_is_never_logged(guarded):
    headers = {"authorization": f"bearer {TOKEN}", "x-request-id": "with-token"}
    assert data(post(f"{guarded.url}/v1/reduce", json=SUM, headers=headers)) == [6]
    eventually(lambda: "with-token" in guarded.log)
    assert TOKEN[:-1] not in guarded.log
    assert "$TOKEN" in guarded.log  # in the curl line


def test_openapi_says_which_routes_need_the_token(guarded):
    reply = get(f"{guarded.url}/openapi.json", headers={"authorization": f"Bearer {TOKEN}"})
    paths = reply.json()["paths"]
    assert {path for path in paths for op in paths[path].values() if not op["security"]} == HEALTH


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls(start_server, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    server = start_server(ssl_certfile=certificate, ssl_keyfile=key, max_body_bytes="16MiB")
    assert server.url.startswith("https://")
    x = np.random.default_rng(0).random(2 * MIB, np.float32)
    context = ssl.create_default_context(cafile=certificate)
    with httpx.Client(base_url=server.url, verify=context, timeout=60, trust_env=False) as client:
        reply = client.post("/v1/map?steps=neg", content=npy(x))
        assert np.array_equal(from_npy(reply.content), -x)
        assert_error(client.post("/v1/tensors", content=npy(x) * 3), 413, "limit_exceeded")
