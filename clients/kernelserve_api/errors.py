"""One tree of errors, raised by the service and raised again by the SDK."""

import reprlib
from typing import Any, ClassVar, Self


class KernelServeError(Exception):
    """Any failure. `code` is its stable name, and `status` is None where no reply came."""

    default_code: ClassVar[str] = "internal_error"

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        status: int | None = None,
        field: str | None = None,
        step: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.default_code
        self.status = status
        self.field = field
        self.step = step

    def in_step(self, step: str) -> Self:
        """The same error, blamed on a step of a batch."""
        message = f"step {step!r}: {self.message}"
        return type(self)(message, code=self.code, status=self.status, field=self.field, step=step)

    def to_json(self) -> dict[str, str]:
        """The body of the reply that reports this error."""
        body = {"error": self.message, "code": self.code, "field": self.field, "step": self.step}
        return {key: value for key, value in body.items() if value is not None}


class InvalidRequest(KernelServeError, ValueError):
    """The request cannot be read, or breaks a rule."""

    default_code = "invalid_request"


class Unauthorized(KernelServeError):
    """The token is missing or wrong, or the service does not allow this caller or this call."""

    default_code = "unauthorized"


class NotFound(KernelServeError):
    """The tensor was freed, has expired, or lives on another replica."""

    default_code = "not_found"


class LimitExceeded(KernelServeError):
    """The request or its result is larger than the service allows."""

    default_code = "limit_exceeded"


class Unavailable(KernelServeError):
    """The service is busy, not ready, or cannot be reached."""

    default_code = "busy"


class OutOfMemory(KernelServeError):
    """The device or its store of tensors is full."""

    default_code = "out_of_memory"


class DeviceError(KernelServeError):
    """A kernel failed to compile or to run."""

    default_code = "device_error"


STATUS_OF_CODE = {
    "unreadable_body": 400,
    "unsupported_format": 415,
    "invalid_request": 422,
    "kernel_compile_error": 422,
    "kernel_launch_error": 422,
    "kernel_fault": 422,
    "kernel_timeout": 422,
    "unauthorized": 401,
    "kernels_disabled": 403,
    "forbidden_origin": 403,
    "not_found": 404,
    "not_prepared": 404,
    "not_shared": 409,
    "wrong_replica": 421,
    "limit_exceeded": 413,
    "busy": 503,
    "not_ready": 503,
    "out_of_memory": 507,
    "compile_failed": 500,
    "device_error": 500,
    "internal_error": 500,
}

_CLASS_OF_STATUS: dict[int, type[KernelServeError]] = {
    **dict.fromkeys((400, 405, 406, 409, 415, 422), InvalidRequest),
    **dict.fromkeys((401, 403), Unauthorized),
    **dict.fromkeys((404, 421), NotFound),
    **dict.fromkeys((408, 413), LimitExceeded),
    **dict.fromkeys((502, 503, 504), Unavailable),
    507: OutOfMemory,
    500: DeviceError,
}


def error_from_json(body: dict[str, Any], status: int) -> KernelServeError:
    """The error that a reply reports. Its code picks the class, as a stream's status is 200."""
    code = body.get("code")
    kind = _CLASS_OF_STATUS.get(STATUS_OF_CODE.get(str(code), status), KernelServeError)
    return kind(
        str(body["error"]), code=code, status=status, field=body.get("field"), step=body.get("step")
    )


def unreadable(message: str) -> InvalidRequest:
    return InvalidRequest(message, code="unreadable_body")


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 2
        self.maxlist = self.maxtuple = 12
        self.maxstring = self.maxother = 72

    def repr_int(self, x: int, level: int) -> str:
        bits = x.bit_length()
        return repr(x) if bits <= 128 else f"an integer of {bits} bits"


brief = _Brief().repr
"""A caller's value as it is quoted in a message: short and printable, whatever was sent."""
