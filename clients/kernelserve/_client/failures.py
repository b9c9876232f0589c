"""What a failed attempt means to the caller, and whether to try again."""

import random
from typing import Generic, TypeVar

import httpx
from pydantic_core import from_json

from kernelserve._client.calls import Answer, ApiCall
from kernelserve_api.errors import KernelServeError, Unavailable, brief, error_from_json

T = TypeVar("T")

DEFAULT_RETRIES = 4
FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 10.0

_CODE_OF_FOREIGN_STATUS = {502: "no_connection", 503: "not_ready", 504: "timeout"}


class Attempts(Generic[T]):
    """One call's attempts. After a failure, it gives the pause before the next one, or raises."""

    def __init__(self, call: ApiCall[T], url: str, retries: int) -> None:
        self._call, self._url, self._retries = call, url, retries
        self._failed = 0

    def parse(self, answer: Answer) -> T:
        try:
            return self._call.parse(answer)
        except (ValueError, KeyError, TypeError, AttributeError, KernelServeError) as error:
            start = bytes(answer.body[:48])
            message = f"{self._url} did not answer as kernelserve does: it sent {start!r}"
            raise KernelServeError(
                message, code="unexpected_reply", status=answer.status
            ) from error

    def after_error(self, error: httpx.HTTPError) -> float:
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
            what, code, may_retry = f"cannot connect to {self._url}", "no_connection", True
        elif isinstance(error, httpx.TimeoutException):  # the caller has said how long it will wait
            what, code, may_retry = f"{self._url} timed out", "timeout", False
        else:
            what, code = f"lost the connection to {self._url}", "no_connection"
            may_retry = not self._call.creates_tensor
        failure = Unavailable(f"{what}: {str(error) or type(error).__name__}", code=code)
        failure.__cause__ = error
        return self._pause(failure, may_retry)

    def after_refusal(self, answer: Answer) -> float:
        status = answer.status
        # A balancer's 502 says that its replica went away, perhaps after doing the work.
        may_retry = status == 503 or (status == 502 and not self._call.creates_tensor)
        asked = answer.headers.get(b"retry-after", b"")
        at_least = float(asked) if asked.isdigit() else 0
        return self._pause(self._refusal(status, bytes(answer.body)), may_retry, at_least)

    def _pause(self, failure: KernelServeError, may_retry: bool, at_least: float = 0) -> float:
        if not may_retry or self._failed >= self._retries:
            raise failure
        backoff = FIRST_BACKOFF_S * 2.0 ** min(self._failed, 16)
        self._failed += 1
        # The jitter keeps callers that were refused together from returning together.
        return min(max(backoff, at_least), MAX_BACKOFF_S) * random.uniform(1, 1.25)

    def _refusal(self, status: int, body: bytes) -> KernelServeError:
        try:
            fields = from_json(body)
        except ValueError:
            fields = None
        if not isinstance(fields, dict) or "error" not in fields:  # a proxy's, or another server's
            text = " ".join(body[:1024].decode(errors="replace").split())
            fields = {
                "error": f"{self._url} answered {status}: {brief(text)}",
                "code": _CODE_OF_FOREIGN_STATUS.get(status, "unexpected_reply"),
            }
        return error_from_json(fields, status)
