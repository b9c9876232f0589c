"""Tensors that stay on the device between requests.

The store holds references only. A job holds its own, so a tensor can be freed, or expire, while a
job reads it.

A caller whose reply was lost knows no ids. So it may give its call an id of its own beforehand, and
abandon the call by that.
"""

import asyncio
import hashlib
import secrets
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple, TypeVar

from kernelserve_api.errors import InvalidRequest, NotFound, OutOfMemory
from kernelserve_api.replies import Residents, TensorGroup
from kernelserve_kernels.engine.run import DeviceTensor

K = TypeVar("K")
V = TypeVar("V")

_REMEMBERED_ENDINGS = 16_384
_PREFIX_BYTES = 4
_SECRET_BYTES = 16


@dataclass(eq=False)
class Upload:
    """A tensor that arrives in parts. The rest of its memory may hold another caller's values."""

    tensor: DeviceTensor
    patience_s: float
    """How long it waits for its next part."""
    filled_bytes: int = 0
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_complete(self) -> bool:
        return self.filled_bytes == self.tensor.nbytes


class _Stored(NamedTuple):
    tensor: DeviceTensor
    last_used: float
    call: bytes | None = None
    upload: Upload | None = None


class TensorStore:
    def __init__(
        self,
        *,
        max_bytes: int,
        max_tensors: int,
        ttl_s: float,
        clock: Callable[[], float],
    ) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0
        self._max_tensors = max_tensors
        self._ttl_s = ttl_s
        self._clock = clock
        self._prefix = secrets.token_hex(_PREFIX_BYTES)  # tells this process's ids from others'
        self._entries: OrderedDict[str, _Stored] = OrderedDict()  # least recently used first
        self._endings: OrderedDict[str, str] = OrderedDict()
        self._awaited: OrderedDict[str, float] = OrderedDict()  # when each next part is due
        self._kept_by: dict[bytes, set[str]] = {}
        self._abandoned: OrderedDict[bytes, None] = OrderedDict()
        self._reserved_bytes = 0
        self._reserved_tensors = 0
        self._lock = threading.RLock()  # long batches and the watchdog use other threads

    def __len__(self) -> int:
        return len(self._entries)

    @contextmanager
    def reserve(self, sizes: Collection[int]) -> Iterator[None]:
        """Hold room for tensors that do not exist yet. `add` them before the block ends."""
        nbytes, count = sum(sizes), len(sizes)
        if count:
            self._check_room(nbytes, count)
        self._reserved_bytes += nbytes
        self._reserved_tensors += count
        try:
            yield
        finally:
            self._reserved_bytes -= nbytes
            self._reserved_tensors -= count

    def add(self, tensor: DeviceTensor, upload: Upload | None = None) -> str:
        tensor_id = self._prefix + secrets.token_hex(_SECRET_BYTES)
        with self._lock:
            self._entries[tensor_id] = _Stored(tensor, self._clock(), None, upload)
            self.nbytes += tensor.nbytes
            self._await_part(tensor_id)
        return tensor_id

    def get(self, tensor_id: str) -> DeviceTensor:
        """The tensor, whose time to live starts again."""
        tensor, _, _, upload = self._use(tensor_id)
        if upload and not upload.is_complete:
            raise InvalidRequest(
                f"tensor {tensor_id!r} is still being uploaded: "
                f"{upload.filled_bytes:,} of its {tensor.nbytes:,} bytes have come"
            )
        return tensor

    def upload(self, tensor_id: str) -> Upload:
        if not (upload := self._use(tensor_id).upload):
            raise InvalidRequest(f"tensor {tensor_id!r} is not an upload, and takes no parts")
        return upload

    @contextmanager
    def receiving(self, tensor_id: str) -> Iterator[None]:
        """For as long as a part is on its way, the next one is not due.

        It holds no reference, or a stalled part would keep a freed tensor outside the quota.
        """
        with self._lock:
            self.upload(tensor_id)
            self._awaited.pop(tensor_id, None)
        try:
            yield
        finally:
            with self._lock:
                self._await_part(tensor_id)
        self._use(tensor_id)  # It may have been freed meanwhile.

    def free(self, tensor_id: str) -> None:
        with self._lock:
            self._use(tensor_id)
            self._remove(tensor_id, "was freed")

    def census(self) -> Residents:
        """It names no id, since an id is all that it takes to read or free a tensor."""
        with self._lock:
            self.expire()
            entries = list(self._entries.values())
        kinds = Counter((entry.tensor.dtype, entry.tensor.shape) for entry in entries)
        groups = [
            TensorGroup(
                dtype=dtype.value,
                shape=list(shape),
                count=count,
                bytes=count * prod(shape) * dtype.itemsize,
            )
            for (dtype, shape), count in kinds.items()
        ]
        groups.sort(key=lambda group: (-group["bytes"], group["dtype"], group["shape"]))
        return Residents(count=len(entries), bytes=sum(g["bytes"] for g in groups), tensors=groups)

    def attribute(self, tensor_ids: Iterable[str], call_id: str) -> None:
        """Note which call kept these tensors. If it has been abandoned already, free them."""
        call = _digest(call_id)
        with self._lock:
            for tensor_id in tensor_ids:
                if entry := self._entries.get(tensor_id):
                    self._entries[tensor_id] = entry._replace(call=call)
                    self._kept_by.setdefault(call, set()).add(tensor_id)
            if call in self._abandoned:
                self.abandon(call_id)

    def abandon(self, call_id: str) -> None:
        """Free what a call has kept. It may still be on its way, so the id is remembered."""
        call = _digest(call_id)
        with self._lock:
            _remember(self._abandoned, call, None)
            for tensor_id in list(self._kept_by.get(call, ())):
                self._remove(tensor_id, "was freed with the call that kept it")

    def expire(self) -> None:
        now = self._clock()
        oldest_alive = now - self._ttl_s
        with self._lock:
            while self._awaited:
                tensor_id, due = next(iter(self._awaited.items()))
                if due > now:
                    break
                self._remove(tensor_id, "was dropped: its next part was late (--body-timeout-s)")
            while self._entries:
                tensor_id, entry = next(iter(self._entries.items()))
                if entry.last_used > oldest_alive:
                    return
                self._remove(tensor_id, f"expired after {self._ttl_s:g} s unused (--tensor-ttl-s)")

    def _use(self, tensor_id: str) -> _Stored:
        with self._lock:
            self.expire()
            if tensor_id not in self._entries:
                raise NotFound(f"tensor {tensor_id[:64]!r} {self._why_missing(tensor_id)}")
            tensor, _, call, upload = self._entries.pop(tensor_id)
            self._entries[tensor_id] = entry = _Stored(tensor, self._clock(), call, upload)
        return entry

    def _await_part(self, tensor_id: str) -> None:
        self._awaited.pop(tensor_id, None)
        entry = self._entries.get(tensor_id)
        if entry and entry.upload and not entry.upload.is_complete:
            self._awaited[tensor_id] = self._clock() + entry.upload.patience_s

    def _check_room(self, nbytes: int, count: int) -> None:
        self.expire()
        used = self.nbytes + self._reserved_bytes
        if used + nbytes > self.max_bytes:
            raise OutOfMemory(
                f"keeping {nbytes:,} bytes would pass the quota of resident tensors: {used:,} of "
                f"{self.max_bytes:,} are in use (--max-resident-bytes)"
            )
        if len(self) + self._reserved_tensors + count > self._max_tensors:
            raise OutOfMemory(
                f"keeping {count:,} more would pass the limit of {self._max_tensors:,} resident "
                "tensors (--max-resident-tensors)"
            )

    def _remove(self, tensor_id: str, ending: str) -> None:
        tensor, _, call, _ = self._entries.pop(tensor_id)
        self._awaited.pop(tensor_id, None)
        self.nbytes -= tensor.nbytes
        if call is not None:
            self._kept_by[call].remove(tensor_id)
            if not self._kept_by[call]:
                del self._kept_by[call]
        _remember(self._endings, tensor_id, ending)

    def _why_missing(self, tensor_id: str) -> str:
        if tensor_id in self._endings:
            return self._endings[tensor_id]
        if len(tensor_id) != 2 * (_PREFIX_BYTES + _SECRET_BYTES):
            return "does not exist: that is not a tensor's id"
        if tensor_id.startswith(self._prefix):
            return "expired, was freed, or never existed"
        return "is from before a restart, or from another replica: upload it again"


def _digest(call_id: str) -> bytes:
    """The same few bytes are stored, however long an id the caller chose."""
    return hashlib.sha256(call_id.encode()).digest()


def _remember(recent: OrderedDict[K, V], key: K, value: V) -> None:
    recent[key] = value
    if len(recent) > _REMEMBERED_ENDINGS:
        recent.popitem(last=False)
