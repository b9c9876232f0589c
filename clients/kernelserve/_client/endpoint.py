"""Where the service is, and how a call becomes a request to it."""

import os
import re
from collections.abc import AsyncIterator, Iterator
from copy import copy
from functools import lru_cache, partial
from numbers import Real
from typing import Any, Self

import httpx

from kernelserve._client.calls import CALL_HEADER, REPLICA_HEADER, ApiCall
from kernelserve._client.proxies import proxy_for
from kernelserve._client.transfers import Upload
from kernelserve._transport.round_trip import Head
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.formats import shared
from kernelserve_api.private import PrivateUrl

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_TIMEOUT_S = 300.0
CONNECT_TIMEOUT_S = 5.0

# The balancer keeps a connection open only for a caller that sends one.
_USER_AGENT = (b"User-Agent", b"kernelserve")

_SHARED_HEADER = shared.HEADER.encode()
_UNIX = "unix://"

_Headers = tuple[tuple[bytes, bytes], ...]


class Endpoint:
    def __init__(
        self,
        url: str | httpx.URL | None,
        token: str | None,
        timeout: float | httpx.Timeout | None,
        replica: str | None = None,
    ) -> None:
        text = str(url or os.environ.get("KERNELSERVE_URL") or DEFAULT_URL).strip()
        self.socket_path = path = _socket_path(text)
        self._base = _base_url("localhost" if path else text)
        self._prefix = str(self._base).rstrip("/")
        self.url = text if path else str(self._base.copy_with(userinfo=b"")).rstrip("/")
        """With no password, so that it may stand in messages."""
        self.proxy = None if path or isinstance(url, PrivateUrl) else proxy_for(self._base)
        self._set_timeout(timeout)
        self._authorization = _authorization(token)
        self._replica = _replica(replica)

    @property
    def is_direct(self) -> bool:
        """Whether the direct transports can serve: plain HTTP, with nothing in between."""
        base = self._base
        return os.name == "posix" and base.scheme == "http" and not (base.userinfo or self.proxy)

    def with_timeout(self, seconds: float) -> Self:
        other = copy(self)
        other._set_timeout(seconds)
        return other

    def _set_timeout(self, timeout: object) -> None:
        self.timeout = _timeout(timeout)
        self._head = lru_cache(maxsize=64)(partial(_make_head, self._prefix, self.timeout))

    def direct_head(self, call: ApiCall[Any], upload: Upload) -> Head:
        head = self._head(call.method, call.path, self._headers(call, upload))
        # Each attempt's id is new, so it stays out of the cached heads.
        return head if call.id is None else head.with_header(CALL_HEADER, call.id)

    def stock_request(
        self,
        http: httpx.Client | httpx.AsyncClient,
        call: ApiCall[Any],
        upload: Upload,
        content: Iterator[bytes] | AsyncIterator[bytes],
    ) -> httpx.Request:
        """Built by the httpx client, so that its own headers and timeouts apply."""
        if http.is_closed:
            raise InvalidRequest("http_client is closed", field="http_client")
        request = http.build_request(
            call.method,
            self._prefix + call.path,
            headers=self._headers(call, upload),
            content=None if call.body is None else content,
        )
        if call.id is not None:
            request.headers[CALL_HEADER] = call.id
        return request

    def _headers(self, call: ApiCall[Any], upload: Upload) -> _Headers:
        headers = [(b"Accept", call.accept.encode()), *self._authorization]
        if call.body is not None:
            headers.append((b"Content-Type", call.body.format.encode()))
            headers.append((b"Content-Length", b"%d" % upload.size))
        if replica := call.replica or self._replica:
            headers.append((REPLICA_HEADER, replica.encode()))
        if call.shared is not None:
            headers.append((_SHARED_HEADER, call.shared.encode()))
        return tuple(headers)


def _make_head(
    prefix: str, timeout: httpx.Timeout, method: str, path: str, headers: _Headers
) -> Head:
    """This would be a large part of a small call's time, so `Endpoint` caches the result."""
    return Head.of(method, httpx.URL(prefix + path), (_USER_AGENT, *headers), timeout)


def _socket_path(url: str) -> str | None:
    if not url.startswith(_UNIX):
        return None
    if url == _UNIX or "\0" in url or os.name != "posix":
        message = f"url: expected a socket's path, as in unix:///run/ks.sock, got {brief(url)}"
        raise InvalidRequest(message, field="url")
    return os.path.abspath(os.path.expanduser(url.removeprefix(_UNIX)))


def _base_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        is_valid = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 65536
    except (httpx.InvalidURL, ValueError) as error:
        raise InvalidRequest(f"url: {error}", field="url") from None
    if not is_valid or url.query or url.fragment:
        shown = brief(text.rpartition("@")[2])
        raise InvalidRequest(f"url: expected one like {DEFAULT_URL}, got {shown}", field="url")
    return url


def _timeout(timeout: object) -> httpx.Timeout:
    if isinstance(timeout, httpx.Timeout):
        return timeout
    if timeout is None or (isinstance(timeout, Real) and float(timeout) > 0):
        seconds = None if timeout is None or float(timeout) > 1e6 else float(timeout)
        return httpx.Timeout(seconds, connect=min(seconds or CONNECT_TIMEOUT_S, CONNECT_TIMEOUT_S))
    message = f"timeout: expected seconds or None, got {brief(timeout)}"
    raise InvalidRequest(message, field="timeout")


def _replica(name: object) -> str | None:
    if name is None or (isinstance(name, str) and re.fullmatch(r"[!-~]+", name)):
        return name
    message = f"replica: expected a name from replicas(), got {brief(name)}"
    raise InvalidRequest(message, field="replica")


def _authorization(token: str | None) -> list[tuple[bytes, bytes]]:
    if token is None:
        token = os.environ.get("KERNELSERVE_TOKEN", "")
    if not isinstance(token, str) or not token.strip().isprintable():
        raise InvalidRequest("token: expected one line of printable text", field="token")
    return [(b"Authorization", b"Bearer " + token.strip().encode())] if token.strip() else []
