"""Admission: a bound on the requests in progress, and on the memory that they hold.

Only the event loop calls this module, so it needs no locks.
"""

from kernelserve_api.errors import Unavailable
from kernelserve_service.settings import Settings


class Admission:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.requests = 0
        self.nbytes = 0

    def admit(self) -> "Ticket":
        if self.requests >= self.settings.max_queue:
            raise Unavailable(
                f"{self.requests} requests are in progress, the most that --max-queue allows",
                code="busy",
            )
        self.requests += 1
        return Ticket(self)


class Ticket:
    """One request's place, and its share of the memory budget."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._nbytes = 0

    def reserve(self, nbytes: int) -> None:
        """Claim memory before allocating it."""
        admission, settings = self._admission, self._admission.settings
        # What could never fit is not "busy": trying again would not help.
        settings.check("max_inflight_bytes", self._nbytes + nbytes, "the request needs {} bytes")
        if admission.nbytes + nbytes > settings.max_inflight_bytes:
            raise Unavailable(
                f"the request needs {nbytes:,} more bytes, and {admission.nbytes:,} of "
                f"{settings.max_inflight_bytes:,} are in use (--max-inflight-bytes)",
                code="busy",
            )
        self._nbytes += nbytes
        admission.nbytes += nbytes

    def give_back(self, nbytes: int) -> None:
        self._nbytes -= nbytes
        self._admission.nbytes -= nbytes

    def release(self) -> None:
        self._admission.requests -= 1
        self.give_back(self._nbytes)
