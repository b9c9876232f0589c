"""httpx transports for direct http:// that send from the caller's memory and read into it."""

from kernelserve._transport.transports import (
    AsyncDirectStream,
    AsyncDirectTransport,
    DirectStream,
    DirectTransport,
)

__all__ = ["AsyncDirectStream", "AsyncDirectTransport", "DirectStream", "DirectTransport"]
