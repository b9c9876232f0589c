"""Admission: how many jobs the node takes on, and the memory that they may hold.

When the node is full, two things keep some callers from shutting the others out. Small jobs have
a margin beyond both limits. And a job whose caller has fallen behind, with its body or its reply,
gives way to one that needs its room.
"""

from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager

from kernelserve_api.errors import Unavailable
from kernelserve_service.node.job import Job
from kernelserve_service.node.transfer import Transfer
from kernelserve_service.settings import Settings

SMALL_JOB_BYTES = 4 << 20


class Admission:
    """Only the event loop calls it, so it needs no locks."""

    def __init__(self, settings: Settings, check_ready: Callable[[], None]) -> None:
        self._settings, self._check_ready = settings, check_ready
        self._places, self._budget = settings.max_queue, settings.max_inflight_bytes
        self._margin_places, self._margin_bytes = self._places // 8, self._budget // 16
        self._jobs: set[Job] = set()
        self._guests: set[Job] = set()  # those that only the margin let in
        self._transfers: dict[Job, Transfer] = {}  # the oldest first
        self.claimed_bytes = 0
        self.lent_bytes = 0
        """The part of that which is callers' shared memory, and no job's."""

    @property
    def admitted_jobs(self) -> int:
        return len(self._jobs)

    def check(self, job: Job, nbytes: int) -> None:
        """Refuse now what `claim` would refuse, but take nothing."""
        if not self._has_room_to_spare(job, nbytes):
            self._who_must_go(job, nbytes)

    def claim(self, job: Job, nbytes: int) -> None:
        """Count memory before it is allocated. A job's first claim also admits it."""
        if not self._has_room_to_spare(job, nbytes):
            self._make_room(job, nbytes)
        elif job in self._guests:
            self._guests.remove(job)
        self._jobs.add(job)
        job.is_admitted = True
        job.claimed_bytes += nbytes
        self.claimed_bytes += nbytes

    def lend(self, nbytes: int) -> None:
        """Count shared memory, or take it back. Idle callers hold it, so it gets only half."""
        free = min(self._budget // 2 - self.lent_bytes, self._budget - self.claimed_bytes)
        if nbytes > max(free, 0):
            raise Unavailable(f"there is no room for {nbytes:,} bytes (--max-inflight-bytes)")
        self.lent_bytes += nbytes
        self.claimed_bytes += nbytes

    def expect_long_stay(self, job: Job) -> None:
        """However little memory it needs, such a job may not keep small ones from the margin."""
        job.is_large = True
        if job in self._guests:
            self.claim(job, 0)

    @contextmanager
    def claiming(self, job: Job, nbytes: int) -> Iterator[None]:
        """Claim memory that only the block needs."""
        self.claim(job, nbytes)
        try:
            yield
        finally:
            job.claimed_bytes -= nbytes
            self.claimed_bytes -= nbytes

    @asynccontextmanager
    async def transferring(
        self, job: Job, moved_bytes: Callable[[], int] | None, deadline: float
    ) -> AsyncIterator[None]:
        """For a block that waits only for the job's caller, and may be cancelled at any time.

        It raises `TimeoutError` at the deadline, and `Unavailable` if the job had to give way.
        """
        transfer = Transfer(job, moved_bytes, deadline, self._settings.body_timeout_s)
        self._transfers[job] = transfer
        try:
            async with transfer.timeout:
                yield
        except TimeoutError:
            if not transfer.is_cut_off:
                raise
        finally:
            self._transfers.pop(job, None)
            transfer.close()
        if transfer.is_cut_off:
            raise Unavailable(
                "the body was arriving too slowly, and another request needed its room "
                "(--max-queue, --max-inflight-bytes)"
            )

    def dismiss(self, job: Job) -> None:
        self._jobs.discard(job)
        self._guests.discard(job)
        self.claimed_bytes -= job.claimed_bytes
        job.is_admitted, job.claimed_bytes = False, 0

    def _has_room_to_spare(self, job: Job, nbytes: int) -> bool:
        if not job.is_admitted:
            self._check_ready()
        if job.claimed_bytes + nbytes > SMALL_JOB_BYTES:
            job.is_large = True
        return len(self._jobs) < self._places and self.claimed_bytes + nbytes <= self._budget

    def _make_room(self, job: Job, nbytes: int) -> None:
        for other in self._who_must_go(job, nbytes):
            self._transfers.pop(other).cut_off()
            self.dismiss(other)
        has_place = self._has_place(job, len(self._jobs) - job.is_admitted)
        if has_place and self.claimed_bytes + nbytes <= self._budget:
            self._guests.discard(job)
        else:
            self._guests.add(job)

    def _has_place(self, job: Job, others: int) -> bool:
        return others < self._places or (job.is_admitted and job not in self._guests)

    def _who_must_go(self, job: Job, nbytes: int) -> list[Job]:
        """The jobs that must give way for this claim. It raises if they would not be enough."""
        # What could never fit is not "busy": trying again would not help.
        total = job.claimed_bytes + nbytes
        self._settings.check("max_inflight_bytes", total, "the request needs {} bytes")
        others = self._jobs - {job}
        waiting = [other for other in self._transfers if other in others]
        behind = [other for other in waiting if self._transfers[other].is_behind]
        # The margin is only of use if it turns over, so a guest's caller gets no patience.
        guests = [] if job.is_large else [other for other in waiting if other in self._guests]
        spare = dict.fromkeys(sorted(behind, key=lambda other: -other.claimed_bytes) + guests)
        staying = others - spare.keys()
        if shortage := self._shortage(job, nbytes, staying):
            raise Unavailable(shortage)
        going: list[Job] = []
        for other in spare:
            if not self._shortage(job, nbytes, others):
                break
            others.remove(other)
            going.append(other)
        return going

    def _shortage(self, job: Job, nbytes: int, others: Collection[Job]) -> str | None:
        """Why a claim does not fit beside these jobs, within the limits or in the margin."""
        small = [
            other.claimed_bytes
            for other in others
            if other in self._guests or not (other.is_large or other in self._transfers)
        ]
        in_margin = not job.is_large and len(small) < self._margin_places
        if not (in_margin or self._has_place(job, len(others))):
            return f"{len(others)} requests are in progress, the most that --max-queue allows"
        budget = self._budget
        used = self.lent_bytes + job.claimed_bytes + sum(other.claimed_bytes for other in others)
        small_bytes = job.claimed_bytes + nbytes + sum(small)
        if used + nbytes > budget and (job.is_large or small_bytes > self._margin_bytes):
            return (
                f"the request needs {nbytes:,} more bytes, and {used:,} of {budget:,} are in use "
                "(--max-inflight-bytes)"
            )
        return None
