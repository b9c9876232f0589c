"""Bodies and files. Readers view their buffer; writers return parts that view their arrays."""

from kernelserve_api.formats.media import (
    Body,
    Format,
    check_content_type,
    reply_format,
    request_format,
    sniff,
)
from kernelserve_api.formats.query import fields_from_text
from kernelserve_api.formats.replies import read_reply, write_reply, write_tensor
from kernelserve_api.formats.requests import Limits, read_request, write_request

__all__ = [
    "Body",
    "Format",
    "Limits",
    "check_content_type",
    "fields_from_text",
    "read_reply",
    "read_request",
    "reply_format",
    "request_format",
    "sniff",
    "write_reply",
    "write_request",
    "write_tensor",
]
