"""How a client reaches its service: arguments, the environment, proxies and TLS."""

import os
import shutil
import ssl
import subprocess

import httpx
import numpy as np
import pytest

from kernelserve import Client, InvalidRequest, Unavailable
from tests.service.sdk.scripted import echo

X = np.arange(4.0)


@pytest.fixture
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def test_a_proxy_in_the_environment_is_used(serve, monkeypatch):
    proxy, service = serve(echo), serve(echo)
    monkeypatch.setenv("http_proxy", proxy.url)
    for bypassed in ("", "127.0.0.1"):
        monkeypatch.setenv("no_proxy", bypassed)
        monkeypatch.setenv("NO_PROXY", bypassed)
        with Client(service.url + "/prefix/") as ks:
            ks.softmax(X)
    assert [request.target for request in proxy.requests] == [f"{service.url}/prefix/v1/softmax"]
    assert [request.target for request in service.requests] == ["/prefix/v1/softmax"]


@pytest.mark.parametrize(
    ("bypassed", "is_proxied"),
    [
        ("fd00::/8, 10.0.0.0/8, [::1], ::, a:b:c", True),
        ("fd00::/8, 127.0.0.0/8", False),
        ("example.test,*", False),
        ("http://127.0.0.1", False),
        ("all://*.0.0.1", False),
        ("https://127.0.0.1, http://127.0.0.1:1, http://xn--, http://[", True),
    ],
)
@pytest.mark.parametrize("user", ["", "stock:httpx@"])
def test_what_no_proxy_may_hold(serve, no_proxies, monkeypatch, bypassed, is_proxied, user):
    proxy, service = serve(echo), serve(echo)
    monkeypatch.setenv("http_proxy", proxy.url.removeprefix("http://"))
    monkeypatch.setenv("ALL_PROXY", proxy.url.replace("http", "socks5"))
    monkeypatch.setenv("NO_PROXY", bypassed)
    with Client(service.url.replace("//", f"//{user}")) as ks:
        ks.softmax(X)
    assert (len(proxy.requests), len(service.requests)) == (is_proxied, not is_proxied)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_tls(serve, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    paths = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *paths], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    url = serve(echo, tls=tls).url
    with Client(url, retries=0) as ks, pytest.raises(Unavailable, match="certificate"):
        ks.softmax(X)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with Client(url) as ks:
        x = np.arange(100_000.0)
        np.testing.assert_array_equal(ks.softmax(x), x)


def test_an_injected_client_keeps_its_settings_and_stays_open(serve):
    server = serve(echo)
    with httpx.Client(base_url=server.url, headers={"x-team": "a"}, trust_env=False) as http:
        with Client(http_client=http) as ks:
            np.testing.assert_array_equal(ks.softmax(X), X)
        assert not http.is_closed
    assert server.requests[0].headers["x-team"] == "a"
    with pytest.raises(InvalidRequest, match="closed"):
        ks.softmax(X)


def test_settings_come_from_the_environment(serve, monkeypatch):
    server = serve(echo)
    monkeypatch.setenv("KERNELSERVE_URL", server.url)
    monkeypatch.setenv("KERNELSERVE_TOKEN", "secret\n")
    with Client() as ks:
        ks.softmax(X)
        assert "secret" not in repr(ks)
    assert server.requests[0].headers["authorization"] == "Bearer secret"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("url", "ftp://localhost"),
        ("url", "localhost:port"),
        ("token", "a\r\nb"),
        ("timeout", -1),
        ("retries", -1),
        ("progress", True),
        ("http_client", httpx.AsyncClient(verify=False)),
    ],
)
def test_bad_settings(field, value):
    with pytest.raises(InvalidRequest) as refusal:
        Client(**{field: value})
    assert refusal.value.field == field
