"""What a failed attempt means to the caller, and whether to try again."""

import random
import re
import secrets
from collections.abc import Callable
from typing import Generic, Self, TypeVar

import httpx
from pydantic_core import from_json

from kernelserve._client.calls import Answer, ApiCall
from kernelserve_api.errors import KernelServeError, Unavailable, brief, error_from_json

T = TypeVar("T")

DEFAULT_RETRIES = 4
FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 10.0

MAX_LOSSES = 2
"""A replica that ends during a call may have been ended by it, and so might every other one."""

_CODE_OF_FOREIGN_STATUS = {502: "no_connection", 503: "not_ready", 504: "timeout"}
_MISREADINGS = ValueError, KeyError, TypeError, AttributeError, OverflowError, KernelServeError
_DEVICE_TIME = re.compile(rb"\b(transfer|kernel);")


class Attempts(Generic[T]):
    """One call's attempts. After a failure, it gives the pause before the next one, or raises.

    An attempt that may have kept a tensor, and does not return it, is passed to `abandon`.
    """

    def __init__(
        self, call: ApiCall[T], url: str, retries: int, abandon: Callable[[str, str | None], None]
    ) -> None:
        self._call, self._url, self._retries, self._abandon = call, url, retries, abandon
        self._failed = self._lost = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self._give_up()

    def start(self) -> ApiCall[T]:
        if self._call.creates_tensor:
            self._call.id = secrets.token_hex(16)
        return self._call

    def parse(self, answer: Answer) -> T:
        try:
            return self._call.parse(answer)
        except _MISREADINGS as error:
            start = bytes(answer.body[:48])
            message = f"{self._url} did not answer as kernelserve does: it sent {start!r}"
            raise KernelServeError(
                message, code="unexpected_reply", status=answer.status
            ) from error

    def after_error(self, error: httpx.HTTPError) -> float:
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
            what, code, may_retry = f"cannot connect to {self._url}", "no_connection", True
            self._call.id = None  # nothing was sent
        elif isinstance(error, httpx.TimeoutException):  # the caller has said how long it will wait
            what, code, may_retry = f"{self._url} timed out", "timeout", False
        else:
            what, code = f"lost the connection to {self._url}", "no_connection"
            may_retry = self._survives_loss()
        failure = Unavailable(f"{what}: {str(error) or type(error).__name__}", code=code)
        failure.__cause__ = error
        return self._pause(failure, may_retry)

    def after_refusal(self, answer: Answer) -> float:
        status, self._call.refused_by = answer.status, answer.replica
        failure = self._refusal(status, bytes(answer.body))
        may_retry = status in (502, 503)
        if may_retry and _is_loss(failure, answer):
            may_retry = self._survives_loss()
        asked = answer.headers.get(b"retry-after", b"")
        at_least = float(asked) if asked.isdigit() else 0
        return self._pause(failure, may_retry, at_least)

    def _survives_loss(self) -> bool:
        self._lost += 1
        return self._lost < MAX_LOSSES

    def _give_up(self) -> None:
        call_id, self._call.id = self._call.id, None
        if call_id is not None:
            self._abandon(call_id, self._call.replica)

    def _pause(self, failure: KernelServeError, may_retry: bool, at_least: float = 0) -> float:
        self._give_up()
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
        elif fields.get("code") != "replica_lost":
            self._call.id = None  # the service refused the call, so it kept nothing
        return error_from_json(fields, status)


def _is_loss(failure: KernelServeError, answer: Answer) -> bool:
    """Whether a replica ended, or its device failed, while it had the call."""
    if failure.code == "not_ready":
        return bool(_DEVICE_TIME.search(answer.headers.get(b"server-timing", b"")))
    return answer.status == 502 or failure.code == "replica_lost"
