"""The one reader of request bodies. It checks the limits first, and allocates after."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from kernelserve_api.errors import InvalidRequest
from kernelserve_kernels.devices.base import Bytes
from kernelserve_service.http.compression import inflate, is_compressed
from kernelserve_service.http.exchange import Exchange
from kernelserve_service.node.job import CallerGone

JsonEnd: TypeAlias = Callable[[bytes, int], int]
"""From a body's first bytes and its size, the offset at which its JSON ends and raw data starts."""

SNIFF_BYTES = 16
"""How many first bytes a `JsonEnd` gets, if the body has as many."""

_ALIGNMENT = 64

# Declaring a body costs its caller nothing, so it reserves nothing. A short one is admitted when it
# is whole. A longer one gets its buffer once it has made a deposit, which counts as it arrives.
_SHORT_BODY = 64 << 10
_LEAST_DEPOSIT = 16 << 10
_BYTES_PER_DEPOSITED_BYTE = 256


async def read_body(exchange: Exchange, json_end: JsonEnd) -> Bytes:
    """The whole body, decompressed."""
    encoding = exchange.header(b"content-encoding")
    compressed = encoding and is_compressed(encoding)
    with exchange.job.timing("receive"):
        try:
            body = await _read(exchange, (lambda first, size: 0) if compressed else json_end)
        except TimeoutError:
            late = "the body took too many seconds to arrive"
            raise exchange.settings.exceeded("body_timeout_s", late) from None
        if compressed:
            body = await _decompress(exchange, body, json_end)
    exchange.job.body_bytes = len(body)
    return body


def check_json_size(exchange: Exchange, nbytes: int) -> None:
    exchange.settings.check("max_json_bytes", nbytes, "the request has {} bytes of JSON")


async def _read(exchange: Exchange, json_end: JsonEnd) -> Bytes:
    admission, size = exchange.scheduler.admission, exchange.declared_bytes or 0
    if whole := exchange.take_body():  # most small requests
        check_json_size(exchange, json_end(bytes(whole[:SNIFF_BYTES]), size))
        admission.claim(exchange.job, size)
        return np.frombuffer(whole, np.uint8)
    admission.check(exchange.job, size)
    deadline = exchange.deadline()
    async with exchange.transferring(deadline):
        start = await _read_start(exchange, json_end)
    if not exchange.has_unread_body:
        return np.frombuffer(start, np.uint8)

    filled = len(start)
    admission.claim(exchange.job, size - filled)
    body = await _allocate(exchange, size, json_end(bytes(start[:SNIFF_BYTES]), size))
    body.data[:filled] = start
    del start
    async with exchange.transferring(deadline):
        await _fill(exchange, body.data[filled:])
    return body


async def _read_start(exchange: Exchange, json_end: JsonEnd) -> bytearray:
    """A long body's deposit, or all of one that is short or has no declared size."""
    declared = exchange.declared_bytes or 0
    deposit = max(_LEAST_DEPOSIT, declared // _BYTES_PER_DEPOSITED_BYTE)
    start, first, claimed = bytearray(), b"", 0
    while True:
        chunk = await _next_chunk(exchange)
        size = len(start) + len(chunk)
        first += chunk[: SNIFF_BYTES - len(first)]
        is_enough = not exchange.has_unread_body or (declared > _SHORT_BODY and size >= deposit)
        exchange.settings.check("max_body_bytes", size, "the body has at least {} bytes")
        if is_enough or len(first) == SNIFF_BYTES:
            check_json_size(exchange, json_end(first, declared or size))
        if is_enough or size > _SHORT_BODY:
            exchange.scheduler.admission.claim(exchange.job, size - claimed)
            claimed = size
        start += chunk
        if is_enough:
            return start


async def _fill(exchange: Exchange, rest: memoryview) -> None:
    while exchange.has_unread_body:
        if exchange.connection and exchange.can_receive_directly:
            if not await exchange.connection.receive_into(rest):
                raise CallerGone
            exchange.has_unread_body = False
        else:
            chunk = await _next_chunk(exchange)
            rest[: len(chunk)] = chunk
            rest = rest[len(chunk) :]


async def _next_chunk(exchange: Exchange) -> bytes:
    message = await exchange.receive()
    if message["type"] == "http.disconnect":
        raise CallerGone
    return bytes(message.get("body", b""))


async def _allocate(exchange: Exchange, size: int, json_end: int) -> Bytes:
    """A pooled buffer, placed so that the data after the JSON is aligned for the kernels."""
    lead = -json_end % _ALIGNMENT if json_end < size else 0
    return (await exchange.scheduler.host_buffer(lead + size))[lead:]


async def _decompress(exchange: Exchange, packed: Bytes, json_end: JsonEnd) -> Bytes:
    """Inflate twice: once only to count, so that what is too large is never allocated."""

    def measure() -> tuple[int, int]:
        first, size = b"", 0
        for piece in inflate(packed.data):
            exchange.job.check_caller()
            first += piece[: SNIFF_BYTES - len(first)]
            size += len(piece)
            what = "the body decompresses to at least {} bytes"
            exchange.settings.check("max_decompressed_bytes", size, what)
            if len(first) == SNIFF_BYTES:
                check_json_size(exchange, json_end(first, size))
        if not size:
            raise InvalidRequest("the body decompresses to nothing", code="unreadable_body")
        return size, json_end(first, size)

    def fill(view: memoryview) -> None:
        for piece in inflate(packed.data):
            exchange.job.check_caller()
            view[: len(piece)] = piece
            view = view[len(piece) :]

    size, data_offset = await exchange.scheduler.on_thread(exchange.job, measure)
    exchange.scheduler.admission.claim(exchange.job, size)
    body = await _allocate(exchange, size, data_offset)
    await exchange.scheduler.on_thread(exchange.job, fill, body.data)
    return body
