"""The memory that formats read from and write to."""

from mmap import mmap
from typing import TypeAlias

Buffer: TypeAlias = bytes | bytearray | memoryview | mmap
Part: TypeAlias = bytes | memoryview
